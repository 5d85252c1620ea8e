"""Draws the README's chart from a run of the benchmarks.

pytest benchmarks/test_update.py --benchmark-json update.json
python scripts/headline_chart.py update.json docs/update.svg
"""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

OURS, OTHERS, INK = "#2a78d6", "#b4b9c0", "#22262b"
LEFT_OUT = "the same, sparse-tensor Adam"  # so slow that it would flatten the other bars


def draw(seconds: dict[str, float]) -> Figure:
    names = [name for name in seconds if name != LEFT_OUT]
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [seconds[n] for n in names], 0.62, color=[OURS] + [OTHERS] * (len(names) - 1))
    ratios = ["", *(f", {seconds[name] / seconds['maskedrl']:.1f}x" for name in names[1:])]
    labels = [f"{1000 * seconds[name]:.0f} ms{ratio}" for name, ratio in zip(names, ratios, strict=True)]
    axes.bar_label(bars, labels, padding=5)
    figure.suptitle("One update of the paper's U-Net, 4 tasks, on two CPU cores", fontweight="bold")
    axes.invert_yaxis()
    axes.margins(x=0.28)
    axes.set_xticks([])
    axes.tick_params(left=False, colors=INK)
    axes.spines[:].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="pytest-benchmark's JSON file")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    runs = {run["name"]: run for run in json.loads(args.results.read_bytes())["benchmarks"]}
    with rc_context({"text.color": INK, "svg.hashsalt": "maskedrl"}):
        draw(runs["test_update[4]"]["extra_info"]["median_seconds"]).savefig(
            args.out, metadata={"Date": None}
        )


if __name__ == "__main__":
    main()
