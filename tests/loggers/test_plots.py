"""The picture of the distributions, judged by what its figure holds."""

import math
import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from tensordict import TensorDict

from rollstream.loggers import Histogram, plot_distributions


@pytest.fixture
def figures(monkeypatch):
    drawn, draw = [], FigureCanvasAgg.draw
    monkeypatch.setattr(
        FigureCanvasAgg, "draw", lambda self: drawn.append(self.figure) or draw(self)
    )
    return drawn


def test_each_component_gets_a_panel_without_the_padding(figures):
    force = torch.tensor([[[0.5, 0.1], [0.25, math.nan]], [[0.75, 0.2], [0, 0]]]).bfloat16()
    entries = {
        ("action", "gear"): torch.tensor([[2, 2], [5, 0]]),
        ("action", "force"): force.requires_grad_(),
        ("observation", "action"): torch.zeros(2, 2),
        ("collector", "mask"): torch.tensor([[True, True], [True, False]]),
    }
    settings = matplotlib.rcParams.copy()
    image = plot_distributions(TensorDict(entries, [2, 2]), [-200.0, -200.0])
    panels = {axes.get_title(): axes.patches for axes in figures[0].axes}
    returns, gear, first, _ = panels.values()
    assert list(panels) == [
        "episode return",
        "action/gear",
        "action/force[0]",
        "action/force[1] (1 not finite)",
    ]
    assert [(bar.get_center()[0], bar.get_height()) for bar in returns] == [(-200, 2)]
    assert [(bar.get_center()[0], bar.get_height()) for bar in gear] == [(2, 2), (5, 1)]
    counts, edges, _ = first[0].get_data()
    assert (counts.sum(), edges[0], edges[-1]) == (3, 0.25, 0.75)
    assert image.pixels.shape == (240, 1280, 3)
    for colour in (0x1C, 0x7E, 0xD6), (0xF0, 0x8C, 0x00):
        assert (image.pixels == colour).all(axis=-1).mean() > 0.05
    assert dict.__eq__(matplotlib.rcParams, settings)
    assert not matplotlib._pylab_helpers.Gcf.get_all_fig_managers()


def test_too_many_components_and_no_episodes_are_said(figures, monkeypatch):
    monkeypatch.setattr("rollstream.loggers.plots._MOST_PANELS", 2)
    plot_distributions(TensorDict({("agents", "action"): torch.rand(4, 3, 2)}, [4]), [])
    assert figures[0].get_suptitle() == "the first 1 of 6 action components"
    assert figures[0].axes[0].texts[0].get_text() == "no episodes"
    assert figures[0].axes[1].get_title() == "agents/action[0, 0]"


@pytest.mark.parametrize(
    "values", [[], [0], [1e30] * 2, [1, np.nextafter(1, 2)], [-1.7e308, 1.7e308], range(100)]
)
def test_bins_hold_every_value(values):
    counts, edges = Histogram(values).bins()
    assert counts.sum() == len(values)
    assert (edges[1:] > edges[:-1]).all()


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(TypeError, match="takes a whole batch"):
        plot_distributions(torch.zeros(4, 2))
    with pytest.raises(ValueError, match="no 'action'"):
        plot_distributions(TensorDict(move=torch.zeros(4), batch_size=[4]))
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        plot_distributions(TensorDict())
