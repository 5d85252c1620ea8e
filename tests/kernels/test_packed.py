"""The cached offsets must never outlive the bits that they count."""

import gc
from unittest import mock

import pytest
import torch

from maskedrl.kernels import packed
from maskedrl.masks import Layout, pack_bits
from maskedrl.masks.layout import blocked_mask
from maskedrl.ops import expand
from maskedrl.ops.expand import expand_reference

LAYOUT = Layout((5, 70, 2))


def random_bits(device):
    return pack_bits(torch.rand(LAYOUT.shape) < 0.5, LAYOUT).to(device)


def assert_right(values, bits, dense=None):
    dense = expand(values, bits, LAYOUT) if dense is None else dense
    assert torch.equal(dense.cpu(), expand_reference(values.cpu(), bits.cpu(), LAYOUT))


@pytest.fixture
def values(device):
    return torch.randn(LAYOUT.numel, device=device)


@pytest.fixture
def scans():
    with mock.patch.object(packed, "_scan", wraps=packed._scan) as scan:
        yield scan


@pytest.mark.parametrize("words", [1, 2047, 2048, 11000])
def test_offsets_are_the_running_count(device, values, monkeypatch, words):
    monkeypatch.setattr(packed, "_SCAN_PROGRAMS", 3)
    bits = torch.randint(-(2**63), 2**63 - 1, (1, 1, words))
    _, offsets = packed.halves_and_offsets(bits.to(device))
    assert offsets.tolist() == [0, *blocked_mask(bits).view(-1, 32).sum(1).cumsum(0).tolist()]
    assert_right(values, random_bits(device))


def test_bits_are_scanned_once_until_they_change(device, values, scans):
    bits = random_bits(device)
    for _ in range(2):
        expand(values.requires_grad_(), bits, LAYOUT).sum().backward()
    assert scans.call_count == 1
    bits.copy_(random_bits(device))
    assert_right(values, bits)
    bits.data = random_bits(device)
    assert_right(values, bits)


def test_the_cache_dies_with_the_bits(device, values):
    bits = random_bits(device)
    assert_right(values, bits)
    key = id(bits)
    assert key in packed._cache
    bits = random_bits(device)
    gc.collect()
    assert key not in packed._cache


def test_bits_made_in_inference_mode(device, values):
    with torch.inference_mode():
        bits = random_bits(device)
        assert_right(values, bits)
        bits.copy_(random_bits(device))
        assert_right(values, bits)


def test_compiled_code_that_refills_a_buffer(device, values):
    compiled = torch.compile(lambda bits: expand(values, bits, LAYOUT), backend="aot_eager", fullgraph=True)
    bits = random_bits(device)
    for _ in range(2):
        assert_right(values, bits, compiled(bits))
        bits.data.copy_(random_bits(device))  # as a generated kernel does: the version stays


def test_each_stream_and_capture_has_its_own_scan(device, values, scans, monkeypatch):
    bits = random_bits(device)
    for count, queue in enumerate([(0, 0), (7, 0), (7, 1), (7, 2), (7, 0)], 1):
        monkeypatch.setattr(packed, "queue", lambda _, queue=queue: queue)
        assert_right(values, bits)
        assert_right(values, bits)
        assert scans.call_count == count


@pytest.mark.gpu
def test_a_replay_follows_the_bits(device, values):
    bits = random_bits(device)
    assert_right(values, bits)
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(expand(values, bits, LAYOUT))
    assert_right(values, bits)
    for graph, dense in zip(graphs[::-1], results[::-1], strict=True):
        bits.copy_(random_bits(device))
        graph.replay()
        assert_right(values, bits, dense)
