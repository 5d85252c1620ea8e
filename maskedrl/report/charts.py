"""The charts that the page and the picture share. Stage j spans x from j to j + 1."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np
from matplotlib import style, ticker
from matplotlib.axes import Axes

from maskedrl.report.comparison import Group, Suite
from maskedrl.report.measures import Measures
from maskedrl.report.records import Record

# Each colour on a light and on a dark ground. The series are Okabe and Ito's, then three of Paul Tol's.
SERIES = {
    "#0072b2": "#4aa3e0",
    "#d55e00": "#f07f3c",
    "#009e73": "#2dbf95",
    "#cc79a7": "#e09ac2",
    "#e69f00": "#f0c24b",
    "#56b4e9": "#a5dcfa",
    "#332288": "#9a8cf0",
    "#882255": "#d4567f",
    "#999933": "#bcbc5e",
    "#555555": "#c4c4c4",
}
INK, MUTED, RULE, BAND, ACCENT = "#1c2128", "#5d6673", "#dde1e6", "#f3f5f7", next(iter(SERIES))
COLOURS = SERIES | {INK: "#e4e8ed", MUTED: "#98a2af", RULE: "#313842", BAND: "#1a1f26"}

STYLE = {
    "text.parse_math": False,  # names may hold dollar signs
    "font.size": 8.5,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "svg.fonttype": "none",
    "svg.hashsalt": "maskedrl",  # the same runs give the same bytes
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.{size}.size": 0 for axis in "xy" for size in ("major", "minor")},
    **{f"{axis}tick.labelcolor": MUTED for axis in "xy"},
}
MOST_LOSS_POINTS = 60  # of one phase; beyond that, neighbours are averaged

Line = tuple[np.ndarray, np.ndarray]


def styled() -> AbstractContextManager[None]:
    return style.context(["default", STYLE])


class Charts:
    """Draws any group of a suite, with the colours and scales that all its groups share."""

    def __init__(self, suite: Suite) -> None:
        self.suite = suite
        self.task_colours = _colours([task.name for task in suite.tasks])
        self.phase_colours = _colours([kind for group in suite.groups for kind in self.phases(group)])

    @cached_property
    def score_range(self) -> tuple[float, float]:
        """It includes 0."""
        lines = (_score_line(run, task) for run in self.suite.runs for task in range(len(self.suite.tasks)))
        scores = np.concatenate([[0.0], *(y for _, y in lines)])
        low, high = float(scores.min()), max(float(scores.max()), 1.0 if self.suite.unit.full == 1 else 0.0)
        return low, high if high > low else low + 1

    def share(self, score: float) -> float:
        """Where a score lies in `score_range`, from 0 to 1."""
        low, high = self.score_range
        return (score - low) / (high - low)

    def heat(self, score: float) -> float:
        return self.share(score) if self.suite.runs[0].comparable else 0.0

    def phases(self, group: Group) -> list[str]:
        return list(dict.fromkeys(kind for run in group.runs for _, _, kind, _ in _loss_lines(run.record)))

    def scores(self, axes: Axes, group: Group) -> None:
        for index, task in enumerate(group.first.tasks):
            lines, colour = [_score_line(run, index) for run in group.runs], self.task_colours[task.name]
            for x, y in _draw(axes, lines, colour):
                axes.plot(x[x % 1 == 0], y[x % 1 == 0], "o", color=colour, markersize=3.5, clip_on=False)
        low, high = self.score_range
        axes.set_ylim(low - 0.03 * (high - low), high + 0.05 * (high - low))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        self._frame(axes, self.suite.unit.title)

    def losses(self, axes: Axes, group: Group) -> None:
        seeds: dict[tuple[int, str, str], list[Line]] = {}
        for run in group.runs:
            for stage, phase, kind, line in _loss_lines(run.record):
                seeds.setdefault((stage, phase, kind), []).append(line)
        for (_, _, kind), lines in seeds.items():
            _draw(axes, lines, self.phase_colours[kind])
        losses = np.concatenate([[], *(y for lines in seeds.values() for _, y in lines)])
        if losses.size and 0 < 10 * losses.min() < losses.max():
            axes.set_yscale("log")
            if losses.max() < 300 * losses.min():
                axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_locator(ticker.NullLocator())
        else:
            axes.set_ylim(losses.min(initial=0), 1.05 * losses.max(initial=0) or 1)
            axes.locator_params("y", nbins=5)
        self._frame(axes, "loss")

    def _frame(self, axes: Axes, title: str) -> None:
        count = len(self.suite.tasks)
        for stage in range(1, count, 2):
            axes.axvspan(stage, stage + 1, color=BAND, linewidth=0, zorder=0)
        axes.vlines(
            range(count + 1), 0, 1, RULE, linewidth=0.6, transform=axes.get_xaxis_transform(), zorder=1
        )
        labelled = range(0, count, math.ceil(count / 15))
        axes.set_xticks([stage + 0.5 for stage in labelled], [str(stage + 1) for stage in labelled])
        axes.set(xlim=(0, count), xlabel="stage", ylabel=title)
        axes.grid(axis="y")


def _colours(names: Sequence[str]) -> dict[str, str]:
    return {name: list(SERIES)[index % len(SERIES)] for index, name in enumerate(dict.fromkeys(names))}


def _score_line(run: Measures, task: int) -> Line:
    """While the task is learned, and then after each later stage."""
    curve, later = run.curve(task), run.matrix[task, task + 1 :]
    x = np.concatenate([task + np.array(curve.updates) / curve.length, task + 2 + np.arange(len(later))])
    y = np.concatenate([curve.scores, later])
    return x[np.isfinite(y)], y[np.isfinite(y)]


def _loss_lines(record: Record) -> Iterator[tuple[int, str, str, Line]]:
    """Each phase's stage, name, kind and losses, stretched over the whole stage."""
    for stage, task in enumerate(record.tasks):
        for phase, losses in record.losses.get(task.name, {}).items():
            points = np.array(list(losses.items()))
            if len(points) > MOST_LOSS_POINTS:
                points = np.array([part.mean(0) for part in np.array_split(points, MOST_LOSS_POINTS)])
            kind = phase.partition(" (")[0]  # a phase for another task names it in brackets
            yield stage, phase, kind, (stage + points[:, 0] / record.phase_steps(stage, phase), points[:, 1])


def _draw(axes: Axes, seeds: Sequence[Line], colour: str) -> Sequence[Line]:
    """The seeds' mean within their range, or each seed if their points differ. Returns the lines drawn."""
    x, lines = seeds[0][0], seeds
    if len(seeds) > 1 and all(np.array_equal(x, other) for other, _ in seeds):
        y = np.array([values for _, values in seeds])
        axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.18, linewidth=0)
        lines = [(x, y.mean(0))]
    for x, y in lines:
        axes.plot(x, y, "-" if len(x) > 1 else ".", color=colour, linewidth=1.4, clip_on=False)
    return lines
