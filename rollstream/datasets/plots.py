"""Draws a dataset, with matplotlib (the `plot` extra), from a sample of its steps."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollstream.common.arrays import OBJECT, Array
from rollstream.common.extras import needs_extra
from rollstream.common.keys import ACTION, OBSERVATION
from rollstream.common.spaces import Leaf, leaves
from rollstream.datasets.source import Source, Transitions

with needs_extra("plot", "A dataset's plot"):
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

_STEPS, _BLOCKS, _FEATURES, _ACTION_LINES, _CATEGORIES = 4000, 200, 1024, 8, 64
_BLUE, _GREY = "#1c7ed6", "#495057"


class _Sample(NamedTuple):
    """For each step: each observation leaf's features, each action leaf, and two colourings."""

    features: list[Array]
    actions: list[Array]
    rewards: Array
    returns: Array


def draw(source: Source, returns: Array) -> Figure:
    if not source.frames:
        raise ValueError("The dataset has no steps, so there is nothing to draw.")
    observed, acted = (
        [leaf for leaf in leaves(space, key) if leaf.dtype != OBJECT]
        for space, key in zip(source.spaces, (OBSERVATION, ACTION), strict=True)
    )
    sample = _sample(source, observed, acted, returns)
    figure = Figure(figsize=(13, 4), dpi=100, layout="constrained")
    panels = figure.subplots(1, 3, width_ratios=[1, 1, 1.2])
    _draw_returns(panels[0], returns)
    _draw_actions(panels[1], acted, sample.actions)
    _draw_observations(figure, panels[2], observed, sample)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _sample(source: Source, observed: list[Leaf], acted: list[Leaf], returns: Array) -> _Sample:
    """Every step is as likely to be drawn as any other, whatever its episode's length."""
    generator = np.random.default_rng(0)
    count = min(source.block_count, _BLOCKS)
    numbers = np.sort(generator.choice(source.block_count, count, replace=False)).tolist()
    share = min(1.0, _STEPS * source.block_count / (source.frames * count))
    sizes = [int(np.prod(leaf.shape)) for leaf in observed]
    columns = [np.sort(generator.permutation(size)[:_FEATURES]) for size in sizes]

    def pick(block: Transitions) -> list[Array]:
        rows = np.flatnonzero(generator.random(len(block.rewards)) < share)
        features = [
            block.observations[leaf.key][rows].reshape(len(rows), size)[:, kept]
            for leaf, size, kept in zip(observed, sizes, columns, strict=True)
        ]
        actions = [block.actions[leaf.key][rows] for leaf in acted]
        return [*features, *actions, block.rewards[rows].sum(axis=1), block.traj_ids[rows]]

    *arrays, rewards, ids = map(
        np.concatenate, zip(*map(pick, source.blocks(numbers)), strict=True)
    )
    return _Sample(arrays[: len(observed)], arrays[len(observed) :], rewards, returns[ids])


def _are_whole(values: Array) -> bool:
    return bool((values == np.round(values)).all())


def _bins(values: Array) -> Array:
    """Whole numbers get bins of a whole width, or some bars would stand for more than others."""
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    if _are_whole(values) and high - low < 2**31:
        width = (high - low) // 40 + 1
        return np.arange(low - 0.5, high + width, width)
    margin = 0 if high - low > 1e-9 * abs(high) else max(0.5, 1e-6 * abs(high))
    return np.linspace(low - margin, high + margin, 31)


def _draw_returns(axes: Any, returns: Array) -> None:
    finite = returns[np.isfinite(returns)]
    axes.hist(finite, _bins(finite), color=_BLUE, rwidth=0.9)
    if len(finite):
        axes.axvline(finite.mean(), color=_GREY, linestyle="--", label=f"mean {finite.mean():,.4g}")
        axes.legend(loc="upper right", edgecolor="none", framealpha=1)
    axes.margins(y=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=_are_whole(finite), min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title=f"Returns of {_count(returns, 'episode')}", xlabel="return", ylabel="episodes")


