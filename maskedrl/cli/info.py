"""`info`. It needs none of the optional packages."""

import platform
from importlib.metadata import distributions

import torch

from maskedrl import __version__
from maskedrl.ops.backend import describe

PACKAGES = ("numpy", "triton", "gymnasium", "mujoco", "minari")


def info_command() -> None:
    backends = describe()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {
        "maskedrl": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        **{name: next((d.version for d in distributions(name=name)), "not installed") for name in PACKAGES},
        "threads": torch.get_num_threads(),
        "GPUs": ", ".join(gpus) or "none",
    }
    for name, value in facts.items():
        print(f"{name:<16} {value}")
    print(f"\n{backends}")
