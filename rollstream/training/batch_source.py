"""A collector, or any other iterable of batches, as a trainer sees it."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from tensordict import is_tensor_collection
from torch import Tensor

from rollstream.common.collector_view import CollectorView, view_of
from rollstream.common.keys import MASK
from rollstream.common.seeding import PrivateRNGs
from rollstream.training.stages import Batch

_WARM_UP_POLL = 0.005


def count_rows(batch: Batch) -> int:
    """The real rows of a TensorDict, or the length of the first array in anything else."""
    if is_tensor_collection(batch):
        mask = batch.get(MASK, None)
        return int(batch.numel() if mask is None else mask.sum())
    if isinstance(batch, (Mapping, list, tuple)) and batch:
        return count_rows(next(iter(batch.values() if isinstance(batch, Mapping) else batch)))
    if shape := getattr(batch, "shape", ()):
        return int(shape[0])
    raise TypeError(
        f"A batch's rows cannot be counted from a {type(batch).__name__}. Yield TensorDicts, "
        "arrays, or dicts or tuples of arrays."
    )


class BatchSource:
    """Gives a trainer one interface to our collectors, TorchRL's, and plain iterables of batches.

    Attributes:
        iterable: What the user gave as `collector`.
        view: A read-only view of it, if it is a rollstream collector.
        online: Whether it steps envs.
        has_state: Whether it has `state_dict` and `load_state_dict`.
        replay_buffer: The buffer that the collector fills by itself, if any.
        total_frames: The collector's limit, or 0 if it has none or that is unknown.
    """

    def __init__(self, source: Iterable[Batch]) -> None:
        if is_tensor_collection(source) or not (
            isinstance(source, Iterable) or hasattr(source, "__getitem__")
        ):
            raise TypeError(
                "collector must be a collector or an iterable of batches, not a "
                f"{type(source).__name__}. Put a single batch in a list."
            )
        self.iterable: Any = source
        self.view = view_of(source)
        self.online = hasattr(source, "update_policy_weights_")
        self.has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self.replay_buffer = self._setting("replay_buffer")
        self.init_random_frames = max(0, self._setting("init_random_frames") or 0)
        self.total_frames = max(0, self._setting("total_frames")) if self.view else 0
        self._taken = 0

    def _setting(self, name: str) -> Any:
        return self.view.options.get(name) if self.view else getattr(self.iterable, name, None)

    def batches(self, already: int, is_past_warm_up: Callable[[], bool]) -> Iterator[Batch]:
        """Skips the first `already` batches. Yields `None` if the collector fills a buffer."""
        if self.view and self.view.started:
            yield from self._follow(self.view, is_past_warm_up)
            return
        batches = iter(self.iterable)
        if not (self.online or self.has_state):
            skipped = max(0, already - self._taken) if batches is self.iterable else already
            with PrivateRNGs().active():  # the restored RNGs are past these draws already
                self._taken += sum(1 for _ in itertools.islice(batches, skipped))
        for batch in batches:
            self._taken += 1
            yield batch

    def _follow(self, view: CollectorView, is_past_warm_up: Callable[[], bool]) -> Iterator[None]:
        """Paces the trainer while a collector fills its buffer in the background."""
        seen, buffer = 0, self.replay_buffer
        while view.in_background:
            frames = self.frames_written()
            # Frames are counted just before they are written.
            has_rows = frames and not (isinstance(buffer, Sized) and len(buffer) == 0)
            if has_rows and (frames > seen or is_past_warm_up()):
                seen = frames
                yield None
            else:
                time.sleep(_WARM_UP_POLL)
        if self.frames_written() > seen:
            yield None

    def frames_written(self) -> int:
        """What a collector that fills a buffer has collected in all."""
        if self.view:
            return int(self.iterable.stats()["frames"])
        if hasattr(self.replay_buffer, "write_count"):
            return int(self.replay_buffer.write_count)
        raise TypeError("Only a collector with a replay_buffer may yield None in place of a batch.")

    def acts_with_copy_of(self, parameters: list[Tensor]) -> bool:
        """Whether changes to these parameters reach the envs only by a weight update."""
        return self.view is not None and self.view.acts_with_copy_of(parameters)

    def check_state(self, state: Any) -> None:
        """Raises what loading would, where that can be known, and changes nothing."""
        if (state is not None) != self.has_state:
            saved, here = ("no", "one") if state is None else ("a", "none")
            raise ValueError(f"it has {saved} collector's state, and this source has {here}")
        if self.view:
            self.view.check_state(state)

    def abort(self) -> None:
        """Shuts the collector down from another thread. Its `state_dict` then waits for nothing."""
        if self.view:
            self.close(SystemExit())  # not an Exception, so the workers get only a short grace

    def close(self, error: BaseException | None) -> None:
        if self.view:  # told of the error, it raises none of its own, and is quick after Ctrl-C
            self.iterable.__exit__(type(error) if error else None, error, None)
        elif hasattr(self.iterable, "shutdown"):
            self.iterable.shutdown()
