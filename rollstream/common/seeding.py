"""Seed chains for envs, and the global random streams that user code draws from."""

from __future__ import annotations

import contextlib
import contextvars
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_in_private_streams = contextvars.ContextVar("in_private_streams", default=False)


def seed_generator(seed: int) -> int:
    """The seed that follows `seed`. The chain is TorchRL's, so envs get the same seeds in both."""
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


def seed_streams(seed: int) -> None:
    """Seeds this process's `random`, `numpy` and `torch` (CUDA too), each differently."""
    random.seed(derive(seed, 0))
    np.random.seed(np.random.SeedSequence(derive(seed, 1)).generate_state(4))
    torch.default_generator.manual_seed(derive(seed, 2))
    # Until CUDA is initialised, torch queues the seed, in place of the user's and past our exit.
    may_queue = torch.backends.cuda.is_built() and not _in_private_streams.get()
    if may_queue or torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(derive(seed, 3))


class PrivateStreams:
    """States of `random`, `numpy` and `torch` that take the place of the user's for a while."""

    def __init__(self) -> None:
        self._states: tuple[Any, ...] | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        users, token = _get_states(), _in_private_streams.set(True)
        try:
            if self._states is not None:
                _set_states(self._states)
            yield
        finally:
            self._states = _get_states()
            _in_private_streams.reset(token)
            _set_states(users)
            if self._states[3] and not users[3]:  # CUDA began in here: the user has drawn nothing
                for generator in torch.cuda.default_generators:
                    generator.manual_seed(generator.initial_seed())


def _get_states() -> tuple[Any, ...]:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state(), gpus


def _set_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    torch.cuda.set_rng_state_all(states[3])
