"""One continual loop, the methods that plug into it, and the runs that it writes."""

# ruff: noqa: E402
from maskedrl.data.optional import require

for _module in ("filelock", "psutil", "pydantic", "tqdm"):
    require(_module, "maskedrl.training")

from maskedrl.training.acting.policy import Policy
from maskedrl.training.core.config import Config, Section, TaskConfig
from maskedrl.training.core.examples import Examples
from maskedrl.training.core.method import Actor, Method, Phase
from maskedrl.training.core.tasks import TaskInfo
from maskedrl.training.learners.bc import BCConfig
from maskedrl.training.learners.continual import Continual
from maskedrl.training.learners.p2dt.config import DTConfig, P2DTConfig
from maskedrl.training.learners.vqcd.config import VQCDConfig
from maskedrl.training.loop.stages import train
from maskedrl.training.run import Run, load_policy
from maskedrl.training.settings import METHODS, load_config
from maskedrl.training.storage.results import Results
from maskedrl.training.strategies import STRATEGIES, Strategy

__all__ = [
    "METHODS",
    "STRATEGIES",
    "Actor",
    "BCConfig",
    "Config",
    "Continual",
    "DTConfig",
    "Examples",
    "Method",
    "P2DTConfig",
    "Phase",
    "Policy",
    "Results",
    "Run",
    "Section",
    "Strategy",
    "TaskConfig",
    "TaskInfo",
    "VQCDConfig",
    "load_config",
    "load_policy",
    "train",
]
