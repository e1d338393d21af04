"""Draws distributions, with matplotlib (the `plot` extra)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from rollstream.common.arrays import Array
from rollstream.common.extras import needs_extra
from rollstream.common.keys import ACTION, MASK, flatten, is_private
from rollstream.loggers.values import Histogram, Image, to_array

_MOST_PANELS, _COLUMNS, _MOST_BARS = 24, 4, 40
_ACTIONS, _RETURNS = "#1c7ed6", "#f08c00"


def plot_distributions(batch: TensorDictBase, returns: Any = None) -> Image:
    """Draws a histogram of the returns, and one of each component of a batch's actions.

    This needs the `plot` extra.

    Args:
        batch: A collector's batch, of any batch shape. Padding is left out.
        returns: Episode returns, as a list, an array or a tensor. Without them, only the actions
            are drawn.

    Returns:
        An image with up to 24 panels, which can be logged.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollstream.loggers import plot_distributions
        >>> batch = TensorDict(action=torch.randn(100), batch_size=[100])
        >>> plot_distributions(batch, returns=[10.0, 12.5, 9.0])
        Image(640x240)
    """
    with needs_extra("plot", "plot_distributions"):
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

    actions = _action_components(batch)
    panels = [] if returns is None else [("episode return", returns, _RETURNS, "episodes")]
    shown = list(actions.items())[: _MOST_PANELS - len(panels)]
    panels += [(name, values, _ACTIONS, "steps") for name, values in shown]
    rows = -(-len(panels) // _COLUMNS)
    columns = -(-len(panels) // rows)
    figure = Figure(figsize=(3.2 * columns, 2.4 * rows), dpi=100, layout="constrained")
    if len(shown) < len(actions):
        figure.suptitle(f"the first {len(shown)} of {len(actions)} action components")
    for number, (title, values, colour, unit) in enumerate(panels, start=1):
        _draw(figure.add_subplot(rows, columns, number), title, Histogram(values), colour, unit)
    canvas: Any = FigureCanvasAgg
    pixels, (width, height) = canvas(figure).print_to_buffer()
    return Image(np.frombuffer(pixels, np.uint8).reshape(height, width, 4)[..., :3])


def _action_components(batch: TensorDictBase) -> dict[str, Array]:
    """Also finds the parts of a `Dict` action, and the actions of groups of agents."""
    if not isinstance(batch, TensorDictBase):
        raise TypeError(
            f"plot_distributions takes a whole batch, not a {type(batch).__name__}, whose steps "
            "it could not tell from its components. Pass TensorDict(action=actions, "
            "batch_size=[steps])."
        )
    mask = batch.get(MASK, None)
    steps = math.prod(batch.shape)
    real = np.ones(steps, bool) if mask is None else to_array("The mask", mask).reshape(steps)
    components = {}
    for key, leaf in flatten(batch).items():
        is_action = ACTION[0] in key and not {"next", "observation"} & set(key)
        if not is_action or is_private(key) or not isinstance(leaf, Tensor):
            continue
        shape = leaf.shape[batch.ndim :]
        values = to_array("An action", leaf).reshape(steps, *shape)[real]
        for index in np.ndindex(*shape):
            suffix = str(list(index)) if math.prod(shape) > 1 else ""
            components["/".join(key) + suffix] = values[(slice(None), *index)]
    if not components:
        raise ValueError(f"The batch has no 'action'. Its keys are {list(batch.keys())}.")
    return components


def _draw(axes: Any, title: str, histogram: Histogram, colour: str, unit: str) -> None:
    if histogram.not_finite:
        title += f" ({histogram.not_finite} not finite)"
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    values = histogram.values
    if not values.size:
        axes.text(0.5, 0.5, f"no {unit}", ha="center", va="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    if np.ptp(values) < _MOST_BARS and (values % 1 == 0).all():
        axes.bar(*np.unique(values, return_counts=True), color=colour)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    else:
        counts, edges = histogram.bins(min(_MOST_BARS, 5 + math.isqrt(values.size)))
        axes.stairs(counts, edges, fill=True, color=colour)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.set_ylabel(unit, fontsize=9)
    axes.tick_params(labelsize=8)
