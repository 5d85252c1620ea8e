"""An unfinished task's progress, as what it has changed in the model.

A checkpoint is thus as small as the task's own share of the weights, and independent tasks' checkpoints can
be applied to one model, whichever processes wrote them.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import nn

from maskedrl.errors import UserError
from maskedrl.nn.archive import check_readable, read_archive, write_archive
from maskedrl.paths import reachable
from maskedrl.training.core.tensors import Tensors, fingerprint, snapshot
from maskedrl.training.storage.results import PhaseResult


@dataclass
class Checkpoint:
    """`tensors` holds phase0/KEY, phase1/KEY, ... for what each phase changed, and trainer/... if the last
    of them is under way. Once the task is `learned` it holds only KEY, for what the whole task changed.
    """

    device: str = "cpu"
    phases: dict[str, PhaseResult] = field(default_factory=dict)  # the finished ones
    learned: bool = False
    lines: int = 0  # of this task in the metrics file
    tensors: Tensors = field(default_factory=dict)

    @property
    def facts(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "tensors"}

    def write(self, path: Path) -> None:
        write_archive(path, self.tensors, self.facts)

    @classmethod
    def read(cls, path: Path) -> Self:
        """With no file, the checkpoint of a task that has not begun."""
        if not reachable(path).exists():
            return cls()
        check_readable(path)
        try:
            tensors, facts = read_archive(path)
        except UserError as error:
            raise UserError(f"{error}. Deleting it starts that task again.") from error
        return cls(**facts, tensors=tensors)


class Changes:
    """Finds what has changed in a model since now, without keeping a second copy of it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.before = {key: fingerprint({key: tensor}) for key, tensor in model.state_dict().items()}

    def __call__(self) -> Tensors:
        state = self.model.state_dict().items()
        return {key: snapshot(now) for key, now in state if fingerprint({key: now}) != self.before.get(key)}


def apply(model: nn.Module, changes: Tensors) -> None:
    state = model.state_dict()
    state.update(changes)
    model.load_state_dict(state)
