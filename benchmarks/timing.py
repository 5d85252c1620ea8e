"""Timing contenders in turn, in one process, so that all meet the same state of the machine."""

import platform
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from time import perf_counter

import torch


def time_in_turn(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 7, turn: float = 0.1, device: str = "cpu"
) -> dict[str, float]:
    """Median seconds a call. In each round, each contender is called repeatedly for `turn` seconds."""
    wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2):  # compiles, and allocates optimiser state
        for call in contenders.values():
            call()
    for _ in range(rounds):
        for name, call in contenders.items():
            wait()
            stop = perf_counter() + turn
            while (start := perf_counter()) < stop or not samples[name]:
                call()
                wait()
                samples[name].append(perf_counter() - start)
    return {name: median(times) for name, times in samples.items()}


def machine(device: str = "cpu") -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
