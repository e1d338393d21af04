"""Turns a recording into a function that takes a step, and compares its rows with eager ones."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rollstream.common.keys import Key
from rollstream.policies.compiled.checking import require_close
from rollstream.policies.compiled.cudagraph import replaying
from rollstream.policies.compiled.engines import quiet_compilers
from rollstream.policies.compiled.refusal import NotCompilable, refusing_on_error
from rollstream.policies.compiled.step_recording import CAPTURED, Recording

# Rounding can tip a threshold or an argmax, and that env's rows differ from then on.
_TIPPED_SHARE = 0.01
_KEPT_GRAPHS = 8
# One thread, or it starts a pool of compiler processes that outlives the collector.
_OPTIONS = {"compile_threads": 1, "size_asserts": False}

_by_digest: dict[str, Callable[..., object]] = {}


def _fuse(recording: Recording, arguments: list[Tensor]) -> Callable[..., object]:
    """Calls `torch.compile`'s backend directly. Its guards would take as long as a small step."""
    import torch._inductor  # it takes seconds

    if (fused := _by_digest.pop(digest := recording.digest, None)) is None:
        fused = torch._inductor.compile(copy.deepcopy(recording.module), [*arguments], _OPTIONS)
    _by_digest[digest] = fused
    for oldest in list(_by_digest)[:-_KEPT_GRAPHS]:
        del _by_digest[oldest]
    return fused


class StepProgram:
    """A compiled step. Making one takes a few real steps, which the caller must undo.

    Attributes:
        run: Takes a step with the noise that the recording's draws hold.
        warning: Why a CUDA graph's kernels are not fused, if they are not.
    """

    def __init__(self, recording: Recording, device: torch.device) -> None:
        self.recording, self.addresses = recording, recording.addresses()
        self.warning: str | None = None
        no_casts = torch.autocast(device.type, enabled=False)  # the graph has them already
        self._call: Callable[[], object]
        try:
            with refusing_on_error("torch.compile failed"), quiet_compilers(), no_casts:
                arguments = recording.arguments(device)
                self._call = functools.partial(_fuse(recording, arguments), *arguments)
                self._call()
        except NotCompilable as refusal:
            if device.type not in CAPTURED:
                raise
            self._call = functools.partial(recording.module, *recording.arguments())
            self.warning = (
                f"compile_rollout=True: steps are replayed as a CUDA graph, but their kernels are "
                f"not fused, because {refusal}."
            )
        if torch.is_autocast_enabled(device.type):
            self._call = no_casts(self._call)
        # `_call` stays, since a CUDA graph has only the addresses of its arguments.
        self.run = self._call
        if device.type in CAPTURED:
            with refusing_on_error("capturing it failed"):
                self.run = replaying(self._call, device)

    def __call__(self) -> None:
        for spec, generator, noise in self.recording.draws:
            spec.fill(noise, generator)
        self.run()


def require_same_rows(
    compiled: Sequence[Mapping[Key, Tensor]], eager: Sequence[Mapping[Key, Tensor]], envs: int
) -> None:
    """Takes each step's values by key. Raises `NotCompilable` unless they differ by rounding."""
    pairs = {
        key: [(ours[key], theirs[key]) for ours, theirs in zip(compiled, eager, strict=True)]
        for key in eager[0]
    }
    differs = torch.zeros(envs, dtype=torch.bool)
    for steps in pairs.values():
        for a, b in steps:
            close = torch.isclose(a.double(), b.double(), 1e-3, 1e-3, equal_nan=True)
            differs |= ~close.reshape(envs, -1).all(1)
    rows = ~differs if differs.sum() <= _TIPPED_SHARE * envs else slice(None)
    try:
        for key, steps in pairs.items():
            require_close(key, [(a[rows], b[rows]) for a, b in steps])
    except NotCompilable as refusal:
        raise NotCompilable(
            f"{refusal}. A compiled step calls reset even if no episode has ended, so reset must "
            "change only the envs that its mask marks"
        ) from None
