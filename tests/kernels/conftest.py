"""Tests that take `device` run on a GPU, or on the CPU in a process started with TRITON_INTERPRET=1."""

import os
from importlib.util import find_spec

import pytest
import torch

from maskedrl.ops import backend, library
from tests.ops.conftest import poisoned  # noqa: F401

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

collect_ignore_glob = [] if find_spec("triton") else ["*"]


@pytest.fixture(params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, poisoned, fp32_precision):  # noqa: F811
    fp32_precision(conv="ieee", matmul="ieee")
    used = set()
    monkeypatch.setattr(library, "launch", lambda name, *args: used.add(name) or backend.launch(name, *args))
    with backend.using("triton"):
        yield torch.empty(0, device=request.param).device
    assert used == {"triton"}


@pytest.fixture
def fp32_precision():
    """Sets torch's TF32 flags, and restores their defaults afterwards."""

    def set_flags(conv, matmul):
        torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision = conv, matmul

    yield set_flags
    # The older flags set the newer ones too. Torch raises later if the two kinds are left to disagree.
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False
