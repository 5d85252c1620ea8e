"""Films of evaluation episodes."""

import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from maskedrl.data.optional import require
from maskedrl.envs.rollouts import Watch
from maskedrl.errors import UserError
from maskedrl.training.core.config import Config
from maskedrl.training.storage.folder import writing

# Rendering costs far more than a step, so simulators that step faster than this skip frames.
MOST_FPS = 30

Camera = Callable[[int], AbstractContextManager[Watch]]


def record(folder: Path, config: Config, count: int) -> Camera:
    """A camera that films task i of the first `count` as i-NAME.mp4, keeping only safe letters."""
    ffmpeg = require("imageio_ffmpeg", "A video", extra="watch")
    paths = {
        index: folder.absolute() / f"{index}-{re.sub(r'[^-A-Za-z0-9]+', '_', task.name)[:64]}.mp4"
        for index, task in enumerate(config.tasks[:count])
        if task.env
    }
    with writing(folder):
        if taken := [path for path in paths.values() if path.exists()]:
            raise UserError(f"{taken[0]} already exists and is never overwritten. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo's default needs a display
    return lambda task: _filming(ffmpeg, paths[task])


@contextmanager
def _filming(ffmpeg: Any, path: Path) -> Iterator[Watch]:
    steps, writer = itertools.count(), None

    def watch(env: Any) -> None:
        nonlocal writer
        rate = env.metadata.get("render_fps") or MOST_FPS
        stride = max(1, round(rate / MOST_FPS))
        if next(steps) % stride:
            return
        frame = _render(env)
        if writer is None:
            size = frame.shape[1::-1]
            options = {"fps": rate / stride, "macro_block_size": 2, "ffmpeg_log_level": "error"}
            writer = stack.enter_context(closing(ffmpeg.write_frames(str(path), size, **options)))
            writer.send(None)
        writer.send(frame)

    with writing(path), ExitStack() as stack:
        yield watch
    if not (path.exists() and path.stat().st_size):  # the library ignores ffmpeg's exit status
        raise UserError(f"ffmpeg could not write {path}.")


def _render(env: Any) -> np.ndarray:
    try:
        frame = np.ascontiguousarray(env.render())
        if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
            raise ValueError("it gave no RGB image")
    except Exception as error:  # each graphics library has errors of its own
        raise UserError(
            f"Cannot render {env.spec.id}: {error}. Without a display, MuJoCo needs EGL (Debian's libegl1 "
            "and libgl1-mesa-dri), or OSMesa and MUJOCO_GL=osmesa."
        ) from error
    return frame
