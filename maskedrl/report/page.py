"""The report as one HTML page, which has no script and fetches nothing."""

import io
import re
from collections.abc import Callable, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from maskedrl import __version__
from maskedrl.report import text
from maskedrl.report.charts import ACCENT, BAND, COLOURS, INK, MUTED, RULE, Charts, styled
from maskedrl.report.comparison import Group, Suite
from maskedrl.report.labels import SEPARATOR, Settings, settings_of, varying
from maskedrl.report.metrics import Spread
from maskedrl.report.notes import notes
from maskedrl.report.units import UNITS

SIGNATURE = b'<meta name="generator" content="maskedrl report">'
SIZE, MARGINS = (3.9, 2.4), {"left": 0.155, "right": 0.985, "bottom": 0.155, "top": 0.97}

# The title and the format of each.
COSTS: dict[str, tuple[str, Callable[[float], str]]] = {
    "parameters": ("Parameters", "{:,.0f}".format),
    "updates": ("Updates", "{:,.0f}".format),
    "seconds": ("Wall time", text.duration),
    "cpu_seconds": ("CPU time", text.duration),
    "threads": ("Threads", "{:.3g}".format),
    "peak_resident_bytes": ("Memory", text.mebibytes),
    "peak_gpu_bytes": ("GPU memory", text.mebibytes),
}


def render(suites: Sequence[Suite]) -> bytes:
    environment = Environment(
        loader=PackageLoader("maskedrl.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": text.number, "themed": _themed}
    helpers = (Charts, notes, svg, split_settings, episodes, cost_columns, best)
    environment.globals |= {helper.__name__: helper for helper in helpers}
    environment.globals |= {"units": UNITS, "separator": SEPARATOR, "missing": text.MISSING}
    roles = {"ink": INK, "muted": MUTED, "rule": RULE, "band": BAND, "accent": ACCENT}
    template = environment.get_template("page.jinja")
    page = template.render(suites=suites, version=__version__, colours=COLOURS, roles=roles)
    return page.encode(errors="replace")


def svg(draw: Callable[[Axes, Group], None], group: Group) -> Markup:
    """A chart in the page's own font and colours. It holds none of the user's text."""
    with styled():
        figure = Figure(SIZE)
        draw(figure.subplots(gridspec_kw=MARGINS), group)
        figure.savefig(file := io.StringIO(), format="svg", transparent=True)
    drawing = file.getvalue()
    drawing = drawing[drawing.index("<svg") :]
    # Metadata holds the date and addresses; the style and the ids of groups would be the whole page's.
    drawing = re.sub(
        r'<(metadata|style).*?</\1>|(?<=<g) id="\w+"| xmlns(:\w+)?="[^"]+"', "", drawing, flags=re.S
    )
    drawing = re.sub(r"font-family: [^;]+; |(?<=>)\s+(?=<)|(?<=\d\.\d\d)\d{4}(?=[ \"])", "", drawing)
    return Markup(_themed(drawing))


def split_settings(suite: Suite) -> tuple[Settings, list[Settings]]:
    """Those that all groups share, and each group's others."""
    runs = [settings_of(group.first) for group in suite.groups]
    differing = varying(runs)
    shared = {key: value for key, value in runs[0].items() if key not in differing}
    return shared, [{key: run[key] for key in differing if key in run} for run in runs]


def episodes(suite: Suite) -> list[int]:
    return sorted({count for run in suite.runs for count in run.record.episodes})


def cost_columns(suite: Suite) -> dict[str, list[str]]:
    """By title, those that any group has."""
    costs = [group.costs for group in suite.groups]
    return {
        title: [show(cost.mean) if (cost := each[key]) else text.MISSING for each in costs]
        for key, (title, show) in COSTS.items()
        if any(each[key] for each in costs)
    }


def best(figures: Sequence[Spread | None]) -> float | None:
    """The highest mean, if there is a lower one."""
    means = {figure.mean for figure in figures if figure}
    return max(means) if len(means) > 1 else None


def _themed(source: str) -> str:
    """With each of the charts' colours replaced by its CSS variable."""
    return re.sub("|".join(COLOURS), lambda colour: f"var(--c{colour[0][1:]})", source)
