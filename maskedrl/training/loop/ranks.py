"""The processes that torchrun started, and the messages between rank 0 and each of the others.

Only checkpoints travel, from host memory to rank 0's disk, so gloo carries them on any kind of device.
torch.distributed's object collectives are avoided because they unpickle.
"""

import atexit
import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskedrl.errors import Stopped, UserError
from maskedrl.training.core.tensors import Tensors, as_bytes, as_tensor, pack, unpack

# A rank that has finished waits for the others, which may train for days.
PATIENCE = timedelta(days=20)

Failure = int | str | None  # a signal's number, or a message


class LostRank(UserError):
    pass


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def others(self) -> range:
        return range(1, self.size)

    def send(self, to: int, facts: Any, tensors: Mapping[str, Tensor] | None = None) -> None:
        blob = as_tensor(pack(facts, tensors))
        with _reaching(to):
            dist.send(torch.tensor([len(blob)]), to, self.group)
            dist.send(blob, to, self.group)

    def receive(self, sender: int) -> tuple[Any, Tensors]:
        with _reaching(sender):
            dist.recv(length := torch.tensor([0]), sender, self.group)
            dist.recv(blob := torch.empty(int(length), dtype=torch.uint8), sender, self.group)
        return unpack(as_bytes(blob))

    def gather(self, facts: Any) -> list[Any]:
        """Every rank's `facts`, on every rank."""
        if self.rank:
            self.send(0, facts)
            return self.receive(0)[0]
        everyone = [facts, *(self.receive(rank)[0] for rank in self.others)]
        for rank in self.others:
            self.send(rank, everyone)
        return everyone

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks to leave this block. If any failed in it, all raise, with every message."""
        try:
            yield
        except BaseException as error:
            if self.size > 1:
                with suppress(LostRank):
                    joint = revive(_join(self.gather(self.describe(error))))
                    if isinstance(error, UserError) and joint is not None:
                        raise joint from error
            raise
        if failure := revive(_join(self.gather(None))):
            raise failure

    def describe(self, error: BaseException | None) -> Failure:
        """`error`, in a form that can be sent."""
        if error is None:
            return None
        if isinstance(error, KeyboardInterrupt):
            return error.signal if isinstance(error, Stopped) else signal.SIGINT
        if isinstance(error, Relayed):
            return str(error)
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        return f"Rank {self.rank}: {kind}{error}"


class Relayed(UserError):
    """Another rank's error, which already says whose it is."""


def revive(failure: Failure) -> BaseException | None:
    if failure is None:
        return None
    return Stopped(failure) if isinstance(failure, int) else Relayed(failure)


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """The ranks of torch.distributed's world if there is one, or else this process alone."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        try:
            dist.init_process_group("gloo")
        except (ValueError, RuntimeError) as error:
            raise UserError(f"WORLD_SIZE is set, but the ranks could not meet: {error}") from error
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if not (dist.is_available() and dist.is_initialized()):
        yield Ranks()
        return
    group = dist.new_group(backend="gloo", timeout=PATIENCE)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)


def _join(failures: list[Failure]) -> Failure:
    """The distinct messages, or failing that a signal."""
    messages: dict[str, str] = {}
    for failure in failures:
        if isinstance(failure, str):
            messages.setdefault(failure.partition(": ")[2], failure)
    return "\n".join(messages.values()) or next(filter(None, failures), None)


@contextmanager
def _reaching(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRank(f"The connection to rank {rank} was lost. Start the same command again.") from error
