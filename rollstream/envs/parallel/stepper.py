"""Steps an adapter one TensorDict at a time, for an env that is used without a collector."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rollstream.common.arrays import Array, conform, to_tensor, to_tensordict
from rollstream.common.keys import FLAGS, Key, flatten, is_under, show
from rollstream.common.seeding import fresh_entropy
from rollstream.common.structure import TensorDictStructure
from rollstream.envs.base import ArrayEnv
from rollstream.envs.conversion import reward_keys
from rollstream.policies.actor import Actor
from rollstream.policies.calling import make_caller
from rollstream.policies.uniform import UniformActions


class Stepper:
    """Knows which members are outside an episode, and so must not be stepped."""

    def __init__(self, env: ArrayEnv) -> None:
        self.env = env
        self.idle = set(range(env.num_envs))
        self._branches: dict[Key, tuple[int, ...]] = {
            (g,): (n,) for g, n in env.agent_groups.items()
        }
        self.seed_actions(fresh_entropy())

    def seed_actions(self, entropy: int) -> None:
        self._uniform = UniformActions(self.env.action_leaves, entropy, 0)

    def _pack(self, arrays: Mapping[Key, Array], flags: Array) -> TensorDictBase:
        copies = {key: array.copy() for key, array in arrays.items()}
        copies.update({(name,): flag for name, flag in zip(FLAGS, flags, strict=True)})
        return to_tensordict(copies, (self.env.num_envs,), self._branches)

    def _no_flags(self) -> Array:
        return np.zeros((len(FLAGS), self.env.num_envs, 1), bool)

    def reset(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> TensorDictBase:
        if positions:
            self.idle.update(positions)  # and so they stay, if one of them fails
            self.env.reset_envs(positions, seeds)
            self.idle.difference_update(positions)
        return self._pack(self.env.observed, self._no_flags())

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        env = self.env
        if self.idle:
            raise RuntimeError(
                f"Envs {sorted(self.idle)} are outside an episode. Call reset() first, or step "
                "with step_and_maybe_reset()."
            )
        actions, flags = self._actions(tensordict), self._no_flags()
        try:
            endings = env.step_envs(actions)
        except Exception:  # some envs have stepped, and nobody has seen where to
            self.idle.update(range(env.num_envs))
            raise
        for position, terminated, truncated in endings:
            flags[:, position, 0] = True, terminated, truncated
            self.idle.add(position)
        after = self._pack({**env.observed, **env.outcome}, flags)
        if (written := tensordict.get("next", None)) is not None:  # the recurrent state
            after.update({k: v for k, v in flatten(written).items() if after.get(k, None) is None})
        return tensordict.set("next", after)

    def _actions(self, tensordict: TensorDictBase) -> dict[Key, Array]:
        actions = {}
        for leaf in self.env.action_leaves[0]:
            if (value := tensordict.get(leaf.key, None)) is None:
                raise ValueError(f"step needs {show(leaf.key)}, with a row for each env.")
            shape = (self.env.num_envs, *leaf.shape)
            actions[leaf.key] = conform(value, shape, leaf.dtype, f"The {show(leaf.key)}")
        return actions

    def following(self, stepped: TensorDictBase) -> TensorDictBase:
        """The next step's input, with ended envs reset and their recurrent state zeroed."""
        ended = sorted(self.idle)
        root = self.reset(ended)
        for key, value in flatten(stepped.get("next")).items():
            if key not in self.env.outcome and root.get(key, None) is None:
                root.set(key, state := value.clone())
                state[ended] = 0
        return root

    def rollout(
        self, root: TensorDictBase, max_steps: int, policy: Any, break_when_any_done: bool
    ) -> TensorDictBase:
        actor = None if policy is None else self._actor(policy)
        rows: list[TensorDictBase] = []
        with torch.no_grad():
            while len(rows) < max_steps and not (self.idle and break_when_any_done):
                if rows:
                    if actor is not None and self.idle:
                        actor.begin_episodes(rows[-1]["next", "done"][:, 0])
                    root = self.reset(sorted(self.idle))
                rows.append(self.step(self._act(actor, root)).clone())
                if changed := flatten(rows[0]).keys() ^ flatten(rows[-1]).keys():
                    raise ValueError(
                        f"The policy writes {', '.join(map(show, sorted(changed)))} at some steps "
                        "and not at others. Write the same keys at every step."
                    )
        batch: TensorDictBase = torch.stack(rows, 1)  # type: ignore[arg-type, assignment]
        batch.names = [None, "time"]
        return batch

    def _actor(self, policy: Any) -> Actor:
        structure, size = None, (self.env.num_envs,)
        if self._branches:  # the policy sees the groups' agent dimension, as `reset` gives it
            structure = TensorDictStructure()
            structure.shapes.update(self._branches)
        return Actor(make_caller(policy, size, structure=structure), size, {})

    def _act(self, actor: Actor | None, root: TensorDictBase) -> TensorDictBase:
        env = self.env
        if actor is None:
            masks = env.action_masks()
            actions = self._uniform.allowed(masks) if masks else self._uniform()
        else:
            inputs = flatten(root.clone())  # the policy may edit them
            inputs.update(env.masks_for_policy())
            taken = [("next", *key) for key in (*inputs, *reward_keys(env))]
            for key, value in actor.act(dict(inputs)).items():
                if _clashes(key, taken):
                    raise ValueError(
                        f"The policy writes {show(key)}, which the env fills. Give that output "
                        "another name."
                    )
                if not _clashes(key, inputs):
                    root.set(key, value)
            actions = self._actions(root)
        for key, array in actions.items():
            root.set(key, to_tensor(array.copy()))
        return root


def _clashes(key: Key, others: Iterable[Key]) -> bool:
    return any(is_under(key, other) or is_under(other, key) for other in others)
