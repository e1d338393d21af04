"""What the policies of all the trainers have: `predict`, action masks and the env's statistics."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from rollstream.common.arrays import OBJECT
from rollstream.common.checks import flag
from rollstream.common.keys import ACTION, OBSERVATION, Key, nest, show
from rollstream.common.masks import ACTION_MASK, maskable, warn_of_unfit_masks
from rollstream.common.spaces import leaves
from rollstream.envs.normalization import Statistics, freeze
from rollstream.policies.calling import flatten_outputs
from rollstream.policies.discovery import evaluating
from rollstream.policies.shown_masks import ReadsMasks, shown_masks
from rollstream.training.agents.encoders import Features
from rollstream.training.agents.spec import PolicySpec

LOG_ROOT_TAU = 0.5 * math.log(math.tau)


def explores() -> bool:
    return interaction_type() in (None, InteractionType.RANDOM)


class ActionMasks(nn.Module, ReadsMasks):
    """Finds which discrete actions are allowed. It has no weights.

    It takes the caller's mask, or else the observation's, or else, in a collector, the info's.
    """

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        low, high = np.array(spec["low"]), np.array(spec["high"])
        counts = high - low + 1
        space = spaces.MultiDiscrete(counts) if low.ndim else spaces.Discrete(int(counts))
        ((self._leaf, choices),) = maskable([leaves(space, ACTION)]).values()
        self._choices = choices[0]
        self.shape = (*counts.shape, choices.width)
        self._keys = [tuple(p["key"]) for p in spec["parts"] if p["key"][:1] == [ACTION_MASK]]

    def forward(self, observation: Any, action_mask: Any = None) -> Tensor | None:
        """Boolean `[rows, *shape]`, or `None` if there is no mask. An empty mask allows all."""
        if (
            action_mask is not None
            and (mask := self.fit(action_mask, len(observation))) is not None
        ):
            return mask
        masks = {**shown_masks(), **{(*OBSERVATION, *k): observation[k] for k in self._keys}}
        if masks and (mask := self._find(masks, len(observation))) is not None:
            return mask
        warn_of_unfit_masks(masks, [self._leaf])
        return None

    def fit(self, action_mask: Any, rows: int) -> Tensor | None:
        """A mask in the form that `forward` returns, or `None` if it does not suit the action."""
        return self._find(flatten_outputs({ACTION_MASK: action_mask}), rows)

    def _find(self, masks: dict[Key, Any], rows: int) -> Tensor | None:
        mask = self._choices.find(self._leaf, masks, (rows,))
        return None if mask is None else mask | ~mask.any(-1, keepdim=True)


class Policy(nn.Module):
    """A subclass's `forward` takes the observation and, if actions are discrete, `action_mask`.

    Attributes:
        masks: An `ActionMasks` if the actions are discrete, and otherwise `None`.
    """

    #: Of the training envs' wrappers. Collectors and `evaluate` give them to their own envs.
    _env_statistics: Statistics | None = None
    _action_dtype: str | None = None

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.features = Features(spec)
        self.masks = ActionMasks(spec) if spec["discrete"] else None
        self._bounds = np.array(spec["low"]), np.array(spec["high"])
        self._action_dtype = spec["action_dtype"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if not hasattr(self, "masks"):  # the first release pickled it
            self.masks, self._bounds = None, (np.array(-np.inf), np.array(np.inf))

    def for_training(self) -> nn.Module:
        """What acts in the trainer's collector. It has this policy's very weights."""
        return self

    def apply_env_statistics(self, env: Any) -> Any:
        """Gives an env's `NormalizeObservation` and `NormalizeReward` the statistics of training.

        They are then frozen. Collectors and `evaluate` do this by themselves, so only a loop of
        your own needs it.

        Args:
            env: An env that is wrapped as in training.

        Returns:
            The same env.
        """
        freeze([env], self._env_statistics)
        return env

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        episode_start: Any = False,
    ) -> Any:
        """Chooses actions for a loop of your own, with numpy in and out.

        Args:
            observation: As one env gives it, or as a vector env does, with a leading dimension.
            deterministic: Take the best action. If false, explore as in training.
            action_mask: The info's "action_mask", if it has one. A mask in the observation is
                obeyed without this.
            episode_start: Whether this observation is an episode's first: one bool, or one for
                each env. A recurrent policy keeps its state between calls, and resets it here.

        Returns:
            What the env's `step` takes: an action within its bounds, or one for each env.
        """
        device = next(self.parameters()).device
        arrays, envs = self._arrays(observation)
        rows = 1 if envs is None else envs

        def as_rows(value: Any) -> Tensor:
            tensor = torch.as_tensor(np.array(value), device=device)  # a copy: it may be read-only
            return tensor[None] if envs is None else tensor

        inputs: Any = {key: as_rows(array) for key, array in arrays.items()}
        inputs = inputs[()] if () in inputs else TensorDict(nest(inputs), [rows])
        further = {}
        if action_mask is not None:
            if getattr(action_mask, "dtype", None) == OBJECT:  # a vector env's tuples or lists
                action_mask = [np.hstack(each) for each in action_mask]
            in_parts = isinstance(action_mask, tuple) and np.ndim(action_mask[0]) > 0
            mask = tuple(map(as_rows, action_mask)) if in_parts else as_rows(action_mask)
            if self.masks is None or self.masks.fit(mask, rows) is None:
                raise ValueError(
                    "action_mask must have a 0 or a 1 for each value of a discrete action, for "
                    "each env. Give the env's own info['action_mask'], or leave it out."
                )
            further[ACTION_MASK] = mask
        if (starts := np.array(episode_start, bool)).shape not in ((), (rows,)):
            raise ValueError(f"episode_start must be one bool or {rows}, not {list(starts.shape)}.")
        is_best = flag("deterministic", deterministic)
        kind = InteractionType.DETERMINISTIC if is_best else InteractionType.RANDOM
        with evaluating(self), set_interaction_type(kind):
            action = self._predict(inputs, torch.tensor(starts, device=device), **further)
        action = action.cpu().numpy()
        action = action.clip(*self._bounds).astype(self._action_dtype or action.dtype)
        return action[0] if envs is None else action

    def _predict(self, observation: Any, episode_start: Tensor, **further: Any) -> Any:
        return self(observation, **further)

    def _arrays(self, observation: Any) -> tuple[dict[Key, Any], int | None]:
        """An observation's parts by key, and the number of envs if it has a leading dimension."""
        arrays, leading = {}, set()
        for part in self.features.parts:
            key, shape = tuple(part["key"]), tuple(part["shape"])
            name = show((*OBSERVATION, *key))
            try:
                array = np.asarray(functools.reduce(_member, key, observation))
                if array.dtype.kind not in ("iub" if part["classes"] else "iubf"):
                    raise TypeError
            except (AttributeError, LookupError, TypeError, ValueError):
                raise ValueError(
                    f"predict needs {name} as {'integers' if part['classes'] else 'numbers'}. Give "
                    "it the observation alone, of an env that is wrapped as in training."
                ) from None
            if shape not in (array.shape, array.shape[1:]):
                raise ValueError(
                    f"{name} has the shape {list(array.shape)}, but the policy was trained on "
                    f"{list(shape)}. Give that, with a leading dimension if there are several envs."
                )
            leading.add(None if array.shape == shape else len(array))
            arrays[key] = array.astype(np.int64) if part["classes"] else array
        if len(leading) > 1:
            raise ValueError("The parts of this observation are for different numbers of envs.")
        return arrays, leading.pop()


def _member(value: Any, name: str) -> Any:
    """Keys are text, also for a tuple's positions and a dict's integers."""
    if isinstance(value, (tuple, list)):
        return value[int(name)]
    return {str(key): member for key, member in value.items()}[name]
