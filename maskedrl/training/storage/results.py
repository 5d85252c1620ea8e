"""The contents of results.json."""

from typing import NotRequired, TypedDict


class Score(TypedDict):
    mean_return: float
    std_return: float
    normalized_score: float | None  # D4RL's, where it has reference returns
    success: float | None  # the share of episodes, where the environment reports it
    returns: list[float]
    lengths: list[int]


class PhaseResult(TypedDict):
    steps: int
    loss: float
    seconds: float  # of updates, without saves and evaluations
    cpu_seconds: float  # of the same, summed over the process's threads
    threads: int
    device: str
    peak_resident_bytes: int  # the most that the process held at any loss report
    peak_gpu_bytes: int | None  # the most that tensors held at once


class Stage(TypedDict):
    task: str
    phases: dict[str, PhaseResult]
    scores: dict[str, Score]


class Results(TypedDict):
    format: int
    data_returns: dict[str, float | None]
    parameters: NotRequired[int]  # in use in the network that learns task after task
    stages: list[Stage]
