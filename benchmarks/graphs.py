"""The trainers' CUDA graph helper, read by its path: it needs only torch, but its package needs pydantic."""

from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import maskedrl

_module = ModuleType("graphs")
SourceFileLoader("graphs", str(Path(maskedrl.__file__).parent / "training/graphs.py")).exec_module(_module)

Graphed, WARM_UP_CALLS = _module.Graphed, _module.WARM_UP_CALLS
