"""The report as one PNG: for each suite, its groups' averages, and then a row of charts for each group."""

import io
import textwrap
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from maskedrl.report import text
from maskedrl.report.charts import ACCENT, BAND, INK, MUTED, Charts, styled
from maskedrl.report.comparison import Group, Suite
from maskedrl.report.notes import notes

SOFTWARE = "maskedrl report"
SIGNATURE = f"Software\0{SOFTWARE}".encode()
WIDTH, ROW, LINE, DPI = 13.0, 3.0, 0.24, 120  # inches, and dots to the inch
HEAT = LinearSegmentedColormap.from_list("heat", [BAND, "#86b9dc"])


def render(suites: Sequence[Suite]) -> bytes:
    strips = []
    with styled():
        for suite in suites:
            charts = Charts(suite)
            strips.append(_strip(1.0 + LINE * (len(suite.groups) + len(_notes(suite))), _summary, charts))
            strips += [_strip(ROW, _group, charts, group) for group in suite.groups]
    imsave(file := io.BytesIO(), np.vstack(strips), format="png", dpi=DPI, metadata={"Software": SOFTWARE})
    return file.getvalue()


def _strip(height: float, draw: Callable[..., None], *arguments: object) -> np.ndarray:
    """The pixels of one row. Laid out together, the rows' margins would have to agree."""
    figure = Figure((WIDTH, height), DPI, layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.12))
    draw(figure, *arguments)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())


def _notes(suite: Suite) -> list[str]:
    return [line for note in notes(suite) for line in textwrap.wrap(note, 190)]


def _summary(row: Figure, charts: Charts) -> None:
    suite, digits = charts.suite, charts.suite.unit.digits
    row.suptitle(_clipped(suite.title, 130), x=0.01, ha="left", size=12, weight="bold")
    row.supxlabel("\n".join(_notes(suite)), x=0.01, ha="left", size=8.5, color=MUTED)
    columns = {
        f"Average performance ({suite.unit.title})": ([g.average_performance for g in suite.groups], digits),
        "Forgetting": ([group.forgetting for group in suite.groups], digits),
        "Forward transfer": ([group.forward_transfer for group in suite.groups], 2),
    }
    shown = {title: column for title, column in columns.items() if any(column[0])}
    if not shown:
        return
    panels = row.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, (title, (figures, places)) in zip(panels, shown.items(), strict=True):
        means = [figure.mean if figure else 0 for figure in figures]
        errors = [(figure and figure.std) or np.nan for figure in figures]
        bars = axes.barh(range(len(means)), means, 0.6, xerr=errors, color=ACCENT, ecolor=INK)
        axes.bar_label(bars, [text.spread(figure, places) for figure in figures], padding=4)
        axes.set_title(title, loc="left", size=9, color=MUTED)
        axes.set(xticks=[], ylim=(len(means) - 0.5, -0.5))
        axes.margins(x=0.25)
        axes.set_yticks(range(len(means)), [_clipped(group.label, 60) for group in suite.groups], color=INK)


def _group(row: Figure, charts: Charts, group: Group) -> None:
    seeds = f"seed{'s' if len(group.seeds) > 1 else ''} {', '.join(map(str, group.seeds))}"
    row.suptitle(_clipped(f"{group.label} ({seeds})", 150), x=0.01, ha="left", size=10, weight="bold")
    matrix, scores, losses = row.subplots(1, 3)
    _matrix(matrix, charts, group)
    charts.scores(scores, group)
    charts.losses(losses, group)
    if phases := charts.phases(group):
        keys = [Line2D([], [], color=charts.phase_colours[phase]) for phase in phases]
        losses.legend(keys, phases, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)


def _matrix(axes: Axes, charts: Charts, group: Group) -> None:
    cells, names = group.matrix, [task.name for task in group.first.tasks]
    heat = [[charts.heat(cell.mean) if cell else np.nan for cell in row] for row in cells]
    axes.imshow(heat, cmap=HEAT, vmin=0, vmax=1, aspect="auto")
    for task, row in enumerate(cells):
        axes.plot(-0.5, task, "o", color=charts.task_colours[names[task]], markersize=5, clip_on=False)
        for stage, cell in enumerate(row):
            if cell:
                label = text.number(cell.mean, charts.suite.unit.digits)
                axes.text(stage, task, label, ha="center", va="center", size=min(9, 70 / len(names)))
    axes.set_xticks(range(len(names)), [str(stage + 1) for stage in range(len(names))])
    axes.set_yticks(range(len(names)), [f"{_clipped(name, 24)} " for name in names], color=INK)
    axes.set_xlabel("after stage")


def _clipped(name: str, width: int) -> str:
    return name if len(name) <= width else f"{name[: width - 1]}…"
