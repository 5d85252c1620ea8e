"""Numbers as a reader wants them."""

from maskedrl.report.metrics import Spread

MISSING = "\N{EN DASH}"


def number(value: float | None, digits: int) -> str:
    return MISSING if value is None else f"{value:z,.{digits}f}".replace("-", "\N{MINUS SIGN}")


def spread(figure: Spread | None, digits: int) -> str:
    if figure is None:
        return MISSING
    return number(figure.mean, digits) + ("" if figure.std is None else f" ± {number(figure.std, digits)}")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"
