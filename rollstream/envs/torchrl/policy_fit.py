"""What TorchRL's collectors do to fit a policy to its env."""

from __future__ import annotations

import importlib
from collections.abc import Collection
from typing import Any

import torch

from rollstream.common.keys import ACTION, Key, as_key, is_under, show
from rollstream.common.optional import is_torchrl
from rollstream.policies.discovery import find_modules


def give_action_spec(policy: Any, env: Any, batch_size: tuple[int, ...]) -> None:
    """Completes TorchRL's `RandomPolicy` and exploration modules, if they have no spec yet."""
    if is_torchrl(policy, "RandomPolicy") and policy.action_spec is None:
        policy.action_spec = env.full_action_spec_unbatched.expand(batch_size).clone()
    modules = importlib.import_module("torchrl.modules")
    if set_specs := getattr(modules, "set_exploration_modules_spec_from_env", None):
        for root in find_modules(policy):
            set_specs(root, env)


def is_index_for_one_hot(action: torch.Tensor, spec: Any, shape: tuple[int, ...]) -> bool:
    """Whether an action is integers, in the `shape` of a `OneHot` spec less its last dimension."""
    is_one_hot = is_torchrl(spec, "OneHot") and not is_torchrl(spec, "MultiOneHot")
    return is_one_hot and action.shape == shape[:-1] and not action.is_floating_point()


def as_one_hot(key: Key, index: torch.Tensor, spec: Any) -> torch.Tensor:
    """What the env takes for an index. Given the index itself, a `GymEnv` takes action 0."""
    try:
        return torch.nn.functional.one_hot(index.long(), spec.shape[-1]).to(spec.dtype)
    except RuntimeError as error:
        raise ValueError(
            f"The policy's {show(key)} holds an index outside 0 to {spec.shape[-1] - 1}, the "
            "choices of the env's OneHot spec. Give the policy one output for each choice."
        ) from error


def names_for_results(written: Collection[Key], env: Any) -> dict[Key, Key]:
    """New keys for what a plain module has returned, all of which is under "action" so far.

    A tensor is the env's only action. A tuple holds its actions in order, and then "output1" and
    so on.
    """
    actions = [as_key(key) for key in env.action_keys]
    if any(key in written for key in actions):
        return {}
    if ACTION in written:
        return {ACTION: actions[0]} if len(actions) == 1 else {}
    names = {}
    for key in written:
        if is_under(key, ACTION) and key[1].isdigit():
            extra = int(key[1]) - len(actions) + 1
            names[key] = (*(actions[int(key[1])] if extra < 1 else (f"output{extra}",)), *key[2:])
    return names
