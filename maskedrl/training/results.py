"""The contents of results.json."""

from typing import TypedDict

from maskedrl.training.evaluation import Score


class PhaseResult(TypedDict):
    steps: int
    loss: float
    seconds: float


class Stage(TypedDict):
    task: str
    phases: dict[str, PhaseResult]
    scores: dict[str, Score]


class Results(TypedDict):
    format: int
    data_returns: dict[str, float | None]
    stages: list[Stage]
