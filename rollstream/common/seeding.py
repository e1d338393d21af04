"""Seed chains for envs, and the global RNGs that user code draws from."""

from __future__ import annotations

import contextlib
import contextvars
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

_in_private_rngs = contextvars.ContextVar("in_private_rngs", default=False)


def seed_generator(seed: int) -> int:
    """Returns the seed that follows `seed` in the chain that seeds a collector's envs.

    The chain is TorchRL's, so envs get the same seeds in both libraries.

    Args:
        seed: One env's seed, which must not be negative.

    Returns:
        The next env's seed, which is below `2**32`.

    Example:
        >>> from rollstream import seed_generator
        >>> from rollstream.envs import SerialEnv
        >>> with SerialEnv(2, "CartPole-v1") as env:  # the envs get 7 and seed_generator(7)
        ...     env.set_seed(7) == seed_generator(seed_generator(7))
        True
    """
    drawn = np.random.default_rng(seed).bytes(8)
    return int.from_bytes(drawn, "big") % 0xFFFFFFFF


def seed_chain(seed: int, count: int, static: bool = False) -> tuple[list[int], int]:
    """The seeds of `count` envs, and the seed that follows them."""
    seeds = []
    for _ in range(count):
        seeds.append(seed)
        if not static:
            seed = seed_generator(seed)
    return seeds, seed


def fresh_entropy() -> int:
    """A seed from the operating system."""
    return random.SystemRandom().getrandbits(63)


def derive(entropy: int, *path: int) -> int:
    """A 63-bit seed that is independent of the one for any other entropy or path."""
    state = np.random.SeedSequence(entropy, spawn_key=path).generate_state(1, np.uint64)
    return int(state[0]) >> 1


def seed_rngs(seed: int) -> None:
    """Seeds this process's `random`, `numpy` and `torch` (CUDA too), each differently."""
    random.seed(derive(seed, 0))
    np.random.seed(np.random.SeedSequence(derive(seed, 1)).generate_state(4))
    torch.default_generator.manual_seed(derive(seed, 2))
    # Until CUDA is initialised, torch queues the seed, in place of the user's and past our exit.
    may_queue = torch.backends.cuda.is_built() and not _in_private_rngs.get()
    if may_queue or torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(derive(seed, 3))


class RNGStates(NamedTuple):
    """The states of the global RNGs. `cuda` has one for each GPU, once CUDA is initialised."""

    python: tuple[Any, ...]
    numpy: Any
    cpu: torch.Tensor
    cuda: list[torch.Tensor]

    @classmethod
    def current(cls) -> RNGStates:
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        numpy = np.random.get_state(legacy=False)
        return cls(random.getstate(), numpy, torch.get_rng_state(), gpus)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        torch.cuda.set_rng_state_all(self.cuda)


class PrivateRNGs:
    """A second set of global RNG states, for code that must not disturb the user's."""

    def __init__(self) -> None:
        self._states: RNGStates | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Swaps these states in, and the user's back afterwards."""
        users, token = RNGStates.current(), _in_private_rngs.set(True)
        try:
            if self._states is not None:
                self._states.restore()
            yield
        finally:
            self._states = RNGStates.current()
            _in_private_rngs.reset(token)
            users.restore()
            # If CUDA was initialised in here, the user has drawn nothing from it yet.
            if self._states.cuda and not users.cuda:
                for generator in torch.cuda.default_generators:
                    generator.manual_seed(generator.initial_seed())
