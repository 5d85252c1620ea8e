import pytest
import torch

from benchmarks.timing import machine, time_in_turn
from maskedrl.ops.backend import kernels

REPORT = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    add = parser.getgroup("sweep", "test_sweep.py").addoption
    add("--sweep-seed", type=int, default=0, help="decides the cases")
    add("--sweep-cases", type=int, default=60, help="cases of each layer, operator or optimiser")
    add("--sweep-compiled", type=int, default=1, help="how many of the worst also meet torch.compile")
    add("--sweep-device", choices=["cpu", "cuda"], default="cpu")
    add("--sweep-worst", type=int, default=5, help="how many of the worst are printed")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def report(request):
    """Adds lines, under the benchmark's name, to the summary that ends the run."""
    lines = request.config.stash.setdefault(REPORT, [])
    lines.append(request.node.name.removeprefix("test_"))
    return lambda line: lines.append(f"    {line}")


@pytest.fixture
def compare(benchmark, report):
    """compare(ours, {name: baseline}, target=None) times all in turn, and reports the ratios.

    `target` is the least ratio for the first baseline. Check that the sides agree before calling it.
    """

    def run(ours, baselines, target=None, **options):
        seconds = time_in_turn({"maskedrl": ours, **baselines}, **options)
        ratios = {name: seconds[name] / seconds["maskedrl"] for name in baselines}
        benchmark.extra_info.update(median_seconds=seconds, ratios=ratios)
        benchmark.pedantic(ours, rounds=5, warmup_rounds=1)
        for name, time in seconds.items():
            report(
                f"{name:<52}{1000 * time:>10.3f} ms" + (f"{ratios[name]:>8.2f}x" if name in ratios else "")
            )
        first = next(iter(ratios.values()))
        assert target is None or first >= target, f"{first:.2f}x is below the target of {target}x"
        return ratios

    return run


def pytest_terminal_summary(terminalreporter, config):
    if lines := config.stash.get(REPORT, []):
        device = config.option.sweep_device
        name = machine(device) + f", {kernels('cpu').instruction_set()}" * (device == "cpu")
        terminalreporter.section(f"{name}, torch {torch.__version__}")
        terminalreporter.write_line("\n".join(lines))
