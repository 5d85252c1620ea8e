"""The strategies by name. Each is written once, and serves every learner."""

from maskedrl.data.optional import import_named
from maskedrl.errors import UserError
from maskedrl.training.core.config import nearest
from maskedrl.training.strategies.base import Strategy
from maskedrl.training.strategies.dense_assemble import DenseAssemble
from maskedrl.training.strategies.ewc import EWC
from maskedrl.training.strategies.finetune import Finetune
from maskedrl.training.strategies.masks import Masks
from maskedrl.training.strategies.multitask import Multitask
from maskedrl.training.strategies.packnet import PackNet
from maskedrl.training.strategies.rehearsal import Rehearsal
from maskedrl.training.strategies.separate import Separate

STRATEGIES: dict[str, type[Strategy]] = {
    "masks": Masks,
    "finetune": Finetune,
    "multitask": Multitask,
    "ewc": EWC,
    "rehearsal": Rehearsal,
    "packnet": PackNet,
    "dense-assemble": DenseAssemble,
    "separate": Separate,
}


def find_strategy(name: str) -> type[Strategy]:
    """The strategy of this name. "module:Class" is imported."""
    if name in STRATEGIES:
        return STRATEGIES[name]
    if ":" not in name:
        raise UserError(
            f"unknown strategy {name!r}.{nearest(name, STRATEGIES)} One of your own must be in "
            "maskedrl.training.STRATEGIES, or be named as module:Class."
        )
    found = import_named(name, "strategy")
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise UserError(f"the strategy {name!r} is not a subclass of maskedrl.training.Strategy.")
    return STRATEGIES.setdefault(name, found)
