"""Every public layer, operator and optimiser on sizes drawn at random. Prints the worst cases of each.

pytest benchmarks/test_sweep.py --sweep-seed 7 --sweep-cases 200 --sweep-compiled 3 -k linear
"""

from functools import partial

import pytest

from benchmarks.sweep import adam, layers
from benchmarks.sweep.ranking import describe, share_on_target, sweep
from maskedrl.nn import MaskedConv1d, MaskedConvTranspose1d

# Among many short timings, noise alone makes a few miss.
LEAST_SHARE = 0.95

FAMILIES = {
    "MaskedConv1d": partial(layers.convolution, MaskedConv1d),
    "MaskedConvTranspose1d": partial(layers.convolution, MaskedConvTranspose1d),
    "MaskedLinear": layers.linear,
    "MaskedConv2d-and-groups": layers.expanding,
    "masked_conv1d": layers.masked_conv1d,
    "MaskedAdam": adam.adam,
}


@pytest.fixture
def run(pytestconfig, report):
    def run(family):
        options = pytestconfig.option
        results = sweep(
            family, options.sweep_seed, options.sweep_cases, options.sweep_compiled, options.sweep_device
        )
        for line in describe(results, options.sweep_worst):
            report(line)
        share = share_on_target(results)
        assert share is None or share >= LEAST_SHARE, f"only {share:.0%} of the cases are on target"

    return run


@pytest.mark.parametrize("name", FAMILIES)
def test_weights(run, name):
    run(FAMILIES[name])


@pytest.mark.parametrize("name", ["nearest_code", "quantizer"])
def test_codes(run, name, pytestconfig):
    if pytestconfig.option.sweep_device == "cpu":
        pytest.importorskip("faiss", reason="pip install '.[peers]'")
    codes = pytest.importorskip("benchmarks.sweep.codes", reason="pip install '.[peers]'")
    run(getattr(codes, name))
