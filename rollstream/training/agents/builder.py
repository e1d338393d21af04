"""What PPO and SAC share: options, evaluation, and a policy that a checkpoint can rebuild."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from rollstream.collectors.base import BaseCollector
from rollstream.collectors.options import check_device
from rollstream.common.checks import integer, optional
from rollstream.common.seeding import seed_rngs
from rollstream.envs import spaces
from rollstream.envs.factory import EnvFactory
from rollstream.envs.normalization import merged
from rollstream.training.agents.networks import PolicySpec, PPOPolicy, SACPolicy, policy_spec
from rollstream.training.agents.unknown_options import require_known
from rollstream.training.checkpoint.files import read_checkpoint
from rollstream.training.hooks.evaluation import LogValidationReward
from rollstream.training.hooks.weights import UpdateWeights
from rollstream.training.trainer import Trainer

_POLICIES = {"ppo": PPOPolicy, "sac": SACPolicy}
_POLICY_SPEC = "policy_design"
_EVALUATIONS = 10
# A deterministic policy can walk in circles for ever. Atari's own limit is 27,000 steps.
_LONGEST_EVALUATION = 30_000
#: Collector options that would hand the learner something other than plain rows.
_REFUSED = ("policy_factory", "replay_buffer", "exploration_type", "split_trajs", "trajs_per_batch")
#: Those that evaluation must share with training.
_EVALUATED_WITH = ("create_env_kwargs", "clip_actions", "float_dtype", "env_device")
#: The Trainer's options that both algorithms decide themselves.
_TAKEN = ("collector", "loss_module", "optimizer", "async_collection")


class Builder:
    """Checks the options that PPO and SAC share, and builds the policy, collector and hooks.

    It is also a module of the trainer, whose state is the `PolicySpec` that `load_policy` reads.
    """

    def __init__(
        self,
        trainer: type[Trainer],
        algorithm: str,
        create_env_fn: Any,
        hidden_sizes: Any,
        seed: int | None,
        device: torch.device | str,
        collector_options: Mapping[str, Any] | None,
        trainer_options: Mapping[str, Any],
    ) -> None:
        require_known(trainer, trainer_options, _TAKEN + _REFUSED)
        for name in trainer_options.keys() & _TAKEN:
            raise ValueError(
                f"{algorithm.upper()} sets {name} itself. Leave it out, or build a Trainer of your "
                "own."
            )
        self.create_env_fn, self.options = create_env_fn, dict(collector_options or {})
        for name in self.options.keys() & _REFUSED:
            raise ValueError(
                f"{algorithm.upper()} cannot learn with the collector's {name}. Leave it out, or "
                "build a Trainer of your own."
            )
        self.seed, self.device = optional(integer(0))("seed", seed), check_device("device", device)
        self.env = _first(create_env_fn)
        env_kwargs = _first(self.options.get("create_env_kwargs"))
        self.env_is_built = EnvFactory(self.env, env_kwargs).is_instance
        self.spec = policy_spec(algorithm, *spaces(self.env, env_kwargs), hidden_sizes)
        if self.seed is not None:
            seed_rngs(self.seed)
        self.policy: Any = _POLICIES[algorithm](self.spec).to(self.device)

    @contextlib.contextmanager
    def collector(self, kind: Callable[..., BaseCollector], **ours: Any) -> Iterator[BaseCollector]:
        """Shuts the collector down if the rest of the trainer cannot be built."""
        for name in self.options.keys() & {"seed", *ours}:
            raise ValueError(f"Give {name} to the trainer itself, not in collector_options.")
        options = {"policy_device": self.options.get("device", "cpu"), **self.options, **ours}
        with contextlib.ExitStack() as stack:
            yield stack.enter_context(
                kind(self.create_env_fn, self.policy, seed=self.seed, **options)
            )
            stack.pop_all()

    def register_hooks(
        self, trainer: Trainer, interval: int | None, episodes: int, video: bool
    ) -> None:
        """Registers the hooks that both algorithms have."""
        assert trainer.total_frames is not None
        interval = optional(integer(1))("eval_interval", interval)
        episodes = integer(1)("eval_episodes", episodes)
        trainer.register_module(_POLICY_SPEC, self)
        # With a getter they are sent at the start too, in case the user has loaded some.
        UpdateWeights(policy_weights_getter=lambda: self.policy).register(trainer)
        cut = self.options.get("max_frames_per_traj")
        LogValidationReward(
            environment=self.env,
            policy_exploration=self.policy,
            record_interval=interval or max(1, trainer.total_frames // _EVALUATIONS),
            interval_unit="frames",
            record_episodes=episodes,
            record_frames=_LONGEST_EVALUATION if cut in (None, -1) else cut,
            num_envs=None if self.env_is_built else min(episodes, 10),
            # Not the collector's seed, since the agent has learned from those episodes.
            seed=None if self.seed is None else self.seed + 1,
            video=video,
            **{name: _first(self.options[name]) for name in self.options.keys() & _EVALUATED_WITH},
        ).register(trainer)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.spec)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name, ours in self.spec.items():
            if state_dict[name] != ours:
                raise ValueError(f"its policy has {name}={state_dict[name]}, and this one {ours}")


def _first(one_or_each: Any) -> Any:
    return one_or_each[0] if isinstance(one_or_each, (list, tuple)) and one_or_each else one_or_each


def adam(parameters: Any, lr: float, device: torch.device) -> torch.optim.Adam:
    """Fused, because for small networks the plain one takes a third of each update."""
    return torch.optim.Adam(parameters, lr, eps=1e-5, fused=device.type in ("cpu", "cuda"))


def load_policy(checkpoint: str | os.PathLike[str]) -> nn.Module:
    """Rebuilds the policy in a checkpoint of `PPOTrainer` or `SACTrainer`. It needs no env.

    Args:
        checkpoint: The path of a checkpoint of either backend.

    Returns:
        The policy, on the CPU. It maps observations `[N, ...]` to actions `[N, ...]`, and suits
        any collector and `evaluate`.

    Example:
        >>> from rollstream.training import SACTrainer
        >>> trainer = SACTrainer("Pendulum-v1", save_trainer_file="sac.pt")
        >>> with trainer.collector:
        ...     path = trainer.save_trainer(force_save=True)
        >>> load_policy(path)(torch.zeros(5, 3)).shape
        torch.Size([5, 1])
    """
    state = read_checkpoint(checkpoint)
    modules = state.get("modules", {})
    if _POLICY_SPEC not in modules:
        raise ValueError(
            f"{os.fspath(checkpoint)} was not saved by PPOTrainer or SACTrainer, so it does not "
            "say how to build its policy. Build that trainer, and call its load_from_file."
        )
    spec: PolicySpec = modules[_POLICY_SPEC]
    with torch.random.fork_rng(devices=[]):
        policy: nn.Module = _POLICIES[spec["algorithm"]](spec)
    weights, prefix = modules["loss_module"], "policy."
    policy.load_state_dict(
        {k[len(prefix) :]: v for k, v in weights.items() if k.startswith(prefix)}
    )
    vars(policy)["_env_statistics"] = merged(state.get("collector"))
    return policy
