"""What a reader must know to read a suite's figures rightly."""

from collections.abc import Callable, Iterator

from maskedrl.report.comparison import Group, Suite


def notes(suite: Suite) -> Iterator[str]:
    def groups(test: Callable[[Group], object]) -> str:
        return "; ".join(group.label for group in suite.groups if test(group))

    envs = [task.env for task in suite.tasks if task.env]
    if unfinished := groups(lambda group: not group.first.finished):
        yield f"Unfinished, and so without averages: {unfinished}."
    if not suite.units:
        yield "There are no scores: they need a learned task with an env, and episodes above 0."
        return
    if idle := [task.name for task in suite.tasks if not task.env]:
        yield f"Without an env, and so in no average: {', '.join(idle)}."
    if not suite.runs[0].comparable:
        yield "These tasks share no scale, and returns of different environments are not averaged."
    if any(group.first.joint for group in suite.groups):
        yield "A multitask run learns every task in its first stage, so it can neither forget nor transfer."
    if not suite.runs[0].references:
        return
    if suite.unit.full is None:
        yield "Forward transfer needs scores from 0 to 1, which returns are not."
    elif short := groups(
        lambda group: (
            group.first.finished
            and not group.first.joint
            and any(len(run.transfers) < len(envs) for run in group.runs)
        )
    ):
        yield (
            f"Forward transfer lacks some or all tasks for: {short}. A task counts if a reference of the "
            "same method and data was evaluated at the same updates, and was not perfect throughout."
        )