def _draw_actions(axes: Any, acted: list[Leaf], arrays: list[Array]) -> None:
    lines = {}
    for leaf, array in zip(acted, arrays, strict=True):
        name = ".".join(leaf.key[1:]) or "action"
        for position, values in enumerate(array.reshape(len(array), -1).T.astype(np.float64)):
            lines[f"{name}[{position}]" if leaf.shape else name] = values[np.isfinite(values)]
    if not lines:
        return _draw_notice(axes, "Actions", "text is not drawn")
    shown = list(lines.items())[:_ACTION_LINES]
    for name, values in shown:
        bins = _bins(values)
        weights = np.full(len(values), 1 / max(1, len(values)))
        if len(lines) == 1:
            axes.hist(values, bins, weights=weights, color=_BLUE, rwidth=0.9)
        else:
            axes.hist(values, bins, weights=weights, histtype="step", linewidth=1.5, label=name)
    if len(lines) > 1:
        axes.margins(y=0.25)
        axes.legend(
            frameon=False,
            fontsize=8,
            ncols=min(4, len(shown)),
            loc="upper center",
            columnspacing=1,
            handlelength=1,
        )
    if all(leaf.dtype.kind != "f" for leaf in acted):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    part = f" (the first {len(shown)} of {len(lines)})" if len(shown) < len(lines) else ""
    axes.set(title=f"Actions{part}", xlabel="value", ylabel="share of steps")


def _scaled(leaf: Leaf, values: Array) -> Array:
    """Centred features. Each leaf gets the same total variance, whatever its size and units."""
    if isinstance(leaf.space, spaces.Discrete) and leaf.space.n <= _CATEGORIES:
        values = values == np.unique(values)  # the numbers of categories mean nothing
    features = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    features -= features.mean(axis=0)
    if values.dtype.kind == "f":  # pixels share a unit, and scaling each would blow up rare ones
        features /= np.where(features.std(axis=0) > 1e-12, features.std(axis=0), 1)
    # A few steps, such as a game's title screen, must not decide the whole picture.
    distances = np.linalg.norm(features, axis=1, keepdims=True)
    if (far := np.quantile(distances, 0.99)) > 0:
        features *= far / np.maximum(distances, far)
        features -= features.mean(axis=0)
    scaled: Array = features / (np.sqrt(features.var(axis=0).sum()) or 1)
    return scaled


def project(features: Array) -> tuple[Array, Array]:
    """Centred rows on their first two principal components, and those components' shares."""
    features = np.pad(features, [(0, 0), (0, max(0, 2 - features.shape[1]))])
    variances, directions = np.linalg.eigh(features.T @ features)
    return features @ directions[:, :-3:-1], variances[:-3:-1].clip(0) / (variances.sum() or 1)


def _draw_observations(figure: Figure, axes: Any, observed: list[Leaf], sample: _Sample) -> None:
    if not observed:
        return _draw_notice(axes, "Observations", "text is not drawn")
    pairs = zip(observed, sample.features, strict=True)
    points, shares = project(np.concatenate([_scaled(*pair) for pair in pairs], axis=1))
    if len(np.unique(points.round(6), axis=0)) < min(_CATEGORIES, len(points) / 10):
        spread = 0.015 * (np.ptp(points) or 1)  # or each dot would hide hundreds
        points = points + np.random.default_rng(0).normal(0, spread, points.shape)
    colours, meaning = sample.rewards, "reward"
    if np.ptp(colours) == 0 and np.ptp(sample.returns) > 0:
        colours, meaning = sample.returns, f"episode's return (rewards are all {colours[0]:g})"
    # Rare rewards go on top, where they can be seen.
    order = np.argsort(np.abs(colours - np.median(colours)), kind="stable")
    dots = axes.scatter(*points[order].T, c=colours[order], s=7, linewidths=0, cmap="viridis")
    figure.colorbar(dots, ax=axes, label=meaning)
    axes.set(
        title=f"Observations of {_count(points, 'step')}",
        xlabel=f"first principal component ({shares[0]:.0%} of the variance)",
        ylabel=f"second ({shares[1]:.0%})",
    )


def _count(things: Array, noun: str) -> str:
    return f"{len(things):,} {noun}{'' if len(things) == 1 else 's'}"


def _draw_notice(axes: Any, title: str, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", color=_GREY, transform=axes.transAxes)
    axes.set(title=title, xticks=[], yticks=[])
