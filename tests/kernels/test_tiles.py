import pytest
import torch

from maskedrl.kernels import tiles
from maskedrl.masks import Layout
from maskedrl.ops import ConvSpec
from tests.kernels.test_conv1d import check, signal


def test_every_architecture_has_every_entry_with_whole_words():
    for table in tiles.TABLE.values():
        assert table.keys() == tiles.TABLE["default"].keys()
        for key, tile in table.items():
            inputs = {"forward": tile.depth, "input_grad": tile.rows, "weight_grad": tile.columns}
            assert inputs[key.split()[0]] in (32, 64)


def test_the_widest_layer_fills_a_large_card(monkeypatch):
    monkeypatch.setattr(tiles, "properties", lambda _: ("sm_90", 132))
    tile = tiles.choose(torch.device("cpu"), "forward", "tf32", 64)
    programs = 1024 // tile.rows * (64 // tile.columns)
    assert programs * tile.splits(torch.device("cpu"), programs, 3 * 1024 // tile.depth) >= 128


@pytest.mark.parametrize("tile", [tiles.Tile(32, 32, 64, 8, 2, 4, 1), tiles.Tile(64, 32, 64, 4, 4, 1, 8)])
def test_other_tiles_that_tuning_may_choose(device, monkeypatch, tile):
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    check(device, ConvSpec(Layout((70, 97, 2))), signal(device, 5, 97, 15), spare=9)
