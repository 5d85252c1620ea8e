"""What a reader must know to read a suite's figures rightly."""

from collections.abc import Callable, Iterator

from maskedrl.report.comparison import Group, Suite

NEARLY_PERFECT = 0.9


def notes(suite: Suite) -> Iterator[str]:
    if unfinished := _labels(suite, lambda group: not group.first.finished):
        yield f"Unfinished, and so without averages: {unfinished}."
    if not suite.units:
        yield "There are no scores: they need a learned task with an env, and episodes above 0."
        return
    if idle := [task.name for task in suite.tasks if not task.env]:
        yield f"Without an env, and so in no average: {', '.join(idle)}."
    if not suite.runs[0].comparable:
        yield "These tasks share no scale, and returns of different environments are not averaged."
    if uneven := _labels(suite, lambda group: any(len(run.record.episodes) > 1 for run in group.runs)):
        yield f"The number of episodes changed between stages, so forgetting includes chance for: {uneven}."
    if any(group.first.joint for group in suite.groups):
        yield "A multitask run learns every task in its first stage, so it can neither forget nor transfer."
    if suite.runs[0].references:
        yield from _on_transfer(suite)


def _on_transfer(suite: Suite) -> Iterator[str]:
    playable = sum(task.env is not None for task in suite.tasks)

    def lacks_tasks(group: Group) -> bool:
        sequential = group.first.finished and not group.first.joint
        return sequential and any(len(run.transfers) < playable for run in group.runs)

    if suite.unit.full is None:
        yield "Forward transfer needs scores from 0 to 1, which returns are not."
    elif short := _labels(suite, lacks_tasks):
        yield (
            f"Forward transfer lacks some or all tasks for: {short}. A task counts if a reference of the "
            "same method and data was evaluated at the same updates, and was not perfect throughout."
        )
    areas = [area for run in suite.runs for area in run.reference_areas.values() if area < 1]
    if (highest := max(areas, default=0)) > NEARLY_PERFECT:
        yield (
            f"A reference's AUC is {highest:.3f}, so forward transfer divides by little and magnifies noise. "
            "Evaluate more often, to see the start of learning."
        )


def _labels(suite: Suite, test: Callable[[Group], bool]) -> str:
    return "; ".join(group.label for group in suite.groups if test(group))
