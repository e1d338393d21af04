"""Hooks that change weights, or pass them on."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import NonTensorData
from torch import Tensor, nn

from rollstream.common.checks import integer, one_of, refuse
from rollstream.training.finite import NotFinite, is_finite
from rollstream.training.hooks.base import TrainerHookBase
from rollstream.training.metrics import TYPED
from rollstream.training.stages import Losses, Op, Stage

Unit = Literal["batches", "optim_steps"]


def _stage_of(interval_unit: Unit) -> Stage:
    one_of("batches", "optim_steps")("interval_unit", interval_unit)
    return "post_steps" if interval_unit == "batches" else "post_optim"


class OptimizerHook(TrainerHookBase):
    """Steps an optimizer on the sum of some losses, and logs `grad_norm_N` from before clipping.

    With several of these hooks, all gradients are computed before any optimizer steps, and each
    optimizer gets only those of its own losses. So losses may share a graph, and an actor's loss
    may pass through the critic without training it.

    Args:
        optimizer: A torch optimizer.
        loss_components: The names of its losses. By default, all that start with "loss".

    Example:
        >>> from rollstream.training import Trainer
        >>> actor, critic = nn.Linear(3, 1), nn.Linear(1, 1)
        >>> def loss(x):
        ...     return {"loss_actor": critic(actor(x)).mean(), "loss_critic": critic.bias.sum()}
        >>> trainer = Trainer(collector=[torch.ones(8, 3)], loss_module=loss)
        >>> for name, module in {"loss_actor": actor, "loss_critic": critic}.items():
        ...     OptimizerHook(torch.optim.SGD(module.parameters()), [name]).register(trainer)
        >>> trainer.train()
        >>> trainer.metrics["grad_norm_1"]
        1.0
    """

    name = "optimizer"

    def __init__(
        self, optimizer: torch.optim.Optimizer, loss_components: Sequence[str] | None = None
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise refuse("optimizer", optimizer, "a torch optimizer", TypeError)
        if isinstance(loss_components, str):
            raise refuse("loss_components", loss_components, "a list of names", TypeError)
        if loss_components is not None and not loss_components:
            raise ValueError("loss_components list cannot be empty. Pass None to use every loss.")
        self.optimizer = optimizer
        self.loss_components = loss_components and list(dict.fromkeys(loss_components))
        self._gradients: list[tuple[Tensor, Tensor | None]] | None = None

    def ops(self) -> Mapping[Stage, Op]:
        return {"backward": self._backward_among_others, "optimizer": self}

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _total(self, losses: Losses) -> Tensor:
        given = list(losses.keys())
        names = self.loss_components or [
            name
            for name, value in losses.items()
            if str(name).startswith("loss") and not isinstance(value, (NonTensorData, *TYPED))
        ]
        total: Tensor | None = None
        for name in names:
            if (loss := losses.get(name)) is None:
                raise KeyError(f"loss_components has {name!r}; the loss gave {given}.")
            total = loss if total is None else total + loss
        if total is None:
            raise ValueError(f"No name starts with 'loss' among the loss's {given}.")
        if not (isinstance(total, Tensor) and total.numel() == 1 and total.requires_grad):
            raise ValueError(
                f"The sum of {names} must be one number that has a gradient. Reduce each loss, as "
                "with mean(), and do not detach it."
            )
        return total

    def _backward_among_others(self, losses: Losses) -> None:
        self._backward(losses, keep_graph=len(self._run_state.ops["optimizer"]) > 1)

    def _backward(self, losses: Losses, keep_graph: bool) -> None:
        total, parameters = self._total(losses), self._parameters()
        for parameter in parameters:
            parameter.grad = None
        if trained := [parameter for parameter in parameters if parameter.requires_grad]:
            total.backward(inputs=trained, retain_graph=keep_graph)
        # Set aside, since another optimiser may hold some of the same parameters.
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]

    def __call__(
        self, losses: Losses, clip_grad_norm: bool, clip_norm: float | None, index: int
    ) -> Losses:
        if self._gradients is None:
            self._backward(losses, keep_graph=False)
        pairs, self._gradients = self._gradients or [], None
        for parameter, gradient in pairs:
            parameter.grad = gradient
        gradients = [gradient for _, gradient in pairs if gradient is not None]
        parameters = [parameter for parameter, _ in pairs]
        if not gradients and any(parameter.requires_grad for parameter in parameters):
            raise ValueError(
                f"None of optimizer {index}'s parameters takes part in "
                f"{self.loss_components or 'the loss'}. Give it those of the loss's own model."
            )
        norm = losses[f"grad_norm_{index}"] = nn.utils.get_total_norm(
            [each.coalesce().values() if each.is_sparse else each for each in gradients]
        )
        if clip_norm is not None and gradients:
            if clip_grad_norm:
                nn.utils.clip_grads_with_norm_(parameters, clip_norm, norm)
            else:
                nn.utils.clip_grad_value_(parameters, clip_norm)
        # On another device, reading the norm would make each step wait. The trainer checks later.
        if norm.is_cpu and not norm.isfinite() and not all(map(is_finite, gradients)):
            raise NotFinite(f"The gradients of optimizer {index} are not finite.")
        self.optimizer.step()
        return losses

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "kind": type(self.optimizer).__name__}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict["kind"] != (kind := type(self.optimizer).__name__):
            raise ValueError(f"it was saved from {state_dict['kind']}, and this is {kind}")
        # An optimiser keeps the tensors that it is given, and would change the caller's.
        self.optimizer.load_state_dict(copy.deepcopy(state_dict["optimizer"]))


class TargetNetUpdaterHook(TrainerHookBase):
    """Updates target networks during training, and saves the updater's state in checkpoints.

    Args:
        target_params_updater: Anything with `step()`, such as TorchRL's `SoftUpdate`.
        interval_unit: Call it after each of the "optim_steps", or each of the "batches".

    Example:
        >>> from rollstream.training import Trainer
        >>> critic, target = nn.Linear(3, 1), nn.Linear(3, 1)
        >>> class HardUpdate:
        ...     def step(self):
        ...         target.load_state_dict(critic.state_dict())
        >>> trainer = Trainer(collector=[], loss_module=dict)
        >>> TargetNetUpdaterHook(HardUpdate(), interval_unit="batches").register(trainer)
    """

    name = "target_net_updater"

    def __init__(self, target_params_updater: Any, *, interval_unit: Unit = "optim_steps") -> None:
        if not callable(getattr(target_params_updater, "step", None)):
            raise refuse(
                "target_params_updater", target_params_updater, "an object with step()", TypeError
            )
        self.target_params_updater = target_params_updater
        self.stage = _stage_of(interval_unit)

    def __call__(self) -> None:
        self.target_params_updater.step()

    def state_dict(self) -> dict[str, Any]:
        updater = self.target_params_updater
        if hasattr(updater, "state_dict"):
            return {"updater": updater.state_dict()}
        # All the state that TorchRL's HardUpdate has.
        return {"counter": updater.counter} if hasattr(updater, "counter") else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        updater = self.target_params_updater
        if hasattr(updater, "state_dict"):
            updater.load_state_dict(state_dict["updater"])
        elif hasattr(updater, "counter"):
            updater.counter = state_dict["counter"]


class UpdateWeights(TrainerHookBase):
    """Sends the learner's weights to the collector at intervals, and when a run is resumed.

    Without it, workers keep acting with the weights that they had at the start.

    Args:
        collector: By default the trainer's.
        update_weights_interval: The distance between two updates.
        policy_weights_getter: Returns the weights to send, if they are not those of the
            collector's policy. They are then also sent before the first batch.
        interval_unit: Whether the distance counts "batches" or "optim_steps".

    Example:
        >>> from rollstream import SyncDataCollector
        >>> from rollstream.training import Trainer
        >>> with SyncDataCollector("CartPole-v1", frames_per_batch=10) as collector:
        ...     trainer = Trainer(collector=collector, loss_module=dict)
        ...     UpdateWeights(update_weights_interval=2).register(trainer)
    """

    name = "update_weights"

    def __init__(
        self,
        collector: Any = None,
        update_weights_interval: int = 1,
        policy_weights_getter: Callable[[], Any] | None = None,
        *,
        interval_unit: Unit = "batches",
    ) -> None:
        self.collector, self.policy_weights_getter = collector, policy_weights_getter
        self.interval = integer(1)("update_weights_interval", update_weights_interval)
        self._stage = _stage_of(interval_unit)
        self.counter = 0

    def ops(self) -> Mapping[Stage, Op]:
        if self.collector is None:
            self.collector = self.trainer.collector
        if not hasattr(self.collector, "update_policy_weights_"):
            raise TypeError("UpdateWeights needs a collector. Offline training does without it.")
        return {"setup": self._catch_up, self._stage: self}

    def _catch_up(self) -> None:
        if self.trainer.batches or self.policy_weights_getter is not None:
            self._send()

    def __call__(self) -> None:
        self.counter += 1
        if self.counter % self.interval == 0:
            self._send()

    def _send(self) -> None:
        getter = self.policy_weights_getter
        collector = self.trainer.collector if self.collector is None else self.collector
        collector.update_policy_weights_(*([] if getter is None else [getter()]))

    def state_dict(self) -> dict[str, Any]:
        return {"counter": self.counter}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.counter = state_dict["counter"]


class ClearCudaCache(TrainerHookBase):
    """Empties CUDA's cache of unused memory before a batch's optimizer steps.

    Args:
        interval: Do so once in this many batches.

    Example:
        >>> from rollstream.training import Trainer
        >>> trainer = Trainer(collector=[], loss_module=dict)
        >>> ClearCudaCache(100).register(trainer)
    """

    name, stage = "clear_cuda_cache", "pre_optim_steps"

    def __init__(self, interval: int) -> None:
        self.interval, self.count = integer(1)("interval", interval), 0

    def __call__(self) -> None:
        self.count += 1
        if self.count % self.interval == 0:
            torch.cuda.empty_cache()

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.count = state_dict["count"]
