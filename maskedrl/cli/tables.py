"""Scores as plain text."""

from collections.abc import Callable, Mapping, Sequence

from maskedrl.report import Spread, Suite
from maskedrl.report.units import percent_of_data
from maskedrl.training import Results
from maskedrl.training.storage.results import Score


def print_scores(scores: Mapping[str, Score], data_returns: Mapping[str, float | None]) -> None:
    rows = [["task", "return", "std", "data", "of data", "normalised", "success"]]
    for name, score in scores.items():
        mean, data = score["mean_return"], data_returns[name]
        share = _number(percent_of_data(mean, data), "{:.0f}%")
        returns = map(_number, (mean, score["std_return"], data))
        rows.append([name, *returns, share, _number(score["normalized_score"]), _success(score)])
    _print_table(rows if _succeeds(scores) else [row[:-1] for row in rows])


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
    """Each task's mean return after each stage, and its success rate if it has one."""
    stages = results["stages"]
    if len(stages) < 2 or not (final := stages[-1]["scores"]):
        return
    header = ["task", *(f"after {stage['task']}" for stage in stages)]

    def row(name: str, show: Callable[[Score], str]) -> list[str]:
        return [name, *(show(stage["scores"][name]) if name in stage["scores"] else "-" for stage in stages)]

    print("\nMean return")
    returns = [[*row(name, _mean_return), _number(results["data_returns"][name])] for name in final]
    _print_table([[*header, "data"], *returns])
    if _succeeds(final):
        print("\nSuccess rate")
        _print_table([header, *(row(name, _success) for name in final)])


def print_suite(suite: Suite) -> None:
    print(f"{suite.title}: {suite.unit.title if suite.units else 'no scores'}")
    rows, spec = (
        [["runs", "seeds", "average", "forgetting", "forward transfer"]],
        f"{{:z.{suite.unit.digits}f}}",
    )
    for group in suite.groups:
        scores = [_number(figure, spec) for figure in (group.average_performance, group.forgetting)]
        rows.append([group.label, str(len(group.runs)), *scores, _number(group.forward_transfer, "{:z.2f}")])
    _print_table(rows)


def _succeeds(scores: Mapping[str, Score]) -> bool:
    return any(score.get("success") is not None for score in scores.values())


def _success(score: Score) -> str:
    return _number(score.get("success"), "{:.2f}")


def _mean_return(score: Score) -> str:
    return _number(score["mean_return"])


def _number(value: float | Spread | None, pattern: str = "{:.1f}") -> str:
    return "-" if value is None else pattern.format(value)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *map(str.rjust, cells, widths), sep="  ", flush=True)
