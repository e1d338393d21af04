"""Rewrites random operations as plain functions of noise, which can then be fed from outside."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rollstream.common.arrays import Array
from rollstream.common.transfers import CPU
from rollstream.policies.compiled.refusal import NotCompilable

_STEPS_AHEAD = 256
_VALUES_AHEAD = 1 << 15

_Arguments = dict[str, Any]
_Kind = Literal["uniform", "normal", "exponential", "integer"]


class NoiseSpec(NamedTuple):
    """One tensor of standard noise that a policy needs at each step."""

    kind: _Kind
    shape: tuple[int, ...]
    dtype: torch.dtype
    bounds: tuple[int, int] = (0, 0)

    def sample(
        self, *leading: int, generator: torch.Generator | None = None, device: torch.device = CPU
    ) -> Tensor:
        noise = torch.empty((*leading, *self.shape), dtype=self.dtype, device=device)
        return self.fill(noise, generator)

    def fill(self, noise: Tensor, generator: torch.Generator | None) -> Tensor:
        if self.kind == "uniform":
            return noise.uniform_(generator=generator)
        if self.kind == "normal":
            return noise.normal_(generator=generator)
        if self.kind == "integer":
            return noise.random_(*self.bounds, generator=generator)
        return noise.exponential_(generator=generator).clamp_(min=torch.finfo(self.dtype).tiny)


class NoiseBuffer:
    """Draws from torch's global RNG for many steps at once, independently of the batch length."""

    def __init__(self, draws: Sequence[NoiseSpec], buffers: Sequence[Array]) -> None:
        self._pairs = list(zip(draws, buffers, strict=True))
        size = sum(math.prod(draw.shape) for draw in draws)
        self._ahead = max(1, min(_STEPS_AHEAD, _VALUES_AHEAD // max(1, size)))
        self._blocks: list[tuple[Array, Array]] = []
        self._used = self._ahead

    def discard(self) -> None:
        """Forgets what was drawn ahead, so that a new seed takes effect at once."""
        self._used = self._ahead

    def advance(self) -> None:
        """Puts the next step's noise in the buffers."""
        step = self._used
        if step == self._ahead:
            self._blocks = [(into, draw.sample(step).numpy()) for draw, into in self._pairs]
            step = 0
        for buffer, block in self._blocks:
            buffer[...] = block[step]
        self._used = step + 1


class Mode(TorchDispatchMode):
    """A dispatch mode that does not import dynamo."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use imports dynamo, which takes seconds


class InjectedNoise(Mode):
    """Runs random operations on noise from `source`. Those without a rule are left alone.

    Args:
        source: Returns the noise for each random operation.
        on_probabilities: Called with what eager sampling would have checked for NaN and negatives.
    """

    def __init__(
        self,
        source: Callable[[NoiseSpec], Tensor],
        on_probabilities: Callable[[Tensor], None] = lambda _: None,
    ) -> None:
        super().__init__()
        self._source, self._on_probabilities = source, on_probabilities

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        rule = _RULES.get(name.rstrip("_").removesuffix("_like"))
        if rule is None or func.namespace != "aten":
            return func(*args, **kwargs)
        given = named_arguments(func, args, kwargs)
        if given.get("generator") is not None:
            raise NotCompilable(f"it calls {name} with a torch.Generator of its own")
        result = rule(self, given)
        target = given["self"] if name.endswith("_") else given.get("out")
        return result if target is None else target.copy_(result)

    def _like(self, kind: _Kind, given: _Arguments, bounds: tuple[int, int] = (0, 0)) -> Tensor:
        like = given.get("self", given.get("out"))
        default = torch.int64 if kind == "integer" else torch.get_default_dtype()
        dtype = given.get("dtype")
        if not isinstance(dtype, torch.dtype):  # a schema gives its default as a number
            dtype = default if like is None else like.dtype
        shape = given["size"] if "size" in given else given["self"].shape
        return self._source(NoiseSpec(kind, tuple(shape), dtype, bounds))

    def _rand(self, given: _Arguments) -> Tensor:
        low, high = given.get("from", 0), given.get("to", 1)
        return _affine(self._like("uniform", given), high - low, low)

    def _randn(self, given: _Arguments) -> Tensor:
        mean, std = given.get("mean", 0), given.get("std", 1)
        if tensors := [value for value in (mean, std) if isinstance(value, Tensor)]:
            spread = torch.broadcast_tensors(*tensors)[0]
            given = {"size": spread.shape, "dtype": tensors[0].dtype}
        return _affine(self._like("normal", given), std, mean)

    def _exponential(self, given: _Arguments) -> Tensor:
        return _affine(self._like("exponential", given), 1 / given["lambd"], 0)

    def _randint(self, given: _Arguments) -> Tensor:
        low: Any = given.get("low", given.get("from", 0))
        high = given.get("high", given.get("to"))
        if not isinstance(high, int):
            raise NotCompilable("it draws integers without a fixed upper bound")
        return self._like("integer", given, (low, high)).clone()

    def _bernoulli(self, given: _Arguments) -> Tensor:
        like = given["self"]
        chance: Any = given.get("p", like)
        dtype = torch.promote_types(like.dtype, torch.float32)
        if isinstance(chance, Tensor):
            self._on_probabilities(chance)
        hits: Tensor = self._source(NoiseSpec("uniform", tuple(like.shape), dtype)) < chance
        return hits.to(like.dtype)

    def _dropout(self, given: _Arguments) -> Tensor:
        values: Tensor = given["input"]
        kept: float = 1 - given["p"]
        if not given["train"] or kept == 1:
            return values
        if kept == 0:
            return values * 0
        return values * self._bernoulli({"self": values, "p": kept}) / kept

    def _multinomial(self, given: _Arguments) -> Tensor:
        """The argmax of `p / Exponential(1)` is category i with a chance in proportion to p[i]."""
        rates: Tensor = given["self"]
        count = given["num_samples"]
        self._on_probabilities(rates)
        if count > 1 and given["replacement"]:
            rates = rates.unsqueeze(-2).expand(*rates.shape[:-1], count, -1)
            return (rates / self._like("exponential", {"self": rates})).argmax(-1)
        speeds = rates / self._like("exponential", {"self": rates})
        return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


_RULES: dict[str, Callable[[InjectedNoise, _Arguments], Tensor]] = {
    "rand": InjectedNoise._rand,
    "uniform": InjectedNoise._rand,
    "randn": InjectedNoise._randn,
    "normal": InjectedNoise._randn,
    "exponential": InjectedNoise._exponential,
    "randint": InjectedNoise._randint,
    "random": InjectedNoise._randint,
    "bernoulli": InjectedNoise._bernoulli,
    "dropout": InjectedNoise._dropout,
    "multinomial": InjectedNoise._multinomial,
}


def _affine(noise: Tensor, scale: Any, shift: Any) -> Tensor:
    if isinstance(scale, Tensor) or scale != 1:
        noise = noise * scale
    # Always a new tensor, since the policy may edit it.
    return noise + shift if isinstance(shift, Tensor) or shift != 0 else noise.clone()


def named_arguments(func: Any, args: Sequence[Any], kwargs: _Arguments) -> _Arguments:
    """An operator's arguments under the names in its schema, defaults included."""
    declared = func._schema.arguments
    defaults = {a.name: a.default_value for a in declared if a.has_default_value()}
    return {**defaults, **{a.name: v for a, v in zip(declared, args, strict=False)}, **kwargs}
