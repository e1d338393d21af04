"""Draws learning curves, with matplotlib (the `plot` extra)."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rollstream.cli.plot.curves import TITLES, Group
from rollstream.common.text import printable

_COLUMNS, _COLOURS, _MOST_MARKERS = 3, 10, 20
_DASHES = ("-", "--", ":", "-.")


def draw(groups: Sequence[Group], metrics: Sequence[str]) -> Figure:
    """A panel for each metric and each env, since envs' returns have different scales."""
    rows = -(-len(metrics) // _COLUMNS)
    columns = -(-len(metrics) // rows)
    # A setting looks the same on every env.
    styles: dict[str, dict[str, Any]] = {
        label: {"color": f"C{i % _COLOURS}", "linestyle": _DASHES[i // _COLOURS % len(_DASHES)]}
        for i, label in enumerate(dict.fromkeys(group.label for group in groups))
    }
    by_env = {each.env: [group for group in groups if group.env == each.env] for each in groups}
    legends = {env: [_entry(group, 60 * columns) for group in own] for env, own in by_env.items()}
    heights = [
        3.8 * rows + 0.22 * sum(1 + entry.count("\n") for entry in entries)
        for entries in legends.values()
    ]
    figure = Figure(figsize=(5.5 * columns, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(by_env), squeeze=False, height_ratios=heights)[:, 0]
    for part, (env, own) in zip(parts, by_env.items(), strict=True):
        part.suptitle(printable(env), parse_math=False)
        for number, metric in enumerate(metrics, start=1):
            axes = part.add_subplot(rows, columns, number)
            for _, label, logs in own:
                curves = [np.array([*c.items()]).T for log in logs if (c := log.curve(metric))]
                _draw_group(axes, curves, styles[label])
            _finish_panel(axes, TITLES.get(metric, metric))
        lines = [Line2D([], [], linewidth=2, **styles[group.label]) for group in own]
        legend = part.legend(lines, legends[env], loc="outside lower center", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _entry(group: Group, width: int) -> str:
    count = f" ({len(group.logs)} runs)" if len(group.logs) > 1 else ""
    return textwrap.fill(printable(group.label) + count, width)


def _finish_panel(axes: Any, title: str) -> None:
    axes.set_ylabel(printable(title), parse_math=False)
    axes.set_xlabel("frames")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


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
            axes.plot(x, y, marker="." if len(x) == 1 else "", linewidth=0.7, alpha=0.45, **style)
        low, high = values.min(0), values.max(0)
        axes.fill_between(frames, low, high, color=style["color"], alpha=0.15, linewidth=0)
    marker = "o" if len(frames) <= _MOST_MARKERS else ""
    axes.plot(frames, values.mean(0), linewidth=2, marker=marker, markersize=4, **style)
