"""What can be shown of the CUDA C++ kernels without a GPU. The operators' own tests run them on one."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from maskedrl.ops import backend, nearest_code
from maskedrl.ops.adam import Settings, Slot

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
CXX = shlex.split(os.environ.get("CXX", "c++"))

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def emulated_kernels(request, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs POSIX barriers")
    program = tmp_path_factory.mktemp("emulation") / "kernels"
    flags = [
        "-std=c++17",
        "-O1",
        "-g1",
        "-pthread",
        f"-fsanitize={request.param}",
        "-fno-sanitize-recover=all",
    ]
    run(*CXX, *flags, f"-I{CSRC}", HERE / "emulated_kernels.cpp", "-o", program)
    return program


@pytest.mark.parametrize("kernel", ["adam", "nearest_code"])
def test_matches_double_precision_on_the_host_under_sanitizers(emulated_kernels, kernel):
    assert run(emulated_kernels, kernel) == f"{kernel} matches\n"


@needs_nvcc
def test_compiles_for_each_architecture_without_warnings_or_local_memory(tmp_path):
    flags = [
        "-std=c++17",
        "-arch=compute_75",
        "-code=sm_80,sm_86,sm_90",
        "-Werror=all-warnings",
        "-Xptxas=-v",
    ]
    log = run("nvcc", *flags, f"-I{CSRC}", "-c", CSRC / "cuda/kernels.cu", "-o", tmp_path / "kernels.o")
    kernels = sum(path.read_text().count("__global__") for path in CSRC.glob("cuda/*.cuh"))
    assert log.count("Compiling entry function") == 3 * kernels
    frames = {line.strip() for line in log.splitlines() if "stack frame" in line}
    assert frames == {"0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"}


@needs_nvcc
def test_the_extension_was_built_and_refuses_host_memory():
    kernels, x = backend.kernels("cuda"), torch.zeros(1, 3, 2)
    slots = [Slot(x, x, None, torch.tensor(0), x, x, None, None)]
    for call in (
        lambda: kernels.nearest_code(x, x, torch.zeros(1, 3).long(), 0, 0),
        lambda: kernels.grad_norm(slots, torch.zeros(1), 0, 0),
        lambda: kernels.adam(slots, Settings(0.1), None, 0, 0),
    ):
        with pytest.raises(ValueError, match="wrong device"):
            call()


@pytest.mark.gpu
@needs_nvcc
def test_kernels_run_on_the_current_stream_of_their_tensors_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    codebook, x = torch.eye(3, device=device), torch.zeros(3, 3, device=device)
    nearest_code(x, codebook)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would overtake the copy
        assert nearest_code(x.copy_(codebook), codebook).tolist() == [0, 1, 2]
