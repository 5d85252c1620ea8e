"""Prints the seconds and the peak resident bytes of loading a data set and preparing it for training.

python -m benchmarks.loading SOURCE WARM_BYTES

A virtual machine may be slow to hand out memory that it has not used lately. Touching WARM_BYTES first takes
that cost off the clock.
"""

import sys
from pathlib import Path
from time import perf_counter

import h5py  # noqa: F401 (imported before the clock starts)
import numpy as np

from benchmarks.peak_memory import resident_mb
from maskedrl import data

if __name__ == "__main__":
    np.ones(int(sys.argv[2]), np.uint8)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    after_import, start = resident_mb("VmRSS"), perf_counter()
    episodes = data.load(sys.argv[1])
    data.Windows(episodes.lengths, 8).sample(32)
    data.Normalizer(episodes.obs_dim).fit(episodes.observations)
    episodes.returns_to_go(0.99)
    print(perf_counter() - start, (resident_mb("VmHWM") - after_import) * 2**20)
