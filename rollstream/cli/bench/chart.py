"""Draws benchmark results, with matplotlib (the `plot` extra)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_BARE, _OURS, _PEER = "#adb5bd", "#1c7ed6", "#f08c00"


def draw(panels: Mapping[str, Sequence[Mapping[str, Any]]], path: Path) -> None:
    """One panel of bars for each title: the median share of the bare loop, with its quartiles."""
    from matplotlib.figure import Figure

    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    height = 1.1 + 0.26 * max(map(len, panels.values()))
    figure = Figure(figsize=(7 * columns, height * rows), layout="constrained")
    for number, (title, results) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, number)
        for row, result in enumerate(results):
            share, (low, high) = result["share"], result["share_quartiles"]
            colour = _BARE if "bare" in result["name"] else _PEER if result.get("peer") else _OURS
            axes.barh(row, share, xerr=[[share - low], [high - share]], color=colour)
            axes.text(high, row, f"  {share:.2f}", va="center", fontsize=9)
        axes.set_yticks(range(len(results)), [result["name"] for result in results])
        axes.set_ylim(len(results) - 0.4, -0.6)
        axes.set_xlim(0, 1.15 * max(1, *(result["share_quartiles"][1] for result in results)))
        axes.axvline(1, color=_BARE, linewidth=1, zorder=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(title=title, xlabel="speed, as a share of the bare loop")
    figure.savefig(path, dpi=110)
