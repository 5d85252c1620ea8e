"""How much memory a phase takes."""

import psutil
import torch


class PeakMemory:
    """Peaks in bytes, from now on.

    Resident memory is sampled, because the system's own peak cannot be reset and would count earlier runs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.resident = device, 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def sample(self) -> None:
        self.resident = max(self.resident, psutil.Process().memory_info().rss)

    @property
    def gpu(self) -> int | None:
        return torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else None
