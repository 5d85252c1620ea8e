"""N vectors against K codes of D coordinates. The baselines' matrix product is fast but inexact."""

import pytest
import torch

from maskedrl.ops import nearest_code

TARGETS = {(2560, 512, 2): 5}


@pytest.mark.parametrize(
    ("N", "K", "D"), [(2560, 512, 2), (1, 8192, 256), (32, 8192, 64), (1024, 1024, 64), (1024, 8192, 256)]
)
def test_nearest_code(compare, N, K, D):
    x, codebook = torch.randn(N, D), torch.randn(K, D)
    norms = codebook.square().sum(1)
    baselines = {
        "addmm with cached norms, min": lambda: torch.addmm(norms, x, codebook.T, alpha=-2).min(1).indices,
        "addmm with cached norms, argmin": lambda: torch.addmm(norms, x, codebook.T, alpha=-2).argmin(1),
        "cdist, min": lambda: torch.cdist(x, codebook).min(1).indices,
    }
    for baseline in baselines.values():
        assert (baseline() == nearest_code(x, codebook)).float().mean() > 0.99
    ratios = compare(lambda: nearest_code(x, codebook), baselines, rounds=3)
    assert min(ratios.values()) >= TARGETS.get((N, K, D), 0)
