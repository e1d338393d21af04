"""Steps an adapter one TensorDict at a time, for an env that is used without a collector."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rollstream.common.arrays import Array, conform, to_tensor, to_tensordict
from rollstream.common.keys import FLAGS, Key, flatten, is_branch, is_under, show
from rollstream.common.spaces import sample
from rollstream.envs.base import ArrayEnv


class Stepper:
    """Knows which members are outside an episode, and so must not be stepped."""

    def __init__(self, env: ArrayEnv) -> None:
        self.env = env
        self.rng = np.random.default_rng()
        self.idle = set(range(env.num_envs))

    def _pack(self, arrays: Mapping[Key, Array], flags: Array) -> TensorDictBase:
        copies = {key: array.copy() for key, array in arrays.items()}
        copies.update({(name,): flag for name, flag in zip(FLAGS, flags, strict=True)})
        branches: dict[Key, tuple[int, ...]] = {(g,): (n,) for g, n in self.env.groups.items()}
        return to_tensordict(copies, (self.env.num_envs,), branches)

    def _no_flags(self) -> Array:
        return np.zeros((len(FLAGS), self.env.num_envs, 1), bool)

    def reset(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> TensorDictBase:
        if positions:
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
        actions = {}
        for leaf in env.action_leaves[0]:
            if (value := tensordict.get(leaf.key, None)) is None:
                raise ValueError(f"step needs {show(leaf.key)}, with a row for each env.")
            shape = (env.num_envs, *leaf.shape)
            actions[leaf.key] = conform(value, shape, leaf.dtype, f"The {show(leaf.key)}")
        flags = self._no_flags()
        for position, terminated, truncated in env.step_envs(actions):
            flags[:, position, 0] = True, terminated, truncated
            self.idle.add(position)
        after = self._pack({**env.observed, **env.outcome}, flags)
        if (written := tensordict.get("next", None)) is not None:  # the policy's memory
            after.update({k: v for k, v in flatten(written).items() if after.get(k, None) is None})
        return tensordict.set("next", after)

    def following(self, stepped: TensorDictBase) -> TensorDictBase:
        """The next step's input, with ended envs reset and their memory zeroed."""
        ended = sorted(self.idle)
        root = self.reset(ended)
        for key, value in flatten(stepped.get("next")).items():
            if key not in self.env.outcome and root.get(key, None) is None:
                root.set(key, memory := value.clone())
                memory[ended] = 0
        return root

    def act(self, policy: Any, root: TensorDictBase) -> TensorDictBase:
        if policy is None:
            for same in zip(*self.env.action_leaves, strict=True):
                drawn = np.concatenate([sample(leaf, 1, self.rng) for leaf in same])
                root.set(same[0].key, to_tensor(drawn))
            return root
        given = root.clone()  # the policy may edit it
        if _takes_observation(policy):
            result = policy(given.get("observation"), **_further_inputs(policy, given))
            result = result if is_branch(result) else {"action": result}
        elif (result := policy(given)) is None:
            result = given
        inputs = flatten(root)
        for key, value in _outputs(result).items():
            if not any(is_under(key, seen) or is_under(seen, key) for seen in inputs):
                root.set(key, value)
        return root

    def rollout(
        self, root: TensorDictBase, max_steps: int, policy: Any, break_when_any_done: bool
    ) -> TensorDictBase:
        rows: list[TensorDictBase] = []
        with torch.no_grad():
            while len(rows) < max_steps and not (self.idle and break_when_any_done):
                root = self.following(rows[-1]) if rows else root
                rows.append(self.step(self.act(policy, root)).clone())
        for key, value in flatten(rows[-1]).items():
            if rows[0].get(key, None) is None:  # memory, whose shape the first call only revealed
                rows[0].set(key, torch.zeros_like(value))
        batch: TensorDictBase = torch.stack(rows, 1)  # type: ignore[arg-type, assignment]
        batch.names = [None, "time"]
        return batch


def _takes_observation(policy: Any) -> bool:
    if not isinstance(policy, torch.nn.Module) or hasattr(policy, "in_keys"):
        return False
    first = next(iter(inspect.signature(policy.forward).parameters.values()))
    annotated = "TensorDict" in str(first.annotation) and "obs" not in first.name
    return not (annotated or first.name in ("td", "tensordict"))


def _further_inputs(module: torch.nn.Module, given: TensorDictBase) -> dict[str, Any]:
    """The module's memory, which is absent at the first step."""
    inputs: dict[str, Any] = {}
    for name, parameter in list(inspect.signature(module.forward).parameters.items())[1:]:
        if name in ("is_init", "step_count"):
            raise ValueError(f"rollout does not provide {name!r}. Use a SyncDataCollector.")
        if (value := given.get(name, None)) is not None:
            is_tuple = is_branch(value) and all(part.isdigit() for part in set(value.keys()))
            inputs[name] = (
                tuple(value[k] for k in sorted(value.keys(), key=int)) if is_tuple else value
            )
        elif parameter.default is parameter.empty and "VAR_" not in parameter.kind.name:
            inputs[name] = None
    return inputs


def _outputs(tree: Any) -> dict[Key, Any]:
    """A tuple nests by "0", "1", as in a collector."""
    flat: dict[Key, Any] = {}
    for key, value in flatten(tree).items():
        if isinstance(value, tuple):
            flat.update(_outputs({(*key, str(i)): item for i, item in enumerate(value)}))
        elif value is not None:
            flat[key] = value
    return flat
