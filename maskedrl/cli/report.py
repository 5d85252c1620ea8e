"""`report`."""

from collections.abc import Sequence
from typing import Any

from maskedrl.cli.tables import print_suite
from maskedrl.report import compare, write_report
from maskedrl.report.notes import notes


def report_command(runs: list[str], out: Sequence[str] = ("report.html",), **options: Any) -> None:
    suites = compare(runs, **options)
    write_report(suites, *out)
    for suite in suites:
        print_suite(suite)
        print(*notes(suite), "", sep="\n")
    print(f"Wrote {', '.join(out)}")
