"""Compiling the kernels for a card that is not there, exactly as the launchers would specialise them."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from maskedrl.kernels import tiles
from maskedrl.ops import backend

# Architecture: multiprocessors of its largest card, and the bytes of shared memory that a program may have.
CARDS = {80: (108, 163 * 1024), 86: (84, 99 * 1024), 90: (132, 227 * 1024)}


@contextmanager
def compiling_for(architecture):
    """Operators on CPU tensors compile their Triton kernels and run nothing. Yields the distinct kernels."""
    compiled = {}
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def compile_only(function, grid):
        def launch(*args, **constants):
            kernel = function.run(*args, grid=grid, warmup=True, **constants)
            compiled[kernel.hash] = kernel, constants

        return launch

    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=driver)),
        mock.patch.object(JITFunction, "__getitem__", compile_only),
        mock.patch.object(tiles, "properties", return_value=(f"sm_{architecture}", CARDS[architecture][0])),
        backend.using("triton"),
    ):
        yield compiled.values()


def resources(kernel):
    """Registers a thread, and bytes of local memory (spills included), as the assembler reports them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return usage["REG"], usage["STACK"] + usage["LOCAL"]
