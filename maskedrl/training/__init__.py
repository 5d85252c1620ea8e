"""One continual loop, the methods that plug into it, and the runs that it writes."""

# ruff: noqa: E402
from maskedrl.data.optional import require

for _module in ("filelock", "psutil", "pydantic", "tqdm"):
    require(_module, "maskedrl.training")

from maskedrl.training.config import Config, TaskConfig
from maskedrl.training.loop import train
from maskedrl.training.method import Actor, Method, Phase
from maskedrl.training.p2dt_config import DTConfig, P2DTConfig
from maskedrl.training.policy import Policy
from maskedrl.training.results import Results
from maskedrl.training.run import Run, load_policy
from maskedrl.training.settings import METHODS, load_config
from maskedrl.training.vqcd_config import VQCDConfig

__all__ = [
    "METHODS",
    "Actor",
    "Config",
    "DTConfig",
    "Method",
    "P2DTConfig",
    "Phase",
    "Policy",
    "Results",
    "Run",
    "TaskConfig",
    "VQCDConfig",
    "load_config",
    "load_policy",
    "train",
]
