"""Draws learning curves, with matplotlib (the `plot` extra)."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rollstream.cli.plot.curves import TITLES
from rollstream.cli.plot.logs import Log
from rollstream.common.text import printable

_COLUMNS, _COLOURS, _MOST_MARKERS = 3, 10, 20
_DASHES = ("-", "--", ":", "-.")


def draw(groups: Mapping[str, Sequence[Log]], metrics: Sequence[str]) -> Figure:
    """A panel for each metric, and in it a curve for each group of runs."""
    rows = -(-len(metrics) // _COLUMNS)
    columns = -(-len(metrics) // rows)
    labels = [
        textwrap.fill(printable(label) + f" ({len(logs)} runs)" * (len(logs) > 1), 60 * columns)
        for label, logs in groups.items()
    ]
    legend_height = 0.22 * sum(1 + label.count("\n") for label in labels)
    figure = Figure(figsize=(5.5 * columns, 3.8 * rows + legend_height), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": f"C{i % _COLOURS}", "linestyle": _DASHES[i // _COLOURS % len(_DASHES)]}
        for i in range(len(groups))
    ]
    for number, metric in enumerate(metrics, start=1):
        axes = figure.add_subplot(rows, columns, number)
        for logs, style in zip(groups.values(), styles, strict=True):
            curves = [np.array([*c.items()]).T for log in logs if (c := log.curve(metric))]
            _draw_group(axes, curves, style)
        axes.set_ylabel(printable(TITLES.get(metric, metric)), parse_math=False)
        axes.set_xlabel("frames")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    lines = [Line2D([], [], linewidth=2, **style) for style in styles]
    legend = figure.legend(lines, labels, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_group(axes: Any, curves: Sequence[Any], style: Mapping[str, Any]) -> None:
    """Each run faintly, and their mean and range over the frames that all of them cover."""
    if not curves:
        return
    frames = np.unique(np.concatenate([x for x, _ in curves]))
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    frames = frames[(start <= frames) & (frames <= end)]
    values = np.array([np.interp(frames, x, y) for x, y in curves])
    if len(curves) > 1:
        for x, y in curves:
            axes.plot(x, y, "." * (len(x) == 1), linewidth=0.7, alpha=0.45, **style)
        low, high = values.min(0), values.max(0)
        axes.fill_between(frames, low, high, color=style["color"], alpha=0.15, linewidth=0)
    marker = "o" if len(frames) <= _MOST_MARKERS else ""
    axes.plot(frames, values.mean(0), linewidth=2, marker=marker, markersize=4, **style)
