"""One continual loop, the methods that plug into it, and the runs that it writes."""

# ruff: noqa: E402
from maskedrl.data.optional import require

for _module in ("filelock", "psutil", "pydantic", "tqdm"):
    require(_module, "maskedrl.training")

from maskedrl.training.bc import BCConfig
from maskedrl.training.config import Config, Section, TaskConfig
from maskedrl.training.continual import Continual
from maskedrl.training.examples import Examples
from maskedrl.training.loop import train
from maskedrl.training.method import Actor, Method, Phase
from maskedrl.training.p2dt_config import DTConfig, P2DTConfig
from maskedrl.training.policy import Policy
from maskedrl.training.results import Results
from maskedrl.training.run import Run, load_policy
from maskedrl.training.settings import METHODS, load_config
from maskedrl.training.strategies import STRATEGIES, Strategy
from maskedrl.training.vqcd_config import VQCDConfig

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
    "VQCDConfig",
    "load_config",
    "load_policy",
    "train",
]
