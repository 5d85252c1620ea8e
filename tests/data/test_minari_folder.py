import json
import shutil

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from maskedrl import data
from maskedrl.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
VECTOR = spaces.Box(-np.inf, np.inf, (3,), np.float64)
ACTION = spaces.Box(np.float32([-2, 0]), np.float32([2, np.inf]))


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    monkeypatch.setattr(minari, "download_dataset", lambda _: pytest.fail("unexpected download"))
    return tmp_path / "store"


def create(lengths=(3, 1, 4), observe=lambda rows: np.zeros((rows, 3)), space=VECTOR, action=ACTION):
    """A dataset written by Minari itself; step t of episode e has the reward e."""
    buffers = [
        EpisodeBuffer(
            observations=observe(steps + 1),
            actions=np.full((steps, *action.shape), 5, action.dtype),
            rewards=[float(number)] * steps,
            terminations=[False] * (steps - 1) + [number == 0],
            truncations=[False] * (steps - 1) + [number != 0],
        )
        for number, steps in enumerate(lengths)
    ]
    dataset = minari.create_dataset_from_buffers(
        "toy/data-v0", buffers, observation_space=space, action_space=action
    )
    return dataset.storage.data_path.parent


def replace(folder, key, value):
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        del file[key]
        if value is not None:
            file[key] = value


def test_reads_by_id_folder_or_file():
    folder = create(observe=lambda rows: np.arange(rows * 3.0).reshape(rows, 3))
    for source in ("minari:toy/data-v0", folder, folder / "data", folder / "data" / "main_data.hdf5"):
        episodes = data.load(source)
        assert [(len(e), e.terminated) for e in episodes] == [(3, True), (1, False), (4, False)]
    assert episodes.observations.dtype == np.float32
    assert episodes[1].observations.tolist() == [[0, 1, 2]]
    assert episodes[1].final_observation.tolist() == [3, 4, 5]
    assert episodes.mean_return == 3
    assert (episodes.action_low.tolist(), episodes.action_high.tolist()) == ([-2, 0], [2, 5])


def test_episodes_are_in_numeric_order():
    assert data.load(create([1] * 12)).rewards.tolist() == list(range(12))


def test_episodes_without_the_final_observation():
    episodes = data.load(create(observe=lambda rows: np.zeros((rows - 1, 3))))
    assert episodes.observations.shape == (8, 3)
    assert episodes[0].final_observation is None


def test_nested_observations_flatten_as_live_ones_do():
    space = spaces.Dict([("z", VECTOR), ("a", spaces.Tuple([VECTOR, VECTOR]))])

    def observe(*rows):
        return {"z": np.full((*rows, 3), 1.0), "a": (np.full((*rows, 3), 2.0), np.full((*rows, 3), 3.0))}

    episodes = data.load(create(observe=observe, space=space))
    assert episodes.observation_keys == ("a/_index_0", "a/_index_1", "z")
    assert episodes.observations[0].tolist() == [2, 2, 2, 3, 3, 3, 1, 1, 1]
    for batch, rows in (((), 0), ((2,), slice(2))):
        live = data.flatten_observation(observe(*batch), episodes.observation_keys)
        np.testing.assert_array_equal(live, episodes.observations[rows], strict=True)
    with pytest.raises(UserError, match="has the keys"):
        data.flatten_observation({"z": np.ones(3)}, episodes.observation_keys)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rewards", [0, 0, np.nan, 0], "step 2 is NaN"),
        ("rewards", None, "has none"),
        ("observations", np.zeros((7, 3)), "has 7 rows"),
        ("observations", np.zeros((5, 4)), "has 4 values a step, but episode 0 has 3"),
        ("observations", np.array([[0.0] * 3] * 4 + [[np.inf] * 3]), "step 4"),
        ("actions", None, "is missing"),
        ("terminations", [True], "has 1 rows"),
    ],
)
def test_a_bad_episode_is_named(key, value, message):
    folder = create()
    replace(folder, f"episode_2/{key}", value)
    with pytest.raises(UserError, match=rf"main_data\.hdf5: episode 2. key '{key}'.* {message}"):
        data.load(folder)


def test_discrete_actions_are_refused():
    with pytest.raises(UserError, match="key 'action_space': is Discrete"):
        data.load(create(action=spaces.Discrete(6)))


def test_images_are_refused():
    space = spaces.Dict(pixels=spaces.Box(0, 255, (32, 32, 3), np.uint8))
    folder = create(observe=lambda rows: {"pixels": np.zeros((rows, 32, 32, 3), np.uint8)}, space=space)
    with pytest.raises(UserError, match=r"part 'pixels'.*images"):
        data.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_steps": 10**13}, "GiB of memory"),
        ({"total_steps": "many"}, "total_steps"),
        ({"total_episodes": 4}, "holds 3 episodes"),
        ({"data_format": "arrow"}, "stored as 'arrow'"),
        ({"action_space": 3}, "not Minari's metadata"),
        ({"action_space": '{"type": "Box", "shape": [1], "low": [0], "high": [1]}'}, "action space"),
    ],
)
def test_bad_metadata_is_refused(changes, message):
    path = create() / "data" / "metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        data.load(path.parent)


@pytest.mark.parametrize("name", ["metadata.json", "main_data.hdf5"])
def test_truncated_or_missing_files_are_named(name):
    path = create() / "data" / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=f"{name}.*truncated"):
        data.load(path.parent)
    path.unlink()
    with pytest.raises(UserError, match=name):
        data.load(path.parent)


def test_an_absent_id_is_downloaded_once(tmp_path, store, monkeypatch, capsys):
    remote, calls = create().rename(tmp_path / "remote"), []

    def download(dataset_id):
        print("Downloading")
        calls.append(dataset_id)
        shutil.copytree(remote, store / dataset_id)

    monkeypatch.setattr(minari, "download_dataset", download)
    assert len(data.load("minari:toy/data-v0")) == len(data.load("minari:toy/data-v0")) == 3
    assert calls == ["toy/data-v0"]
    assert not capsys.readouterr().out


def test_a_failed_download_is_explained(monkeypatch):
    def download(_):
        raise ConnectionError("no route")

    monkeypatch.setattr(minari, "download_dataset", download)
    with pytest.raises(UserError, match="downloading it failed: no route"):
        data.load("minari:toy/data-v0")


@pytest.mark.parametrize("dataset_id", ["", "hopper", "../data-v0", "/data-v0"])
def test_malformed_ids(dataset_id):
    with pytest.raises(UserError, match="not a Minari id"):
        data.load(f"minari:{dataset_id}")
