import math
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskedrl.errors import UserError
from maskedrl.ops import nearest_code
from tests.backends import each_route, thread_counts  # noqa: F401


def distances(x, codebook):
    return (x.double().unsqueeze(-2) - codebook.double().unsqueeze(-3)).square().sum(-1)


def assert_nearest(x, codebook):
    index, exact = nearest_code(x, codebook), distances(x, codebook)
    assert index.dtype == torch.int64
    assert (exact.gather(-1, index[..., None])[..., 0] <= exact.amin(-1) * (1 + 2e-6)).all()


SIZES = {
    "G": st.integers(1, 3),
    "N": st.integers(0, 20) | st.integers(21, 150),
    "K": st.integers(1, 20) | st.integers(21, 300),
    "D": st.sampled_from([1, 2, 2, 3, 4, 8, 15, 16, 17, 64, 70]),
}


@given(**SIZES, scale=st.sampled_from([1, 1, 1e-30, 1e25]))
def test_matches_a_float64_search_at_any_size_and_scale(device, G, N, K, D, scale):
    torch.manual_seed(N + K)
    assert_nearest(torch.randn(G, N, D, device=device) * scale, torch.randn(G, K, D, device=device) * scale)


@given(**SIZES)
def test_ties_go_to_the_lowest_index(device, G, N, K, D):
    torch.manual_seed(N + K)
    x, codebook = (torch.randint(-1, 2, (G, count, D), device=device).float() for count in (N, K))
    assert torch.equal(nearest_code(x, codebook.repeat(1, 2, 1)), distances(x, codebook).argmin(-1))


@pytest.mark.parametrize(("N", "K", "D"), [(1, 4099, 128), (37, 1001, 20), (2560, 512, 2), (4000, 2, 64)])
def test_threads_divide_rows_or_codes_with_the_same_result(at_threads, N, K, D):
    x, codebook = torch.randn(N, D), torch.randn(K // 2, D).repeat(2, 1)
    for threads in (1, 2, 3):
        at_threads(threads)
        assert torch.equal(nearest_code(x, codebook), distances(x, codebook).argmin(-1))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_tight_cluster_far_from_the_origin(device, autocast):
    x, codebook = (100 + 0.01 * torch.randn(count, 2, device=device) for count in (500, 512))
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert_nearest(x, codebook)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(device, dtype):
    spread = (
        1e-9 if dtype == torch.float64 else 300
    )  # beyond float32's digits; squares beyond float16's range
    x, codebook = 1 + spread * torch.randn(2, 50, 3, dtype=torch.float64, device=device)
    assert_nearest(x.to(dtype), codebook.to(dtype))


@pytest.mark.parametrize("D", [2, 32])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_row_gets_no_code_and_a_non_finite_code_no_row(device, bad, D):
    x, codebook = torch.randn(2, 67, D, device=device)
    expected = nearest_code(x, codebook[1:]) + 1
    x[[3, 66], 1] = codebook[0, 0] = bad
    expected[[3, 66]] = -1
    assert torch.equal(nearest_code(x, codebook), expected)


def test_leading_dimensions_and_strides(device):
    x, codebook = torch.randn(3, 5, 4, device=device).permute(2, 1, 0), torch.randn(3, 9, device=device).T
    expected = distances(x, codebook).argmin(-1)
    assert torch.equal(nearest_code(x.requires_grad_(), codebook), expected)
    assert torch.equal(nearest_code(x[1, 2], codebook), expected[1, 2])
    assert nearest_code(x[:0], codebook).shape == (0, 5)


def test_the_reference_works_in_chunks(monkeypatch):
    monkeypatch.setenv("MASKEDRL_BACKEND", "reference")
    monkeypatch.setattr(import_module("maskedrl.ops.nearest_code"), "_CHUNK", 500)
    assert_nearest(torch.randn(2, 31, 3), torch.randn(2, 20, 3))


def test_compiles_whole_and_maps():
    x, codebook = torch.randn(2, 4, 30, 2)
    expected = nearest_code(x, codebook)
    assert torch.equal(
        torch.compile(nearest_code, fullgraph=True, backend="aot_eager")(x, codebook), expected
    )
    assert torch.equal(torch.vmap(nearest_code)(x, codebook), expected)


@pytest.mark.parametrize(
    ("x", "codebook"),
    [((4, 2), (5, 3)), ((4, 2), (0, 2)), ((4, 2), (2,)), ((2, 4, 2), (3, 5, 2)), ((), (5, 1))],
)
def test_bad_shapes_are_refused(x, codebook):
    with pytest.raises(UserError, match="shapes"):
        nearest_code(torch.zeros(x), torch.zeros(codebook))
