"""The files of a run, and writing them so that a crash at any moment leaves each one whole."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from maskedrl.errors import UserError
from maskedrl.training.core.config import Config

FORMAT = 1
MANIFEST, CONFIG, WEIGHTS, RESULTS = "run.json", "config.json", "weights.safetensors", "results.json"
METRICS, BOARD = "metrics.jsonl", "tensorboard"
LOCK, DRAFTS = ".maskedrl-lock", ".maskedrl-drafts"

Folder = str | os.PathLike[str]


def checkpoint_name(task: int) -> str:
    return f"checkpoint-{task}.safetensors"


def check_format(version: object, source: Path) -> None:
    if version != FORMAT:
        raise UserError(f"{source} has format {version}; this version reads {FORMAT}. Upgrade maskedrl.")


def check_unused(folder: Path, config: Config) -> None:
    """A new run may share its folder only with its data, and with what a start that was cut short left."""

    def belongs(entry: Path) -> bool:
        is_data = any(Path(task.data).is_relative_to(entry.resolve()) for task in config.tasks)
        return is_data or entry.name in (LOCK, DRAFTS)

    with writing(folder):
        if folder.exists() and not (folder.is_dir() and all(map(belongs, folder.iterdir()))):
            raise UserError(
                f"{folder} is not a run (it has no {MANIFEST}), and what it holds is never overwritten. "
                "Choose a new folder."
            )


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which the system releases however the process ends."""
    with ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / LOCK, blocking=False))
            except Timeout:
                raise UserError(f"Another process is writing to {folder}. Wait for it, or stop it.") from None
        # Drafts that a killed writer left may be what fills the disk.
        shutil.rmtree(folder / DRAFTS, ignore_errors=True)
        stack.callback(shutil.rmtree, folder / DRAFTS, ignore_errors=True)
        yield


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {path}: {error}") from error


def replace(path: Path, write: Callable[[Path], object]) -> None:
    """`write` makes a draft, which takes the place of `path` once it is on the disk. Needs `sole_writer`."""
    draft = path.parent / DRAFTS / path.name
    with writing(path):
        draft.parent.mkdir(exist_ok=True)
        write(draft)
        _sync(draft, os.O_RDWR)
        draft.replace(path)
        if os.name == "posix":  # so that after a power cut no file is newer than one replaced before it
            _sync(path.parent, os.O_RDONLY)


def write_json(path: Path, value: Any) -> None:
    replace(path, lambda draft: draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8"))


@contextmanager
def reading_json(path: Path) -> Iterator[Any]:
    """The file's value. A missing key or a wrong type met inside the block is reported as damage."""
    try:
        yield json.loads(path.read_bytes())
    except UserError:
        raise
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged or unreadable: {error}") from error


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
