"""Times a family of cases and ranks them, worst first."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from statistics import geometric_mean

import torch

from benchmarks.sweep.cases import Case
from benchmarks.timing import time_in_turn

Family = Callable[[Random], Case | None]


@dataclass
class Result:
    number: int
    label: str
    ours: float
    peers: dict[str, float]
    allowance: float | None

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours

    @property
    def margin(self) -> float:
        """Below 1 for a case that misses its target or, if it has none, loses to a peer."""
        return self.ratio if self.allowance is None else self.allowance / self.ours

    def __str__(self) -> str:
        times = ", ".join(f"{name} {1e6 * seconds:.0f}" for name, seconds in self.peers.items())
        missed = ", MISSED" if self.allowance is not None and self.margin < 1 else ""
        return f"{self.ratio:5.2f}x  #{self.number} {self.label}: {1e6 * self.ours:.0f} us; {times}{missed}"


def draw(family: Family, seed: int, number: int, device: str) -> Case:
    """Depends on no other case, so that any one can be drawn again."""
    rng = Random(f"{seed} {number}")
    torch.manual_seed(rng.getrandbits(32))
    with torch.device(device):
        while (case := family(rng)) is None:
            pass
    return case


def measure(case: Case, number: int, device: str, compiled: bool = False, turn: float = 0.02) -> Result:
    peers, result = case.peers(compiled), case.ours()
    for peer in peers.values():
        case.agree(result, peer())
    seconds = time_in_turn({"maskedrl": case.ours, **peers}, rounds=3, turn=turn, device=device)
    ours = seconds.pop("maskedrl")
    return Result(number, case.label, ours, seconds, case.allowance(seconds) if case.allowance else None)


def sweep(family: Family, seed: int, cases: int, compiled: int, device: str) -> list[Result]:
    """A glance at each case, and a longer look at those that seem to lose, whose verdict stands.

    Compiling takes seconds a case, so only the `compiled` worst are then timed beside torch.compile.
    """
    results = []
    for number in range(cases):
        case = draw(family, seed, number, device)
        glance = measure(case, number, device, turn=0.005)
        results.append(glance if glance.margin >= 1 else measure(case, number, device))
    results.sort(key=lambda result: result.margin)
    worst = [result.number for result in results[:compiled]]
    results[:compiled] = [
        measure(draw(family, seed, number, device), number, device, True) for number in worst
    ]
    return sorted(results, key=lambda result: result.margin)


def share_on_target(results: list[Result]) -> float | None:
    promised = [result.margin >= 1 for result in results if result.allowance is not None]
    return sum(promised) / len(promised) if promised else None


def describe(results: list[Result], worst: int) -> Iterator[str]:
    ratios, share = [result.ratio for result in results], share_on_target(results)
    yield (
        f"{len(results)} cases against the fastest peer: geometric mean {geometric_mean(ratios):.2f}x, "
        f"from {min(ratios):.2f}x to {max(ratios):.2f}x"
        + ("" if share is None else f"; {share:.0%} on target")
    )
    yield from map(str, results[:worst])
