"""What a strategy is."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from maskedrl.data import Episodes
from maskedrl.training.core.config import Config, Section
from maskedrl.training.core.examples import Examples
from maskedrl.training.core.method import Phase

if TYPE_CHECKING:
    from maskedrl.training.learners.continual import Continual


class Strategy(nn.Module):
    """How one network is brought to serve task after task, whichever learner it belongs to.

    Its `state_dict` is saved with the run. Resuming runs a task's `phases` again from their start, so they
    must be deterministic, and whatever a later task needs must be in that state.
    """

    # Its fields become settings of the run, and `settings` holds their values.
    Settings: ClassVar[type[Section]] = Section
    # Whether the tasks train one dense network. If not, each starts with an equal random share of it.
    shared: ClassVar[bool] = True
    # Whether learning a task may change the earlier ones.
    forgets: ClassVar[bool] = True
    # Why the tasks must be learned one after another; None allows several ranks.
    dependence: ClassVar[str | None] = "each task trains the weights that all share"
    # Why a run cannot be given more tasks; None if it can.
    closure: ClassVar[str | None] = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.settings: Any = self.Settings(**config.model_dump(include=set(self.Settings.model_fields)))

    @classmethod
    def defaults(cls, method: str, preset: str) -> Mapping[str, Any]:
        """Values of `Settings` that suit this learner better than the fields' own."""
        return {}

    def build(self, learner: "Continual") -> None:
        """Have the learner make its network. Extend this to make state that is shaped like the network."""
        learner.build([width.size for width in learner.widths])

    def admit(self, learner: "Continual", task: int) -> None:
        """Called for each task of a new model, and for each appended one, before any state is loaded."""

    def phases(self, learner: "Continual", task: int, episodes: Episodes, steps: int) -> Iterator[Phase]:
        """All of a task's stage."""
        examples = yield from learner.prepare(task, episodes, steps)
        yield from self.learn(learner, examples, steps)

    def learn(self, learner: "Continual", examples: Examples, steps: int) -> Iterator[Phase]:
        """Train the network on a task. Code after a `yield` runs when that phase has ended."""
        yield learner.phase(steps, [examples])
