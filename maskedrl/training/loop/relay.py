"""The other ranks' way to rank 0's keeper. No rank waits for another's training."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from maskedrl.training.core.tensors import Tensors, as_bytes, as_tensor
from maskedrl.training.loop.halt import Halt
from maskedrl.training.loop.keeper import Keeper
from maskedrl.training.loop.ranks import LostRank, Ranks, revive
from maskedrl.training.storage.checkpoint import Checkpoint
from maskedrl.training.storage.folder import MANIFEST, WEIGHTS, checkpoint_name, writing
from maskedrl.training.storage.metrics import Line
from maskedrl.training.storage.results import Score


class Remote:
    """Stands in for the keeper. Each reply says whether to stop."""

    def __init__(self, ranks: Ranks, halt: Halt) -> None:
        self.ranks, self.halt = ranks, halt

    def log(self, line: Line) -> None:
        self.call("log", line)

    def save(self, task: int, checkpoint: Checkpoint) -> None:
        self.call("save", task, checkpoint.facts, tensors=checkpoint.tensors)

    def scored(self, task: int, scores: dict[str, Score]) -> None:
        self.call("scored", task, scores)

    def commit(self) -> None:
        """Rank 0 does that in its own time."""

    def call(self, *request: Any, tensors: Tensors | None = None) -> None:
        self.ranks.send(0, request, tensors)
        self.halt.request(revive(self.ranks.receive(0)[0]))


def send_run(ranks: Ranks, folder: Path, pending: range) -> None:
    for rank in ranks.others:
        paths = [folder / name for name in _needed(ranks.size, rank, pending)]
        ranks.send(rank, None, {path.name: as_tensor(path.read_bytes()) for path in paths if path.exists()})


@contextmanager
def received_run(ranks: Ranks, pending: range) -> Iterator[Path]:
    """A passing copy of what this rank needs of the run."""
    files = ranks.receive(0)[1]
    with TemporaryDirectory(prefix="maskedrl-") as folder:
        for name in files.keys() & _needed(ranks.size, ranks.rank, pending):
            with writing(path := Path(folder, name)):
                path.write_bytes(as_bytes(files.pop(name)))
        yield Path(folder)


@contextmanager
def calling(ranks: Ranks, halt: Halt) -> Iterator[Remote]:
    remote, failure = Remote(ranks, halt), None
    try:
        yield remote
    except BaseException as error:
        failure = ranks.describe(error)
        raise
    finally:
        with suppress(LostRank):
            remote.call("leave", failure)


@contextmanager
def serving(ranks: Ranks, halt: Halt, keeper: Keeper) -> Iterator[Keeper]:
    """Answer each other rank from a thread while rank 0 learns its own tasks, and then until they leave."""
    news: SimpleQueue[None] = SimpleQueue()
    staying = set(ranks.others)

    def answer(rank: int) -> None:
        request, tensors = ranks.receive(rank)
        try:
            match request:
                case ["log", line]:
                    keeper.log(line)
                case ["save", task, facts]:
                    keeper.save(task, Checkpoint(**facts, tensors=tensors))
                case ["scored", task, scores]:
                    keeper.scored(task, scores)
                    news.put(None)
                case ["leave", failure]:
                    halt.request(revive(failure))
                    staying.discard(rank)
        except Exception as error:
            halt.request(error)
        ranks.send(rank, ranks.describe(halt.reason))

    def serve(rank: int) -> None:
        try:
            while rank in staying:
                answer(rank)
        except Exception as error:
            halt.request(error)
        staying.discard(rank)
        news.put(None)

    threads = [Thread(target=serve, args=(rank,)) for rank in ranks.others]
    for thread in threads:
        thread.start()
    try:
        yield keeper
        while staying:
            news.get()
            keeper.commit()
        keeper.commit()
    except BaseException as error:
        halt.request(error)
        raise
    finally:
        for thread in threads:
            thread.join()
    halt.check()


def _needed(size: int, rank: int, pending: range) -> list[str]:
    return [MANIFEST, WEIGHTS, *(checkpoint_name(task) for task in pending if task % size == rank)]
