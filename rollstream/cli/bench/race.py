"""Measures contenders in short alternating turns, because a machine's speed drifts."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

_TURN_SECONDS = 0.25
_FEWEST_ROUNDS = 3

#: Is told what is going on, and how much of it is done, from 0 to 1.
Show = Callable[[str, float], None]


class Contender(Protocol):
    def turn(self, seconds: float) -> float:
        """Runs for at least this long, waits until it is idle, and returns frames per second."""


def race(
    contenders: Mapping[str, Contender], seconds: float, show: Show, turn: float = _TURN_SECONDS
) -> dict[str, list[float]]:
    """Each contender's frames a second in each round, after one round to warm up."""
    rounds = max(_FEWEST_ROUNDS, round(seconds / turn))
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for done in range(rounds + 1):
        for position, name in enumerate(order):
            show(name, (done + position / len(order)) / (rounds + 1))
            rates[name].append(contenders[name].turn(seconds / rounds))
        order.reverse()  # so that a steady drift favours nobody
    return {name: each[1:] for name, each in rates.items()}


def summarise(name: str, rates: Sequence[float], baseline: Sequence[float]) -> dict[str, Any]:
    """Medians, and the quartiles of the ratios to a baseline's rates in the same rounds."""
    ratios = [rate / base for rate, base in zip(rates, baseline, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return {
        "name": name,
        "frames_per_second": statistics.median(rates),
        "share": median,
        "share_quartiles": [low, high],
    }
