"""One runner in the user's own process, acting with the user's own policy or its snapshot."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import set_interaction_type

from rollstream.collectors.options import Settings
from rollstream.collectors.plan import EnvShare
from rollstream.collectors.runners import Runners
from rollstream.collectors.seeds import Seeds
from rollstream.collectors.stats import Counters
from rollstream.collectors.torchrl_options import close_at_exit
from rollstream.common.seeding import PrivateRNGs, seed_rngs
from rollstream.policies.compiled.compiler import explain, require_compilable
from rollstream.policies.compiled.copying import copy_policy
from rollstream.policies.compiled.refusal import NotCompilable
from rollstream.policies.copy_rules import UnsentTensorDicts
from rollstream.policies.devices import weight_devices
from rollstream.policies.discovery import find_modules
from rollstream.policies.weights import Weights, WeightSpec, copy_weights, read_weights
from rollstream.rollout.devices import must_move, requested_devices
from rollstream.rollout.runner import ResetPlan, Rollout, Runner, build_policy, with_modes
from rollstream.workers.heartbeat import Heartbeat


class LocalRunner(Runners):
    """Calls its runner directly. With a seed, it swaps in RNG states of its own for each call."""

    in_process = True

    def __init__(self, share: EnvShare, policy: Any, settings: Settings, seeds: Seeds) -> None:
        self._share, self._policy, self._settings, self._seeds = share, policy, settings, seeds
        require_compilable(settings["compile_policy"], policy, settings["policy_factory"])
        (self._requested,) = requested_devices(settings, 1)
        self._heartbeat = Heartbeat()
        self.runner = Runner(self._heartbeat, settings)
        self._private_rngs = PrivateRNGs()
        self._parallel_envs: list[Any] = []
        self._in_thread = self._shares_weights = False

    def _rngs(self) -> contextlib.AbstractContextManager[None]:
        """With no seed, user code draws from the user's own RNGs, as in a plain loop."""
        return self._private_rngs.active() if self._seeds.seeded else contextlib.nullcontext()

    def build(self) -> None:
        if any(device is not None and device.type == "cuda" for device in self._requested):
            torch.cuda.init()  # CUDA's RNGs can be saved and seeded only after this
        with self._rngs():
            if self._seeds.seeded:
                seed_rngs(self._seeds.for_building(0))
            if factory := self._settings["policy_factory"]:
                self._policy = build_policy(factory)
            self.runner.acting_policy = self._copy_policy_if_needed()
            self.specs = [self.runner.build(*self._share, self._policy, self._requested)]
        is_copy = self.runner.acting_policy is not self._policy
        self._unsent = UnsentTensorDicts(self._policy if is_copy else None)
        if self.specs[0].closes_slowly:
            self._parallel_envs = list(self.runner.env.envs)
        self.env_states = [{}]
        self.episode_counts = [[0] * self.sizes[0]]

    def _copy_policy_if_needed(self) -> Any:
        """A copy if the policy is to be compiled or moved, and can be copied; else the policy."""
        choice, device = self._settings["compile_policy"], self._requested.policy
        moves = must_move(device, weight_devices(self._policy))
        if choice or moves:
            WeightSpec.of(self._policy).require_built()
            try:
                return copy_policy(self._policy, device if moves else None)
            except NotCompilable as refusal:
                if choice:
                    self._warn_once(explain(choice, refusal))
                    self._settings["compile_policy"] = False
        return self._policy

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        if method == "state":  # lazy parameters take their shape at the first step
            self.specs[0] = self.specs[0]._replace(weights=WeightSpec.of(self._policy))
        # Swapping the global RNGs from a thread would rewind those that the learner draws from.
        with contextlib.nullcontext() if self._in_thread and method == "collect" else self._rngs():
            return [getattr(self.runner, method)(*(arguments[0] if arguments else ()))]

    def begin(self, plans: Sequence[ResetPlan]) -> None:
        super().begin(plans if self._seeds.seeded else [plans[0]._replace(rng_seed=None)])

    def collect(self, counters: Counters) -> list[Rollout]:
        (rollout,) = rollouts = self.call("collect", [(counters.warming_up(), self.policy_version)])
        self._warn_once(rollout.warning)
        self.episode_counts = [rollout.episode_counts]
        return rollouts

    def publish(self, weights: Any) -> None:
        given, acting_policy = (
            self._policy if weights is None else weights,
            self.runner.acting_policy,
        )
        if given is not acting_policy:
            values = WeightSpec.of(acting_policy).resolve(given, own=given is self._policy)
            self._unsent.warn_if_changed()
            self.runner.use_weights(with_modes(values, self._policy, self._settings))
        self.policy_version += 1

    def prepare_for_thread(self) -> contextlib.AbstractContextManager[None]:
        """The thread gets modules and modes of its own, since the learner switches the user's."""
        remedy = "Use aSyncDataCollector, which takes the same arguments."
        if self._settings["compile_policy"] or self._settings["compile_rollout"]:
            raise RuntimeError(f"start() cannot compile in a thread beside your learner. {remedy}")
        if "thread_local" not in inspect.signature(set_interaction_type).parameters:
            raise RuntimeError(
                "start() needs an exploration type for its own thread, which this version of "
                f"tensordict lacks. {remedy}"
            )
        policy = self._policy
        if policy is self.runner.acting_policy and find_modules(policy):
            WeightSpec.of(policy).require_built()
            try:
                twin = copy_policy(policy)
            except NotCompilable as refusal:
                raise RuntimeError(f"start() needs a copy of the policy, but {refusal}.") from None
            originals = read_weights(policy)
            for name, weight in read_weights(twin).items():
                weight.data = originals[name].data
            self.runner.act_with(twin)
            self._shares_weights = True
        self._in_thread = True
        return set_interaction_type(self._settings["exploration_type"], thread_local=True)

    def leave_envs_open(self) -> None:
        self.runner.leave_envs_open()

    def known_weights(self) -> Weights:
        return copy_weights(self.runner.acting_policy)

    def acts_with_parameters(self, parameters: Sequence[Any]) -> bool:
        acting_policy = self.runner.acting_policy
        if acting_policy is not self._policy:
            return self._shares_weights
        if self.has_policy_factory and isinstance(acting_policy, torch.nn.Module):
            return not set(map(id, acting_policy.parameters())).isdisjoint(map(id, parameters))
        return True

    def interrupt(self) -> None:
        self._heartbeat.stop()

    def close(self, grace: float, strict: bool) -> None:
        while self._parallel_envs:
            close_at_exit(self._parallel_envs.pop())
        try:
            with self._rngs():
                self.runner.close()
        except Exception as error:
            if strict:
                raise
            warnings.warn(f"At shutdown: an env failed to close: {error!r}", RuntimeWarning, 2)
