"""Derives every seed in a collector from one number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rollstream.common.seeding import derive, fresh_entropy, seed_chain, seed_generator
from rollstream.rollout.runner import ResetPlan

_BUILD, _RNGS, _ACTIONS, _FRESH = range(4)


class Seeds:
    """The user's seed, or entropy from the system in its place.

    Attributes:
        seeded: Whether the user gave a seed.
    """

    def __init__(self, seed: int | None) -> None:
        self.seeded = seed is not None
        self._entropy = fresh_entropy() if seed is None else seed
        self._draws = 0

    def for_building(self, worker: int) -> int:
        """The seed for a worker's global RNGs while its env and policy factories run."""
        return derive(self._entropy, _BUILD, worker)

    def initial(self, sizes: Sequence[int], copies: Sequence[bool]) -> list[ResetPlan]:
        """Unseeded envs are left alone, unless they are copies and would repeat one another."""
        plans, _ = _reset_plans(self._entropy, sizes)
        return [
            plan if self.seeded or is_copy else plan._replace(env_seeds=None)
            for plan, is_copy in zip(plans, copies, strict=True)
        ]

    def set(self, seed: int, sizes: Sequence[int], static: bool) -> tuple[list[ResetPlan], int]:
        """The plans for a new seed, and the seed that follows the last env's."""
        self.seeded, self._entropy, self._draws = True, seed, 0
        return _reset_plans(seed, sizes, static)

    def fresh(self, sizes: Sequence[int], salt: int = 0) -> list[ResetPlan]:
        """Plans with seeds that were not used before, for a resume or a replaced worker."""
        self._draws += 1
        return _reset_plans(
            seed_generator(derive(self._entropy, _FRESH, self._draws, salt)), sizes
        )[0]

    def repeatable(self) -> int | None:
        """The user's seed, unless a resume or a restart has moved on from it."""
        return self._entropy if self.seeded and not self._draws else None

    def state_dict(self) -> dict[str, Any]:
        return {"seeded": self.seeded, "entropy": str(self._entropy), "draws": self._draws}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Seeds:
        seeds = cls(int(state["entropy"]))
        seeds.seeded, seeds._draws = bool(state["seeded"]), int(state["draws"])
        derive(seeds._entropy, seeds._draws)  # refuses negative numbers now, and not in mid-load
        return seeds

    def continue_from(self, other: Seeds) -> None:
        self.seeded = self.seeded or other.seeded
        self._entropy, self._draws = other._entropy, other._draws


def _reset_plans(
    seed: int, sizes: Sequence[int], static: bool = False
) -> tuple[list[ResetPlan], int]:
    plans, following, actions = [], seed, derive(seed, _ACTIONS)
    for worker, size in enumerate(sizes):
        env_seeds, following = seed_chain(following, size, static)
        plans.append(ResetPlan(env_seeds, actions, derive(seed, _RNGS, worker)))
    return plans, following
