"""The log of a run: one JSON object a line and, if asked, the same numbers for TensorBoard."""

import json
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskedrl.data.optional import require
from maskedrl.training.storage.folder import BOARD, METRICS, replace, writing

Line = Mapping[str, Any]
SCALARS = ("loss", "updates_per_second", "mean_return", "normalized_score", "success")


def summary_writer() -> Any:
    require("tensorboard", "tensorboard = true", extra="watch")
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter


def read_log(path: Path) -> Iterator[Line]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            with suppress(ValueError):  # a line that a crash or a full disk cut short
                yield json.loads(text)


class Metrics:
    """Appends to the log, first dropping each task's lines beyond the number in `saved`.

    Those were written after the task's checkpoint, and will be written again. Other tasks keep all theirs.
    """

    def __init__(self, folder: Path, saved: Mapping[str, int], tensorboard: bool) -> None:
        self.path, self.lock = folder / METRICS, threading.Lock()
        self.counts = Counter[str]()
        self.board = None
        if tensorboard:
            with writing(folder / BOARD):
                # Event files cannot be cut, so they are made again from the lines that stay.
                for events in (folder / BOARD).glob("events.out.tfevents.*"):
                    events.unlink()
                # TensorBoard's own writer would take a name with "://" for a URL.
                self.board = summary_writer()(str((folder / BOARD).resolve()), flush_secs=10)

        def rewind(draft: Path) -> None:
            with draft.open("wb") as file:
                for line in read_log(self.path):
                    if line["task"] not in saved or self.counts[line["task"]] < saved[line["task"]]:
                        file.write(self._record(line))

        replace(self.path, rewind)

    def write(self, line: Line) -> None:
        with self.lock, writing(self.path), self.path.open("ab") as file:
            file.write(self._record(line))

    def sync(self, task: str) -> int:
        """Put the log on the disk, and return how many of its lines are the task's."""
        with self.lock, writing(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())
            return self.counts[task]

    def close(self) -> None:
        if self.board is not None:
            with writing(self.path.with_name(BOARD)):
                self.board.close()

    def _record(self, line: Line) -> bytes:
        self.counts[line["task"]] += 1
        if self.board is not None:
            for tag, value, step in _scalars(line):
                self.board.add_scalar(tag, value, step, line["time"])
        return json.dumps(line).encode() + b"\n"


def _scalars(line: Line) -> Iterator[tuple[str, float, int]]:
    if line["event"] == "stage":
        series = [(f"{task}/stage", score, line["stage"]) for task, score in line["scores"].items()]
    else:
        series = [(f"{line['task']}/{line['phase']}", line, line["step"])]
    for prefix, values, step in series:
        yield from ((f"{prefix}/{key}", values[key], step) for key in SCALARS if values.get(key) is not None)
