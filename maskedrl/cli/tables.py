"""Scores as plain text."""

from collections.abc import Mapping, Sequence

from maskedrl.training import Results
from maskedrl.training.evaluation import Score


def print_scores(scores: Mapping[str, Score], data_returns: Mapping[str, float | None]) -> None:
    rows = [["task", "return", "std", "data", "of data", "normalised"]]
    for name, score in scores.items():
        mean, data = score["mean_return"], data_returns[name]
        # A share of a return that is not positive would mislead.
        share = f"{mean / data:.0%}" if data is not None and data > 0 else "-"
        returns = map(_number, (mean, score["std_return"], data))
        rows.append([name, *returns, share, _number(score["normalized_score"])])
    _print_table(rows)


def print_stage(results: Results) -> None:
    """The latest stage."""
    stages, data_returns = results["stages"], results["data_returns"]
    name, scores = stages[-1]["task"], stages[-1]["scores"]
    seconds = sum(phase["seconds"] for phase in stages[-1]["phases"].values())
    note = ", without return conditioning: its data has no rewards" if data_returns[name] is None else ""
    print(
        f"\nStage {len(stages)} of {len(data_returns)}: learned {name} in {seconds:.0f} s{note}", flush=True
    )
    if scores:
        print_scores(scores, data_returns)


def print_summary(results: Results) -> None:
    """Each task's mean return after each stage."""
    stages = results["stages"]
    if len(stages) < 2 or not stages[-1]["scores"]:
        return
    rows = [["task", *(f"after {stage['task']}" for stage in stages), "data"]]
    for name in stages[-1]["scores"]:
        means = [
            stage["scores"][name]["mean_return"] if name in stage["scores"] else None for stage in stages
        ]
        rows.append([name, *map(_number, [*means, results["data_returns"][name]])])
    print("\nMean return")
    _print_table(rows)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *map(str.rjust, cells, widths), sep="  ", flush=True)
