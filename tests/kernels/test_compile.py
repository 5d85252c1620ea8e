"""What the compiler makes of each kernel, for cards that need not be there."""

import re
from operator import attrgetter
from unittest import mock

import pytest
import torch
import triton.language as tl

from maskedrl.kernels import device as kernel_device
from maskedrl.kernels import tiles
from maskedrl.masks import Layout
from maskedrl.models.transformer import DecisionTransformer
from maskedrl.models.unet import TemporalUNet
from maskedrl.ops import ConvSpec, check, expand, group_norm_mish, packed_conv1d, packed_linear
from tests.kernels.offline import CARDS, compiling_for, resources
from tests.kernels.reference import placed, random_weight

pytestmark = pytest.mark.skipif(
    bool(kernel_device.INTERPRETED), reason="the interpreter replaces the compiler"
)

SPEC = ConvSpec(Layout((64, 128, 5)), padding=(2, 2))
PRODUCTS = ("product_kernel", "weight_grad_kernel")
TENSOR_CORES = re.compile(r"\b(mma\.sync|wgmma\.mma_async)")


def convolve(batch, dtype=torch.float32, order="batch_last", length=2):
    values, bits = random_weight(SPEC.layout, "cpu")
    x = placed(torch.randn(batch, 128, length, dtype=dtype), order, "cpu").requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        y = packed_conv1d(x, values, bits, None, SPEC, batch_last=order == "batch_last")
    y.backward(torch.empty_like(y))


def normalise(batch, length, dtype=torch.float32, order="batch_last"):
    x = placed(torch.randn(batch, 64, length, dtype=dtype), order, "cpu").requires_grad_()
    y = group_norm_mish(x, 2, torch.ones(64), torch.ones(64), addend=x)
    y.backward(torch.empty_like(y))


def assert_sound(compiled, architecture):
    assert compiled
    for kernel, constants in compiled:
        name = f"{kernel.name} {constants}"
        assert kernel.metadata.shared <= CARDS[architecture][1], name
        assert resources(kernel)[1] == 0, f"{name} spills"
        meant = constants.get("PRECISION") in ("tf32", "half")
        assert bool(TENSOR_CORES.search(kernel.asm["ptx"])) == meant, name


@pytest.mark.parametrize("architecture", CARDS)
def test_every_tile_of_the_table(architecture, fp32_precision):
    with compiling_for(architecture) as compiled, mock.patch.object(tiles, "key", wraps=tiles.key) as key:
        for batch in (2, 32):
            for precision in ("tf32", "ieee"):
                fp32_precision(conv=precision, matmul="ieee")
                convolve(batch)
            convolve(batch, torch.bfloat16 if batch == 32 else torch.float16)
    assert {tiles.key(*call.args) for call in key.call_args_list} == set(tiles.TABLE["default"])
    assert_sound(compiled, architecture)


@pytest.mark.parametrize("architecture", CARDS)
def test_other_kernels_and_stock_strides(architecture, fp32_precision):
    fp32_precision(conv="tf32", matmul="ieee")
    with compiling_for(architecture) as compiled:
        convolve(3, order="contiguous", length=9)
        normalise(32, 2)
        normalise(3, 700, torch.bfloat16, "contiguous")
        values, bits = random_weight(SPEC.layout, "cpu")
        expand(values, bits, SPEC.layout).sum().backward()
    assert len({kernel.name for kernel, _ in compiled}) == 7
    assert_sound(compiled, architecture)


@pytest.mark.parametrize("architecture", CARDS)
def test_the_transformer_needs_few_compilations(architecture):
    net = DecisionTransformer([17], [6])
    steps = torch.rand(64, 20), torch.rand(64, 20, 17), torch.rand(64, 20, 6), torch.randint(99, (64, 20))
    with compiling_for(architecture) as compiled:
        net(*steps, generator=torch.Generator()).square().sum().backward()
    assert len(compiled) <= 12
    assert_sound(compiled, architecture)


def test_64_bit_indices():
    with compiling_for(90) as compiled, mock.patch.object(kernel_device, "INT32_REACH", 0):
        convolve(32)
        normalise(32, 2)
        check.CASES["expand"][1](check.Inputs(torch.device("cpu"), torch.float64))
    assert {constants.get("INDEX", tl.int64) for _, constants in compiled} == {tl.int64}
    assert_sound(compiled, 90)


def test_weights_are_fetched_ahead_and_counted_by_one_instruction():
    with compiling_for(90) as compiled:
        convolve(32)
    for kernel, _ in compiled:
        if kernel.name in PRODUCTS:
            assert all(name in kernel.asm["ptx"] for name in ("popc.b32", "cp.async", "wgmma")), kernel.name


@pytest.mark.parametrize(
    ("flags", "conv", "linear"),
    [
        ({}, "tf32", "ieee"),
        ({"cudnn.allow_tf32": False}, "ieee", "ieee"),
        ({"cudnn.allow_tf32": False, "cuda.matmul.allow_tf32": True}, "ieee", "tf32"),
        ({"cudnn.conv.fp32_precision": "ieee", "cuda.matmul.fp32_precision": "tf32"}, "ieee", "tf32"),
    ],
)
@pytest.mark.usefixtures("fp32_precision")
def test_tf32_follows_torchs_flags(flags, conv, linear):
    layout = Layout((64, 128, 1))
    values, bits = random_weight(layout, "cpu")
    x = torch.randn(32, 128, 1)
    for name, value in flags.items():
        owner, _, flag = name.rpartition(".")
        setattr(attrgetter(owner)(torch.backends), flag, value)
    with torch.no_grad():
        for expected, run in (
            (conv, lambda: packed_conv1d(x, values, bits, None, ConvSpec(layout))),
            (linear, lambda: packed_linear(x[..., 0], values, bits, None, ConvSpec(Layout((64, 128))))),
        ):
            with compiling_for(90) as compiled:
                run()
            assert {constants["PRECISION"] for kernel, constants in compiled if kernel.name in PRODUCTS} == {
                expected
            }


def test_the_unet_needs_few_compilations():
    net = TemporalUNet(features=20, base=32, mults=(1, 4, 8), horizon=8, num_tasks=4)
    with compiling_for(90) as compiled:
        net(torch.randn(32, 20, 8), torch.arange(32), torch.rand(32, 1)).square().sum().backward()
    assert len(compiled) <= 30
    assert_sound(compiled, 90)
