"""A policy together with each env's recurrent state."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from rollstream.common.keys import (
    ACTION,
    IS_INIT,
    STEP_COUNT,
    Key,
    is_private,
    is_under,
    show,
    unstacked,
)
from rollstream.common.masks import INFO_MASK
from rollstream.policies.calling import Caller, Values, flatten_outputs


class Actor:
    """Gives a policy its recurrent state, `is_init` and `step_count`, and returns what to store.

    The first call shows which of these the policy needs: it keeps an input `k` as recurrent state
    by writing `("next", k)`. A policy that needs none of them is called directly from then on.

    Args:
        caller: The policy. It may be replaced by an equivalent between steps.
        batch_size: The leading dimensions of every input and output.
        initial_state: One env's recurrent state at the start of an episode, by key.
        keep_private: Return private outputs too, for an env that reads or carries them.
    """

    #: Whether the policy gets the very tensors that `act` is given, and so may edit or keep them.
    shares_inputs = True

    def __init__(
        self,
        caller: Caller,
        batch_size: tuple[int, ...],
        initial_state: Mapping[Any, Any],
        keep_private: bool = False,
    ) -> None:
        self.caller = caller
        self._keep_private = keep_private
        self.batch_size = batch_size
        self._initial = {k: _as_tensor(v) for k, v in flatten_outputs(initial_state).items()}
        for key in self._initial.keys() & {IS_INIT, STEP_COUNT}:
            raise ValueError(
                f"initial_state has {show(key)}, which is not recurrent state. Leave it out."
            )
        self._recurrent_keys: list[Key] = []
        self._private_keys: list[Key] = []
        self._state: Values = {}
        self._learned = False

    @property
    def stateful(self) -> bool:
        """Whether `begin_episodes` has anything to do."""
        return bool(self._state)

    @property
    def state(self) -> Values:
        """The recurrent state for the next call. Swap it if that call is for other envs."""
        return self._state

    @state.setter
    def state(self, state: Values) -> None:
        self._state = state

    def twin(self) -> Actor:
        """A copy that shares the policy, and has its own recurrent state from now on."""
        twin = copy.copy(self)
        twin._initial, twin._state = dict(self._initial), dict(self._state)
        return twin

    def adopt(self, twin: Actor) -> None:
        """Takes over a twin's recurrent state, and the keys that it learned from its first call."""
        self._initial, self._state = dict(twin._initial), dict(twin._state)
        self._recurrent_keys, self._private_keys = twin._recurrent_keys, twin._private_keys
        self._learned = twin._learned

    def begin_episodes(self, mask: torch.Tensor) -> None:
        """Resets the recurrent state of the envs that a boolean mask of `batch_size` marks."""
        for key, value in self._state.items():
            rows = mask.to(value.device).reshape(mask.shape + (1,) * (value.ndim - mask.ndim))
            self._state[key] = torch.where(rows, self._initial[key], value)

    def act(self, observed: Values) -> Values:
        """Calls the policy. Returns its public outputs, and the recurrent state it was given."""
        if not self._learned:
            outputs = self._first_call(observed)
        elif self._state:
            outputs = self.caller(self.inputs(observed))
        else:
            outputs = self.caller(observed)
        if self._state:
            self._advance(outputs)
        for key in self._private_keys:
            outputs.pop(key, None)
        return outputs

    def inputs(self, observed: Values) -> Values:
        """What the policy would be given now: the observations and the recurrent state."""
        # Clones, because the originals are stored and the policy may edit what it gets.
        return {**observed, **{key: value.clone() for key, value in self._state.items()}}

    def _advance(self, outputs: Values) -> None:
        state = self._state
        outputs.update(state)
        for key in self._recurrent_keys:
            written = outputs.get(("next", *key))
            if not isinstance(written, torch.Tensor) or written.shape != state[key].shape:
                raise ValueError(
                    f"The policy must write {show(('next', *key))} at every step, as a tensor of "
                    f"shape {tuple(state[key].shape)}: a row for each env, each shaped like "
                    f"initial_state[{show(key)}] if that is given."
                )
            state[key] = written.clone()
        if IS_INIT in state:
            state[IS_INIT] = outputs["next", "is_init"] = torch.zeros_like(state[IS_INIT])
        if STEP_COUNT in state:
            state[STEP_COUNT] = outputs["next", "step_count"] = state[STEP_COUNT] + 1

    def _first_call(self, observed: Values) -> Values:
        caller, provided = self.caller, set(observed)
        device = next((v.device for v in observed.values() if torch.is_tensor(v)), None)
        counters = {IS_INIT: torch.tensor([True]), STEP_COUNT: torch.tensor([0])}
        for key in provided & counters.keys():
            del counters[key]
        for key, value in {**self._initial, **counters}.items():
            self._initial[key] = value = value.to(device)
            self._state[key] = value.expand((*self.batch_size, *value.shape)).clone()
        try:
            outputs = caller(self.inputs(observed))
        except (AttributeError, KeyError, TypeError, RuntimeError) as error:
            absent = self._absent([*provided, *self._state], caller.optional_keys)
            if absent:
                raise ValueError(
                    f"The policy failed on its first call, when {_listed(absent)} was absent "
                    f"(None). The env provides {_listed(provided)}. If that input is the policy's "
                    "own recurrent state, handle None or give its first value in initial_state. "
                    "If it is in the env's info, list it in policy_info_keys."
                ) from error
            raise
        for key in counters.keys() - set(caller.in_keys):
            del self._state[key], self._initial[key]
            outputs.pop(key, None)  # some callers return their inputs too
        self._learn_recurrent_keys(outputs, provided | counters.keys())
        self._check_inputs(provided)
        if not self._keep_private:
            _refuse_state_at_root(outputs)
            named = (key for key in (*outputs, *self._state) if not is_under(key, ACTION))
            self._private_keys = list(filter(is_private, named))  # a space may name a part "_x"
        self._learned = True
        return outputs

    def _learn_recurrent_keys(self, outputs: Values, taken: Collection[Key]) -> None:
        """Leaves out the keys that the env provides, since it carries those itself."""
        written = {key[1:]: value for key, value in outputs.items() if key[0] == "next"}
        self._recurrent_keys = [key for key in written if key not in taken]
        for key in self._initial.keys() - {IS_INIT, STEP_COUNT} - set(self._recurrent_keys):
            raise ValueError(
                f"initial_state has {show(key)}, but the policy has no such recurrent state: it "
                f"does not write {show(('next', *key))}, or the env provides that key."
            )
        for key in self._recurrent_keys:
            value, leading = written[key], len(self.batch_size)
            if key[0] == "action":
                raise ValueError("The policy cannot keep recurrent state under ('next', 'action').")
            if not isinstance(value, torch.Tensor) or value.shape[:leading] != self.batch_size:
                raise ValueError(
                    f"The policy's {show(('next', *key))} must be a tensor whose shape starts with "
                    f"{self.batch_size}, a row for each env. Move nn.LSTM's layer dimension back."
                )
            zeros = value.new_zeros(value.shape[leading:])
            self._initial[key] = initial = self._initial.get(key, zeros).to(value)
            self._state[key] = initial.expand((*self.batch_size, *initial.shape)).clone()

    def _check_inputs(self, provided: Collection[Key]) -> None:
        caller = self.caller
        # If some recurrent state is never read, an unfilled optional input is probably misspelt.
        unread = any(
            not any(_serves(key, read) for read in caller.in_keys) for key in self._recurrent_keys
        )
        excused = frozenset() if unread else caller.optional_keys
        if absent := self._absent([*provided, *self._state], excused):
            raise ValueError(
                f"The policy reads {_listed(absent)}, which nothing provides. The env provides "
                f"{_listed(provided)}. To keep an input k as recurrent state, write ('next', k). "
                "To get it from the env's info, list it in policy_info_keys."
            )

    def _absent(self, available: Collection[Key], excused: Collection[Key]) -> list[Key]:
        return [
            key
            for key in self.caller.in_keys
            if key not in excused and not any(_serves(have, key) for have in available)
        ]


def _refuse_state_at_root(outputs: Values) -> None:
    """Only a TorchRL env carries this noise. With any other, it would restart at every step."""
    if any(key[-1] == "_ou_prev_noise" for key in outputs):
        raise ValueError(
            "TorchRL's OrnsteinUhlenbeckProcessModule keeps its noise in the env's TensorDict, so "
            "it needs a TorchRL env. Use rollstream.policies.OrnsteinUhlenbeckProcessModule."
        )


def _serves(have: Key, read: Key) -> bool:
    """Whether an available key is the input that a policy reads, or lies under it."""
    return is_under(have, read) or is_under(unstacked(have), read)


def _as_tensor(value: Any) -> torch.Tensor:
    tensor = torch.as_tensor(value).detach().clone()
    if isinstance(value, (np.ndarray, np.generic)) and tensor.dtype is torch.float64:
        return tensor.to(torch.get_default_dtype())
    return tensor


def _listed(keys: Collection[Key]) -> str:
    return ", ".join(map(show, sorted(key for key in keys if INFO_MASK not in key)))
