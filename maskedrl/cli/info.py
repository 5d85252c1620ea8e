"""`info`. It needs none of the optional packages."""

import platform
from importlib.metadata import distributions

import torch

from maskedrl import __version__
from maskedrl.ops.backend import describe
from maskedrl.ops.check import compare_all

PACKAGES = ("numpy", "triton", "gymnasium", "mujoco", "minari")


def info_command(check: bool = False) -> None:
    backends = describe()
    facts = {
        "maskedrl": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        **{name: next((d.version for d in distributions(name=name)), "not installed") for name in PACKAGES},
    }
    for name, value in facts.items():
        print(f"{name:<18} {value}")
    print(f"\n{backends}")
    if check:
        _check()


def _check() -> None:
    print("\nValues and gradients against plain PyTorch in float64:", flush=True)
    faults = []
    for device, operator, backend, (error, fault) in compare_all():
        verdict = fault or f"agrees (relative error {error:.1e})"
        print(f"  {device!s:<7} {operator:<16} {backend:<7} {verdict}", flush=True)
        faults.append(fault is not None)
    if any(faults):
        raise SystemExit(f"maskedrl: {sum(faults)} of {len(faults)} kernels failed the check")
    if not faults:
        print("  no kernel is installed")
