"""Prints a benchmark's results as a table."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from rollstream.common.text import printable


def report_skipped(name: str, error: Exception) -> None:
    reason = str(error).partition("\n")[0]
    print(f"Skipped {name}: {printable(reason)}", file=sys.stderr)


def _table(title: str, headings: list[str]) -> Table:
    table = Table(
        "", title=escape(title), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    table.columns[0].no_wrap = True
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def print_report(report: Mapping[str, Any]) -> None:
    title = printable(report["env"])
    headings = ["frames/s", "share of\nbare loop"]
    if "call" not in report:
        title += f": {report['num_envs']} envs, {report['frames_per_batch']:,} frames a batch"
        title += ", central inference" * (report["inference"] == "central")
        headings += ["first\nbatch", "env", "policy", "waiting"]
    table = _table(title, headings)
    for result in report["results"]:
        cells = [f"{result['frames_per_second']:,.0f}", f"{result['share']:.2f}"]
        if "time_shares" in result:
            cells.append(f"{result['first_batch_seconds']:.2f} s")
            cells += [f"{share:.0%}" for share in result["time_shares"].values()]
        table.add_row(result["name"], *cells, style="dim" if "bare" in result["name"] else None)
    Console().print(table)
    if loops := report.get("vector_envs"):
        table = _table("In a loop of your own", ["frames/s", f"multiple of\n{loops[0]['name']}"])
        for loop in loops:
            table.add_row(loop["name"], f"{loop['frames_per_second']:,.0f}", f"{loop['share']:.2f}")
        Console().print(table)
    if "call" in report:
        print(printable(report["call"], keep="\n"))  # not through Rich, which would wrap it
