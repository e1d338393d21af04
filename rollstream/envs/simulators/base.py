"""Another library's simulator, seen as a `TorchEnv`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from gymnasium import ObservationWrapper
from gymnasium.vector import VectorObservationWrapper
from torch import Tensor

from rollstream.common.keys import OBSERVATION, Key
from rollstream.common.spaces import leaves
from rollstream.envs.torch_env import TorchEnv

Step = tuple[Any, Tensor, Tensor, Tensor, Mapping[str, Any]]


class Simulator(TorchEnv):
    """Follows Gymnasium's vector API with tensors. Each subclass says where its library differs.

    Attributes:
        env: What the user's factory returned.
        layers: Its wrappers, outermost first, and then the simulator itself.
        same_step: Whether it resets an env within the step that ends its episode. `step` then gives
            the new episode's first observation, and `reset` can only restart all envs.
        loses_final: Whether it is known beforehand that no step will report final observations.
        final_observation: In same-step mode, the last step's batch of them, or `None` if it has
            reported none. Only the rows whose episodes ended are valid.
        restarts: Whether the next `reset` is of all envs, and abandons their episodes.
        reset_options: Gives the options for one reset.
        info_keys: The entries that are read from its infos.
    """

    same_step = loses_final = takes_reset_options = False
    can_restart = True
    #: Remedies, in the library's own terms: for lost final observations, and for the options that
    #: need a reset of some envs on request.
    to_keep_final = to_reset_some = ""
    #: Whether a reset of some envs is known to leave the others alone.
    _is_trusted = True

    def __init__(self, env: Any, layers: Sequence[Any]) -> None:
        self.env, self.layers = env, layers
        self.name = type(layers[-1]).__name__
        self.num_envs, self.device = int(self.find("num_envs")), self._find_device()
        self.final_observation: Any = None
        self.restarts = True
        self.reset_options: Callable[[], dict[str, Any] | None] = lambda: None
        self.info_keys: Sequence[Key] = ()
        self._seed: int | None = None
        self._seen: Any = None

    def holder(self, name: str) -> Any:
        """The outermost layer that has an attribute, or else the simulator."""
        return next((layer for layer in self.layers if hasattr(layer, name)), self.layers[-1])

    def find(self, name: str) -> Any:
        return getattr(self.holder(name), name)

    def time_limit(self) -> float:
        """The most steps that it says an episode can have."""
        limit = getattr(self.holder("max_episode_length"), "max_episode_length", None)
        if limit is None:
            limit = getattr(getattr(self.layers[-1], "spec", None), "max_episode_steps", None)
        return math.inf if limit is None else float(torch.as_tensor(limit).max())

    def seed(self, seeds: Sequence[int]) -> None:
        self._seed = seeds[0] % 2**31  # numpy and Warp take 32 bits

    def reset(self, mask: Tensor) -> Any:
        if self.restarts:
            arguments = {} if self._seed is None else {"seed": self._seed}
            self._seen = self._reset_all(arguments, self.reset_options())
            self.restarts, self._seed = False, None
        elif len(ids := mask.nonzero()[:, 0]):  # these libraries take indices, so this waits
            is_tested = not self._is_trusted and len(ids) < self.num_envs
            before = self._rows(~mask) if is_tested else []
            self._seen = self._reset_some(ids, mask, self.reset_options() or {})
            if is_tested:
                self._require_untouched(before, self._rows(~mask))
        return self._seen

    def step(self, action: Any) -> Step:
        self._seen, reward, terminated, truncated, info = self._step(action)
        if self.same_step and not self.loses_final:
            self.final_observation = info.get("final_obs", info.get("final_observation"))
        return self._seen, reward, terminated, truncated, self._step_info(info)

    def _find_device(self) -> Any:
        return self.find("device")

    def _read_spaces(self) -> None:
        self.observation_space = self.find("single_observation_space")
        self.action_space = self.find("single_action_space")

    def _reset_all(self, arguments: dict[str, Any], options: dict[str, Any] | None) -> Any:
        return self.env.reset(**arguments, **({"options": options} if options else {}))[0]

    def _reset_some(self, ids: Tensor, mask: Tensor, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _step(self, action: Any) -> Step:
        results: Step = self.env.step(action)
        return results

    def _step_info(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        """The info of the step itself, without that of any reset within it."""
        return info

    def _distrust_wrappers(self, wrappers: Sequence[Any]) -> None:
        """A wrapper that changes observations does not change the final ones in the info."""
        for wrapper in wrappers:
            is_foreign = not type(wrapper).step.__module__.startswith("gymnasium.")
            if is_foreign or isinstance(wrapper, (ObservationWrapper, VectorObservationWrapper)):
                self.loses_final = True
                self.to_keep_final = (
                    f"Take off {type(wrapper).__name__}, which may change observations and miss "
                    "the final ones in the info. Do its work in the policy or in the simulator."
                )

    def _rows(self, mask: Tensor) -> list[Tensor]:
        found = leaves(self.observation_space, OBSERVATION)
        return [leaf.pick(self._seen, self.name)[mask] for leaf in found]

    def _require_untouched(self, before: list[Tensor], after: list[Tensor]) -> None:
        for pair in zip(before, after, strict=True):
            if not torch.allclose(*pair, equal_nan=True):
                raise ValueError(
                    f"{self.name} was asked to reset some of its envs, and changed the "
                    f"observations of others. {self.to_reset_some}"
                )
        self._is_trusted = True
