"""One action at the paper's size, 10 guided DDIM steps, against the dense U-Net with masks baked in."""

import pytest
import torch

from benchmarks.workloads import baked, masked_unet, planner

TABLE_4 = "the paper's Table 4, on an RTX 3090 or A10: 290 ms an action"


@pytest.mark.parametrize("environments", [1, 16])
def test_action(compare, report, environments):
    net = masked_unet()
    ours, dense = planner(net, environments), planner(baked(net), environments)
    torch.testing.assert_close(ours(), dense(), rtol=0, atol=1e-3)
    report(TABLE_4)
    compare(ours, {"dense U-Net, masks baked in": dense}, target=10, turn=0.4)
