"""What the algorithms share: options, evaluation, and a policy that a checkpoint can rebuild."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rollstream.collectors.base import BaseCollector
from rollstream.collectors.options import check_device
from rollstream.collectors.plan import PolicyFromSpaces, listed_envs
from rollstream.common.checks import integer, optional
from rollstream.common.seeding import seed_rngs
from rollstream.envs import spaces
from rollstream.envs.factory import EnvFactory
from rollstream.envs.normalization import merged
from rollstream.rollout.scores import INFO_OR_ROWS
from rollstream.training.agents.busy_cores import BusyCores
from rollstream.training.agents.dqn_networks import DQNPolicy
from rollstream.training.agents.evaluation import EvaluationPlan, first
from rollstream.training.agents.policy import Policy
from rollstream.training.agents.ppo_networks import ppo_policy
from rollstream.training.agents.sac_networks import SACPolicy
from rollstream.training.agents.spec import (
    Encoder,
    PolicySpec,
    check_encoder,
    policy_spec,
    saved_spec,
    warn_of_flattened_pixels,
)
from rollstream.training.agents.unknown_options import REFUSED, TAKEN, require_known
from rollstream.training.checkpoint.files import read_checkpoint
from rollstream.training.hooks.weights import UpdateWeights
from rollstream.training.run_state import CheckedFirst
from rollstream.training.trainer import Trainer

_POLICIES: dict[str, Callable[[PolicySpec, Encoder], Policy]] = {
    "ppo": ppo_policy,
    "sac": SACPolicy,
    "dqn": DQNPolicy,
}
_POLICY_SPEC = "policy_design"


class Builder(CheckedFirst):
    """Checks the options that the algorithms share, and builds the policy, collector and hooks.

    It is also a module of the trainer, whose state is the `PolicySpec` that `load_policy` reads.

    Attributes:
        policy: It exists once the collector does, and so does `spec`.
        encoder: The user's, for the loss to build further networks with.
        counts_envs: Whether `create_env_fn` decides the number of envs.
    """

    policy: Any
    spec: PolicySpec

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
        evaluation: EvaluationPlan,
        encoder: Encoder = None,
        **design: Any,
    ) -> None:
        require_known(trainer, trainer_options)
        for name in trainer_options.keys() & TAKEN:
            raise ValueError(
                f"{algorithm.upper()} sets {name} itself. Leave it out, or build a Trainer of your "
                "own."
            )
        self.create_env_fn, self.options = create_env_fn, dict(collector_options or {})
        for name in self.options.keys() & REFUSED:
            raise ValueError(
                f"{algorithm.upper()} cannot learn with the collector's {name}. Leave it out, or "
                "build a Trainer of your own."
            )
        self.seed, self.device = optional(integer(0))("seed", seed), check_device("device", device)
        self.encoder, self._evaluation = check_encoder(encoder), evaluation
        self._file = trainer_options.get("save_trainer_file")
        self._spec_for = functools.partial(
            policy_spec, algorithm, hidden_sizes=hidden_sizes, encoder=encoder, **design
        )
        kwargs = self.options.get("create_env_kwargs")
        workers = optional(integer(1))("num_workers", self.options.get("num_workers"))
        is_listed = listed_envs(create_env_fn, kwargs, workers) is not None
        factory = EnvFactory(first(create_env_fn), first(kwargs))
        self.counts_envs = factory.is_instance or is_listed
        self._for_collector: Any = PolicyFromSpaces(self._build_policy)
        may_exist_once = is_listed or not evaluation.copies_training_env or factory.takes_index
        needs_options = bool(self.options.keys() & {"filler_steps", "missing_final_obs"})
        # Where the spaces can be read here, an env that does not suit starts no workers.
        if not (needs_options or (may_exist_once and not factory.is_instance)):
            self._for_collector = self._build_policy(*spaces(create_env_fn, first(kwargs)))

    def _build_policy(self, observations: Any, actions: Any) -> Any:
        self.spec = self._spec_for(observations=observations, actions=actions)
        if self.encoder is None:
            warn_of_flattened_pixels(observations)
        self._is_flattened_run = bool(self.spec["images"]) and self._continues_flattened_run()
        if self._is_flattened_run:
            self.spec["images"] = []
        if self.seed is not None:
            seed_rngs(self.seed)
        self.policy = _POLICIES[self.spec["algorithm"]](self.spec, self.encoder).to(self.device)
        return self.policy.for_training()

    def _continues_flattened_run(self) -> bool:
        """The first release flattened the images in a Dict, and its runs must still resume."""
        if self._file is not None:
            with contextlib.suppress(OSError, ValueError, KeyError):
                saved = read_checkpoint(self._file)["modules"][_POLICY_SPEC]
                ours = {**self.spec, "images": [], "action_dtype": saved.get("action_dtype")}
                return "images" not in saved and saved_spec(saved) == ours
        return False

    @contextlib.contextmanager
    def collector(self, kind: Callable[..., BaseCollector], **ours: Any) -> Iterator[BaseCollector]:
        """Shuts the collector down if the rest of the trainer cannot be built."""
        for name in self.options.keys() & {"seed", *ours}:
            raise ValueError(f"Give {name} to the trainer itself, not in collector_options.")
        options = {"policy_device": self.options.get("device", "cpu"), **self.options, **ours}
        options.setdefault("episode_stats", INFO_OR_ROWS)
        with contextlib.ExitStack() as stack:
            yield stack.enter_context(
                kind(self.create_env_fn, self._for_collector, seed=self.seed, **options)
            )
            stack.pop_all()

    def register_hooks(self, trainer: Trainer) -> None:
        """Registers the hooks that every algorithm has."""
        trainer.register_module(_POLICY_SPEC, self)
        # With a getter they are sent at the start too, in case the user has loaded some.
        UpdateWeights(policy_weights_getter=lambda: self.policy).register(trainer)
        hook = self._evaluation.hook(trainer, self.policy, self.spec, self.create_env_fn, self.seed)
        hook.register(trainer)
        if self.device.type == "cpu":
            trainer.register_op("post_optim", BusyCores())

    def state_dict(self) -> dict[str, Any]:
        """A run that the first release flattened stays recognisable by its lack of "images"."""
        return {k: x for k, x in self.spec.items() if k != "images" or not self._is_flattened_run}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved: Mapping[str, Any] = saved_spec(state_dict)
        # An encoder may have been moved or renamed. Its weights show whether it is the same.
        if (has_own := saved["encoder"] is not None) != (self.spec["encoder"] is not None):
            raise ValueError(f"it was saved {'with' if has_own else 'without'} an encoder of yours")
        if self.spec["images"] and not saved["images"] and saved["parts"] == self.spec["parts"]:
            raise ValueError("its policy has no CNN for its images. Give encoder='flatten'")
        for name, ours in self.spec.items():
            if name not in ("encoder", "action_dtype") and saved[name] != ours:
                raise ValueError(f"its policy has {name}={saved[name]}, and this one {ours}")


def adam(parameters: Any, lr: float, device: torch.device) -> torch.optim.Adam:
    """Fused, because for small networks the plain one takes a third of each update."""
    return torch.optim.Adam(parameters, lr, eps=1e-5, fused=device.type in ("cpu", "cuda"))


def load_policy(checkpoint: str | os.PathLike[str], *, encoder: Encoder = None) -> Policy:
    """Rebuilds the policy in a checkpoint of PPO, SAC or DQN. It needs no env.

    Args:
        checkpoint: The path of a checkpoint of either backend, or the folder of a run of
            `rollstream train`, which stands for its latest checkpoint.
        encoder: The trainer's `encoder`. By default, the function or class is imported by the name
            that the checkpoint holds, and called.

    Returns:
        The policy, on the CPU. It maps observations `[N, ...]` to actions `[N, ...]`, and suits
        any collector and `evaluate`. Its `predict` takes and returns numpy.

    Example:
        >>> from rollstream.training import SACTrainer
        >>> trainer = SACTrainer("Pendulum-v1", save_trainer_file="sac.pt")
        >>> with trainer.collector:
        ...     path = trainer.save_trainer(force_save=True)
        >>> load_policy(path)(torch.zeros(5, 3)).shape
        torch.Size([5, 1])
    """
    if (in_run := Path(checkpoint, "checkpoint.pt")).exists():
        checkpoint = in_run
    state = read_checkpoint(checkpoint)
    modules = state.get("modules", {})
    if _POLICY_SPEC not in modules:
        raise ValueError(
            f"{os.fspath(checkpoint)} was not saved by PPOTrainer, SACTrainer or DQNTrainer, so it "
            "does not say how to build its policy. Build that trainer, and call its load_from_file."
        )
    spec = saved_spec(modules[_POLICY_SPEC])
    if callable(check_encoder(encoder)) and spec["encoder"] is None:
        raise ValueError(f"{os.fspath(checkpoint)} was trained without an encoder. Leave it out.")
    with torch.random.fork_rng(devices=[]):
        policy = _POLICIES[spec["algorithm"]](spec, encoder)
    weights, prefix = modules["loss_module"], "policy."
    try:
        policy.load_state_dict(
            {k[len(prefix) :]: v for k, v in weights.items() if k.startswith(prefix)}
        )
    except RuntimeError as error:
        if spec["encoder"] is None:
            raise
        raise ValueError(
            f"The weights in {os.fspath(checkpoint)} do not fit the encoder. Give load_policy the "
            f"encoder as it was in training. {error}"
        ) from error
    vars(policy)["_env_statistics"] = merged(state.get("collector"))
    return policy
