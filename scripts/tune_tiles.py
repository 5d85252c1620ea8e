"""Times tiles on this GPU, on the paper's U-Net, and stores the best in kernels/tiles.json.

    python scripts/tune_tiles.py [--only "forward tf32"]

Each entry of the table is improved one field at a time, and saved as soon as it is settled. The table's
`default` entries are unmeasured, and this script leaves them alone.
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.timing import machine, time_in_turn
from maskedrl.kernels import tiles
from maskedrl.kernels.columns import Reach
from maskedrl.kernels.conv1d_product import product, product_kernel
from maskedrl.kernels.conv1d_weight_grad import weight_grad, weight_grad_kernel
from maskedrl.kernels.device import INTERPRETED, properties
from maskedrl.masks import Layout, pack_bits
from maskedrl.ops.graphs import WARM_UP_CALLS, Graphed

# Inputs, outputs and length of the convolutions that carry most of the U-Net's weights.
LAYERS = [(128, 128, 8), (512, 512, 4), (512, 1024, 2), (1024, 1024, 2), (1024, 1024, 2), (2048, 512, 2)]
CHOICES = {
    "waves": (1, 2, 3, 4),
    "turns": (1, 2, 4, 8),
    "depth": (32, 64),
    "rows": (32, 64),
    "columns": (16, 32, 64),
    "stages": (2, 3, 4, 5),
    "warps": (4, 8),
}
REPEATS = 10  # in one graph, to dwarf its launch and its scan of the bits
MARGIN = 0.98  # a smaller gain is noise


def workload(
    key: str, layers: list[tuple[int, int, int]], device: torch.device
) -> Callable[[], list[Tensor]]:
    """Runs the pass that `key` names on each layer, and returns the results."""
    name, precision, width = key.split()
    batch, dtype = 2 if width == "narrow" else 32, torch.float16 if precision == "half" else torch.float32
    reach, cases = Reach.of(1, 2, 1, transposed=name == "input_grad"), []
    for inputs, outputs, length in layers:
        mask = torch.rand(outputs, inputs, 5) < 0.25
        bits = pack_bits(mask, Layout(mask.shape)).to(device)
        x, y = (torch.randn(c, length, batch).to(device, dtype).permute(2, 0, 1) for c in (inputs, outputs))
        cases.append((x, y, torch.randn(int(mask.sum()), device=device), bits))

    def run(x: Tensor, y: Tensor, values: Tensor, bits: Tensor) -> Tensor:
        result = torch.empty_like({"forward": y, "input_grad": x, "weight_grad": values}[name])
        if name == "weight_grad":
            weight_grad(x, bits, y, result, values[:0], reach, precision)
        else:
            backward = name == "input_grad"
            product(y if backward else x, values, bits, None, result, reach, precision, backward)
        return result

    return lambda: [run(*case) for case in cases]


def spilling() -> int:
    """How many of the kernels compiled so far spill registers."""
    if INTERPRETED:
        return 0
    caches = [cache[0] for f in (product_kernel, weight_grad_kernel) for cache in f.device_caches.values()]
    return sum(getattr(kernel, "n_spills", 0) > 0 for cache in caches for kernel in cache.values())


def seconds(run: Callable[[], list[Tensor]], expected: list[Tensor], device: torch.device) -> float:
    """Infinite for a tile that does not fit or spills."""
    before = spilling()
    try:
        results = run()
    except OutOfResources:
        return math.inf
    for result, other in zip(results, expected, strict=True):
        if not (result.float() - other).norm() <= 2e-3 * other.float().norm():
            raise SystemExit("two tiles disagree: please report it, with the output so far")
    if spilling() > before:
        return math.inf
    if INTERPRETED:
        return time_in_turn({"": run}, rounds=1, turn=0)[""]
    graph = Graphed(lambda: [run() for _ in range(REPEATS)][-1][0], torch.Generator(device))
    for _ in range(WARM_UP_CALLS):
        graph()
    return time_in_turn({"": graph}, rounds=3, turn=0.02, device=device.type)[""] / REPEATS


def tune(key: str, table: dict[str, tiles.Tile], device: torch.device, toy: bool) -> None:
    run = workload(key, [(8, 8, 1)] if toy else LAYERS, device)
    best, expected = table[key], run()
    least = first = seconds(run, expected, device)
    for field, choices in {"rows": CHOICES["rows"]}.items() if toy else CHOICES.items():
        for choice in sorted(set(choices) - {getattr(best, field)}):
            table[key] = best._replace(**{field: choice})
            if key.startswith("weight_grad") and table[key].columns < 32:  # these are input channels
                continue
            if (time := seconds(run, expected, device)) < MARGIN * least:
                best, least = table[key], time
    table[key] = best
    print(f"{key:<24} {1e6 * first:8.1f} -> {1e6 * least:8.1f} us  {best}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="tune the entries whose names contain this"
    )
    parser.add_argument("--out", type=Path, default=tiles.PATH, help="default: kernels/tiles.json")
    parser.add_argument("--toy", action="store_true", help="try the script itself, under TRITON_INTERPRET=1")
    options = parser.parse_args()
    if options.toy != bool(INTERPRETED) or (options.toy and options.out == tiles.PATH):
        parser.error("--toy, TRITON_INTERPRET=1 and an --out of their own go together")
    if not (options.toy or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device")
    device = torch.device("cpu") if options.toy else torch.device("cuda", torch.cuda.current_device())
    architecture, _ = properties(device)
    table = tiles.TABLE.setdefault(architecture, dict(tiles.TABLE["default"]))
    keys = [key for key in table if options.only in key]
    if not keys:
        parser.error(f"no entry's name contains {options.only!r}; they are: {', '.join(table)}")

    torch.manual_seed(0)
    stored = json.loads(tiles.PATH.read_text())
    for key in keys:
        tune(key, table, device, options.toy)
        entry = stored.setdefault(architecture, {"measured": {}})
        entry["measured"][key], entry["tiles"] = machine(device.type), table
        # One tile a line.
        text = re.sub(r"\[[\d,\s]+\]", lambda row: str(json.loads(row[0])), json.dumps(stored, indent=2))
        options.out.write_text(text + "\n")


if __name__ == "__main__":
    main()
