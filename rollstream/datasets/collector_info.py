"""What the writer needs to know that batches do not hold: spaces, options, episode lengths."""

from __future__ import annotations

import contextlib
import json
import string
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Dict, Text, Tuple

from rollstream.common.collector_view import view_of
from rollstream.common.spaces import holds_strings
from rollstream.datasets.layout import SPACE_KEYS, Spaces

# The most episodes that are remembered. They pile up only if the writer is not given their batches.
_KEPT_ENDS = 200_000
# A `Text` space must name a limit. Longer strings are stored whole too.
_LONGEST_TEXT = 1000


class CollectorInfo:
    """Describes a collector, and records the length and return of each episode that ends.

    The writer takes an episode as whole only if it has that many rows. Flags cannot show this,
    since `set_truncated` adds some, and observations may be equal on both sides of a gap.
    Episodes are not taken away from the collector's `pop_episodes`.

    Attributes:
        clips_actions: Whether `Box` actions are clipped on their way to the envs.
        flags_batch_ends: Whether each env's last row in a batch is flagged as truncated.
        flags_episode_ends: Whether each episode's last row is flagged as truncated.
        env_spec: Gymnasium's `EnvSpec` as JSON, if all envs have the same one.
        is_spec_exact: Whether `gymnasium.make` would rebuild these envs from the spec.
    """

    def __init__(self, collector: Any, spaces: Spaces | None) -> None:
        if (view := view_of(collector)) is None:
            raise TypeError(f"collector must be one of rollstream's collectors, not {collector!r}.")
        self.view, settings = view, view.options
        self.num_envs = view.num_envs
        self.float_dtype = settings["float_dtype"]
        is_torchrl = _env_attribute(collector, "full_action_spec") is not None
        self.clips_actions: bool = settings["clip_actions"] and not is_torchrl
        flags = settings["set_truncated"] and not settings["reset_at_each_iter"]
        self.flags_episode_ends = bool(flags and settings["trajs_per_batch"])
        self.flags_batch_ends = bool(flags)
        self.spaces = _spaces(collector, spaces, is_torchrl)
        self.env_spec = _env_spec(collector)
        self.is_spec_exact = not is_torchrl and _is_exact(collector, self.env_spec)
        self._ends: OrderedDict[int, tuple[int, float]] = OrderedDict()
        # The collector may run in another thread. Reentrant, in case an exception left it held.
        self._lock = threading.RLock()
        self._is_listening = True

    def listen(self) -> None:
        self.view.listen(self._record_ends)

    def stop(self) -> None:
        self._is_listening = False
        with self._lock:
            self._ends.clear()

    def _record_ends(self, episodes: Iterable[tuple[float, int, int, int]]) -> None:
        if self._is_listening:
            with self._lock:
                while len(self._ends) > _KEPT_ENDS:
                    self._ends.popitem(last=False)
                self._ends.update((traj_id, (n, total)) for total, n, _, traj_id in episodes)

    def length(self, traj_id: int) -> int | None:
        """The episode's length, or `None` if it has not ended."""
        end = self._ends.get(traj_id)
        return None if end is None else end[0]

    def pop_return(self, traj_id: int) -> float | None:
        """Forgets the episode. If it has ended, gives its return as the collector counted it."""
        with self._lock:
            end = self._ends.pop(traj_id, None)
        return None if end is None else end[1]


def _env_attribute(collector: Any, name: str) -> list[Any] | None:
    """Each env's value, or `None` if the attribute is missing or cannot be pickled."""
    try:
        found: list[Any] = collector.get_attr(name)
    except Exception:
        if (view := view_of(collector)) is not None:
            view.raise_fault()  # do not mistake a crashed worker for a missing attribute
        return None
    return found


def _spaces(collector: Any, given: Spaces | None, is_torchrl: bool) -> Spaces:
    """The envs' spaces. Given ones must equal them, or stored actions would be clipped wrongly."""
    both = []
    for position, key in enumerate(SPACE_KEYS):
        # A TorchRL env forwards the wrapped env's spaces, which ignore its transforms.
        found = (
            None
            if is_torchrl
            else _env_attribute(collector, f"single_{key}") or _env_attribute(collector, key)
        )
        each = [space for space in found or () if isinstance(space, Space)]
        if given is not None:
            each.append(given[position])
        if not each:
            raise ValueError(
                f"The collector's envs have no Gymnasium {key}. For a TorchRL env, pass "
                "spaces=rollstream.envs.spaces(create_env_fn). Minari has no layout for several "
                "agents."
            )
        if other := [space for space in each if space != each[0]]:
            raise ValueError(
                f"A dataset has one {key}, but there are both {each[0]} and {other[0]}. Use a "
                "collector and a dataset for each kind of env."
            )
        both.append(_with_text(each[0]))
    return both[0], both[1]


def _with_text(space: Space[Any]) -> Space[Any]:
    """Minari has no form for a space of strings but `Text`, and MiniGrid's is not one."""
    if isinstance(space, Dict):
        return Dict([(name, _with_text(member)) for name, member in space.items()])
    if isinstance(space, Tuple):
        return Tuple(map(_with_text, space))
    if holds_strings(space) and not isinstance(space, Text):
        return Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    return space


def _is_exact(collector: Any, env_spec: str | None) -> bool:
    """A spec omits vector wrappers, and `make` cannot rebuild a native vector env from one."""
    if env_spec is None or "vectorization_mode" in json.loads(env_spec)["kwargs"]:
        return False
    # Only a vector wrapper has this attribute, and no public one tells it from a plain vector env.
    return _env_attribute(collector, "_single_action_space") is None


def _env_spec(collector: Any) -> str | None:
    # Gymnasium cannot serialise a spec that holds a function, and other envs have other specs.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        (text,) = {spec.to_json() for spec in _env_attribute(collector, "spec") or ()}
        return str(text)
    return None
