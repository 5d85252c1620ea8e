"""Builds the two extensions with ninja. Neither includes nor links torch, so one wheel serves every torch."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"
LINUX = sys.platform == "linux"
CXX = shlex.split(os.environ.get("CXX", "c++"))
NVCC = shutil.which("nvcc") or shutil.which(
    "nvcc", path=os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"
)
COMMON = ["-std=c++17", "-O3", f"-I{CSRC}"]
# Only the bindings see Python, so that builds for different environments can share the kernels' objects.
BINDINGS = ["-O2", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
HOST = ["-fPIC", "-fvisibility=hidden", "-fno-math-errno"]
# Apple's compiler has no OpenMP, and runs the kernels on one thread.
OPENMP = ["-fopenmp"] if LINUX else []
LINK = ["-shared", "-s"] if LINUX else ["-bundle", "-undefined", "dynamic_lookup"]

# Oldest first: the linker keeps the first copy of an inline function, which all CPUs can then run.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2", "-mpopcnt"]
    INSTRUCTION_SETS |= {
        "avx2": AVX2,
        "avx512": [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw"],
    }

# One pass of the front end gives machine code for Turing to Hopper, and PTX for newer cards.
CUDA_TARGETS = ["-arch=compute_75", "-code=sm_75,sm_80,sm_86,sm_90,compute_75"]

Objects = dict[str, tuple[Path, list[str]]]  # object file: its source and compiler command


def cpu_recipe() -> tuple[Objects, list[str]]:
    compiler = [*CXX, *COMMON, *HOST, *OPENMP, "-Wall", "-Wextra", "-Wno-psabi"]
    objects = {"module.o": (CSRC / "bindings/cpu.cpp", [*compiler, *BINDINGS])}
    for name, flags in INSTRUCTION_SETS.items():
        objects |= {f"{s.stem}.{name}.o": (s, [*compiler, *flags]) for s in sorted(CSRC.glob("cpu/*.cpp"))}
    return objects, [*CXX, *LINK, *OPENMP]


def cuda_recipe() -> tuple[Objects, list[str]]:
    nvcc = [str(NVCC), *CUDA_TARGETS]
    objects = {"module.o": (CSRC / "bindings/cuda.cpp", [*CXX, *COMMON, *HOST, *BINDINGS])}
    compiler = [*nvcc, *COMMON, f"-Xcompiler={','.join(HOST)}"]
    objects |= {f"{s.stem}.o": (s, compiler) for s in sorted(CSRC.glob("cuda/*.cu"))}
    return objects, [*nvcc, "-shared", "--cudart=static", "-Xlinker=-s"]


RECIPES = {"maskedrl._cpu": cpu_recipe} | ({"maskedrl._cuda": cuda_recipe} if NVCC else {})


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        objects, linker = RECIPES[ext.name]()
        folder = Path(os.environ.get("MASKEDRL_BUILD_DIR") or self.build_temp) / ext.name
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            plan = ninja.Writer(file, width=10**6)
            plan.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc")
            plan.rule("link", "$tool $in -o $out")
            for name, (source, compiler) in objects.items():
                plan.build(name, "compile", ninja.escape(str(source)), variables={"tool": quote(compiler)})
            plan.build("module.so", "link", list(objects), variables={"tool": quote(linker)})
        if subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=False).returncode:
            raise CompileError(f"{ext.name} did not compile; its operators will run in plain PyTorch")
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(folder / "module.so", target)


def quote(command: list[str]) -> str:
    return ninja.escape(shlex.join(command))


setup(
    # PyPI's `kernels` owns that import name, so the Triton kernels ship inside the package.
    packages=[*find_packages(include=["maskedrl*"]), "maskedrl.kernels"],
    package_dir={"maskedrl.kernels": "kernels"},
    ext_modules=[Extension(name, [], optional=True) for name in RECIPES],
    cmdclass={"build_ext": NinjaBuild},
)
