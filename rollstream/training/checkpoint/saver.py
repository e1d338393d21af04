"""When a trainer is saved, and where."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.nn.parameter import is_lazy

from rollstream.common.locks import FileLock
from rollstream.common.serialization import savable
from rollstream.training.checkpoint.files import (
    choose_backend,
    read_checkpoint,
    remove_checkpoint,
    write_checkpoint,
)
from rollstream.training.finite import not_finite_in_buffers
from rollstream.training.run_state import RunState, is_buffer
from rollstream.training.signals import warn_quietly


class Saver:
    """Decides when to save. A state that may be corrupt never replaces a good checkpoint.

    Such a state is saved under the name "failed" instead.

    Attributes:
        mid_step: An optimizer step has begun and not ended.
        met_not_finite: The run has failed on NaN or infinity, which any module may now hold.
        best_is_due: The best evaluation so far has not been saved yet.
    """

    def __init__(
        self,
        run: RunState,
        state_dict: Callable[[], dict[str, Any]],
        file: str | os.PathLike[str] | None,
        interval: int | None,
        unit: str,
        keep: int | None,
        backend: str | None,
    ) -> None:
        self._run, self._state_dict = run, state_dict
        self._interval, self._unit, self._keep = interval, unit, keep
        if keep and file is None:
            raise ValueError("keep_checkpoints has nowhere to keep them. Give save_trainer_file.")
        try:
            self._backend = None if file is None and backend is None else choose_backend(backend)
        except ValueError as error:
            raise ValueError(f"checkpoint_{error}" if backend else str(error)) from None
        self.file = None if file is None else Path(file).absolute()  # the run may change directory
        self.mid_step = self.met_not_finite = self.best_is_due = False
        self._is_claimed = self._buffer_was_bad = False
        self._saved_at = 0

    def path(self, name: str | None = None) -> Path:
        if self.file is None:
            raise ValueError("This trainer has nowhere to save to. Give save_trainer_file.")
        if name is None:
            return self.file
        if not (isinstance(name, str) and re.fullmatch(r"[\w.=+-]+", name)):
            raise ValueError(f"A checkpoint's name is letters, digits and ._=+-, not {name!r}.")
        return self.file.with_name(f"{self.file.stem}.{name}{self.file.suffix}")

    def _position(self) -> int:
        return self._run.collected_frames if self._unit == "frames" else self._run.optim_count

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other trainers off the path, and fails if its folder cannot be written."""
        if self.file is None or self._is_claimed:
            yield
            return
        file = Path(os.path.realpath(self.file))
        file.parent.mkdir(parents=True, exist_ok=True)
        refusal = (
            f"Another trainer is saving to {self.file}. Wait for its end, or give this one another "
            "save_trainer_file."
        )
        with FileLock(file.with_name(f".{file.name}.rollstream-lock"), refusal):
            try:
                self._is_claimed = True
                yield
            finally:
                self._is_claimed = False

    def prepare(self) -> None:
        """Fails now, and not after hours, if a state cannot be saved."""
        self.met_not_finite = False
        if self.file is not None and not any(map(is_lazy, self._run.parameters())):
            modules = self._run.modules.items()
            savable({name: each.state_dict() for name, each in modules if not is_buffer(each)})

    def after_load(self) -> None:
        self._saved_at, self.mid_step, self.best_is_due = self._position(), False, False
        self.met_not_finite = False

    def is_due(self) -> bool:
        if self.file is None or self._interval is None:
            return False
        return self._position() // self._interval > self._saved_at // self._interval

    def save(self, name: str | None = None, *, at_end: bool = False) -> Path:
        is_numbered = self._keep and (at_end or self.is_due())
        path, reason = self.path(name), self._unsafe_because()
        if name is None:
            self._saved_at = self._position()
        written = path if reason is None else self.path("failed")
        with self.claimed():
            state = self._state_dict()
            if written == self.file:
                self._keep_last_finite(state)
            write_checkpoint(state, written, self._backend)
            if written == self.file and is_numbered:
                self._keep_numbered(state)
        if reason is not None:
            message = f"{reason}, so the state went to {written}, and {path} is as it was."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return written

    def _keep_numbered(self, state: Mapping[str, Any]) -> None:
        """Higher numbers, which a run that went back to an earlier checkpoint finds, are spared."""
        assert self._keep
        file, position = self.path(), self._position()
        write_checkpoint(state, self.path(f"{self._unit}-{position}"), self._backend)
        pattern = rf"{re.escape(file.stem)}\.{self._unit}-(0|[1-9][0-9]*){re.escape(file.suffix)}"
        matches = (re.fullmatch(pattern, name) for name in os.listdir(file.parent))
        numbers = sorted(int(x[1]) for x in matches if x and int(x[1]) <= position)
        for number in numbers[: -self._keep]:
            try:
                remove_checkpoint(self.path(f"{self._unit}-{number}"))
            except OSError as error:
                warn_quietly(f"An old checkpoint cannot be deleted: {error}")

    def _keep_last_finite(self, state: Mapping[str, Any]) -> None:
        """Copies the previous checkpoint to "finite" when NaN first appears in a replay buffer.

        The save goes ahead, since the row may never be sampled, or its key never be read.
        """
        keys, was_bad = not_finite_in_buffers(state), self._buffer_was_bad
        self._buffer_was_bad = bool(keys)
        if not keys or was_bad:
            return
        message = f"The replay buffer that is being saved has NaN or infinity in {keys}."
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):  # there is none to keep
            if not not_finite_in_buffers(earlier := read_checkpoint(self.path())):
                write_checkpoint(earlier, self.path("finite"), self._backend)
                message += f" The last checkpoint without any is kept as {self.path('finite')}."
        warn_quietly(message)

    def set_best_aside(self) -> None:
        """Forgets a best return that is a sum of rewards, since true scores now follow it."""
        if self._run.best_return is None:
            return
        message = (
            f"The best return so far, {self._run.best_return:g}, is a sum of rewards, and "
            "evaluations now give the env's true score, so the best is chosen anew."
        )
        if self.file is not None:
            with contextlib.suppress(FileNotFoundError, ValueError):  # there is none to keep
                kept = self.path("best-by-rewards")
                write_checkpoint(read_checkpoint(self.path("best")), kept, self._backend)
                message += f" The earlier one is kept as {kept}."
        self._run.best_return = None
        warn_quietly(message)

    def save_what_is_due(self, *, at_end: bool = False) -> None:
        force = at_end
        # "best" is saved first. A run that resumes with this best_return would not save it again.
        if self.best_is_due and self.file is not None:
            self.best_is_due = False
            self.save("best")
            force = True  # or a run resumed after a kill would put a worse one in its place
        if self.file is not None and (force or self.is_due()):
            self.save(at_end=at_end)

    def save_at_end(self) -> None:
        self.save_what_is_due(at_end=True)

    def _unsafe_because(self) -> str | None:
        if self.met_not_finite:
            return "The run met values that are not finite"
        if self.mid_step:
            return "An optimizer step was cut short"
        if not all(is_lazy(each) or each.isfinite().all() for each in self._run.parameters()):
            return "The weights are not finite"
        return None
