"""Compares a program with the policy itself, on the same inputs, noise and weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from rollstream.common.keys import Key, is_private, show
from rollstream.policies.calling import Values
from rollstream.policies.compiled.noise import InjectedNoise, NoiseSpec
from rollstream.policies.compiled.program import Program
from rollstream.policies.compiled.refusal import NotCompilable

_TOLERANCE = 1e-3
# Rounding errors are amplified in a few values, as in the log-probability of a saturated tanh.
_OUTLIER_SHARE, _OUTLIER_TOLERANCE = 0.1, 0.05


def cloned(inputs: Values) -> Values:
    return {key: v.clone() if isinstance(v, Tensor) else v for key, v in inputs.items()}


def varied(inputs: Values, generator: torch.Generator) -> Values:
    """Perturbed inputs, since the first real observations are often all alike, or all zero."""
    return {
        key: _perturbed(value, generator) if isinstance(value, Tensor) else value
        for key, value in inputs.items()
    }


def _perturbed(value: Tensor, generator: torch.Generator) -> Tensor:
    """A small random change that also moves zeros, and keeps variances positive."""
    if not value.is_floating_point():
        return value.clone()
    scale, shift = torch.rand((2, *value.shape), generator=generator).to(value)
    reach = 0.01 / math.sqrt(max(1, value.shape[1:].numel()))
    return torch.addcmul(reach * shift, value, 0.9 + 0.2 * scale)


def check(program: Program, examples: Sequence[Values], weights: Mapping[str, Tensor]) -> None:
    """Raises `NotCompilable` on a difference. It leaves the policy's weights perturbed."""
    generator = torch.Generator().manual_seed(0)
    pairs: list[tuple[Values, Values]] = []
    program.load(weights)
    for inputs in examples:
        if (pair := _run_both(program, inputs, generator)) is None:
            raise NotCompilable("its probabilities or actions are NaN")
        pairs.append(pair)
    parameters = [weight for weight in weights.values() if isinstance(weight, nn.Parameter)]
    # Parameters alone come first, because made-up buffers may be invalid and prove nothing.
    for changed in (parameters, [w for w in weights.values() if not isinstance(w, nn.Parameter)]):
        for weight in changed:
            weight.data.copy_(_perturbed(weight.data, generator))
        if changed:
            program.load(weights)
        for inputs in examples:
            if pair := _run_both(program, varied(inputs, generator), generator, made_up=True):
                pairs.append(pair)
    for compiled, eager in pairs:
        if any(key not in eager for key in compiled) or any(
            key not in compiled and not is_private(key) for key in eager
        ):
            raise NotCompilable("it does not write the same keys at each call")
    for key in program.trace.outputs:
        require_close(key, [(compiled[key], eager[key]) for compiled, eager in pairs])


def _run_both(
    program: Program, inputs: Values, generator: torch.Generator, made_up: bool = False
) -> tuple[Values, Values] | None:
    """The compiled and the eager outputs on the same noise, or `None` for invalid inputs."""
    for draw, buffer in zip(program.trace.draws, program.noise, strict=True):
        buffer.copy_(draw.sample(generator=generator))
    remaining = list(zip(program.trace.draws, program.noise, strict=True))

    def same_noise(wanted: NoiseSpec) -> Tensor:
        if not remaining or remaining[0][0].kind != wanted.kind:
            raise NotCompilable("it does not draw the same noise at each call")
        with _disable_current_modes():  # a padded trace has noise for more rows
            return remaining.pop(0)[1][tuple(map(slice, wanted.shape))].clone()

    if (compiled := program.run(inputs)) is None:
        return None
    try:
        with InjectedNoise(same_noise):
            # An eager output may be a view of a weight, which the check goes on to change.
            return cloned(compiled), cloned(program.eager(cloned(inputs)))
    except (ValueError, AssertionError):
        if made_up:
            return None
        raise


def require_close(key: Key, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
        raise NotCompilable(f"its {show(key)} has another shape or dtype when compiled")
    compiled, eager = (torch.stack(side) for side in zip(*pairs, strict=True))
    if torch.equal(compiled, eager):
        return
    if eager.is_floating_point():
        typical = float(eager.abs().nan_to_num(0, 0, 0).median())

        def share_beyond(tolerance: float) -> float:
            floor = tolerance * max(typical, 0.01)
            close = torch.isclose(compiled, eager, tolerance, floor, equal_nan=True)
            return float((~close).double().mean())

        if share_beyond(_TOLERANCE) <= _OUTLIER_SHARE and not share_beyond(_OUTLIER_TOLERANCE):
            return
    gap = float((compiled.double() - eager.double()).abs().max())
    raise NotCompilable(f"its compiled {show(key)} differs from the eager one by up to {gap:.3g}")
