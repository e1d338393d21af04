"""Steps and resets one TorchRL env."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from rollstream.common.optional import is_torchrl


class TorchRLStepper:
    """Steps one env, batched or not, and holds the TensorDict that goes from step to step.

    Args:
        limit: The maximum length of an episode, enforced by TorchRL's own `StepCounter`.
    """

    def __init__(self, env: Any, limit: int | None) -> None:
        torchrl = sys.modules["torchrl.envs"]
        if limit:
            keys = env.full_observation_spec.keys(True, True)
            if any(key == "step_count" or key[-1] == "step_count" for key in keys):
                raise ValueError(
                    "max_frames_per_traj cannot go with a TorchRL env that has its own "
                    "'step_count'. Give its StepCounter max_steps instead."
                )
            # Unwrapping would step copies of the user's transforms, not the ones we save and set.
            env = torchrl.TransformedEnv(env, torchrl.StepCounter(limit), auto_unwrap=False)
        self.env = env
        self.current: TensorDictBase
        self._rng_state: torch.Tensor
        self._device = torch.device(env.device or "cpu")
        self._reset_due = False
        self._after_step = getattr(env, "_post_step_mdp_hooks", None)
        # These have a faster `step_and_maybe_reset`, but can also step and reset separately.
        self._is_fused = is_torchrl(env, "ParallelEnv") or "_compiled_step_and_maybe_reset" in vars(
            env
        )
        self._resets_itself = vars(env).get("_torchrl_native_autoreset", False) or (
            type(env).step_and_maybe_reset is not torchrl.EnvBase.step_and_maybe_reset
            # The wrapper for EnvPool skips the reset there, and so takes a dummy step.
            and not (self._is_fused or is_torchrl(env, "MultiThreadedEnvWrapper"))
        )

    def reset(self, seeds: Sequence[int] | None) -> None:
        """Starts new episodes. From the first seed, a batched env derives the others itself."""
        if seeds is not None:
            self.env.set_seed(seeds[0], static_seed=len(seeds) > 1 and seeds[0] == seeds[1])
        self.current, self._reset_due = self.env.reset(), False

    def step(self, may_reset: bool) -> Any:
        """Steps, and returns the "next" entry. Store it before `reset_ended` reuses its tensors.

        Args:
            may_reset: Another step follows at once, so nothing is lost by an early reset.
        """
        if self._resets_itself or (may_reset and self._is_fused):
            stepped, self.current = self.env.step_and_maybe_reset(self.current)
            return stepped.get("next")
        stepped = self.env.step(self.current)
        self.current, self._reset_due = self.env.step_mdp(stepped), True
        if self._after_step is not None:
            stepped, self.current = self._after_step(stepped, self.current)
        return stepped.get("next")

    def reset_ended(self) -> None:
        """Resets ended episodes. Call it just before a step, so that `set_attr` reaches them."""
        if self._reset_due:
            self.current, self._reset_due = self.env.maybe_reset(self.current), False

    def seed_actions(self, seed: int) -> None:
        self._rng_state = torch.Generator(self._device).manual_seed(seed).get_state()

    def draw_actions(self, obey_masks: Callable[[Any], None]) -> None:
        """Uses the env's `rand_action`, with a separate RNG state."""
        with self._own_rng():
            self.current = self.env.rand_action(self.current)
            obey_masks(self.current)

    @contextlib.contextmanager
    def _own_rng(self) -> Iterator[None]:
        on_cpu = self._device.type == "cpu"
        source: Any = torch if on_cpu else torch.get_device_module(self._device)
        where = () if on_cpu else (self._device,)
        others = source.get_rng_state(*where)
        source.set_rng_state(self._rng_state, *where)
        try:
            yield
        finally:
            self._rng_state = source.get_rng_state(*where)
            source.set_rng_state(others, *where)
