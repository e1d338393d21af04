"""When a trainer is saved, and where."""

from __future__ import annotations

import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from torch.nn.parameter import is_lazy

from rollstream.training.checkpoint_files import choose_backend, write_checkpoint
from rollstream.training.checkpoint_files_values import savable
from rollstream.training.state import all_parameters, is_buffer

if TYPE_CHECKING:
    from rollstream.training.trainer import Trainer


class Checkpoints:
    """Never puts a doubtful state in the place of a good one.

    Attributes:
        mid_step: An optimiser step has begun and not ended.
        best_is_due: An evaluation has beaten all before it, and is not saved yet.
    """

    def __init__(
        self,
        trainer: Trainer,
        file: str | os.PathLike[str] | None,
        interval: int | None,
        unit: str,
        backend: str | None,
    ) -> None:
        self._trainer, self._interval, self._unit = trainer, interval, unit
        try:
            self._backend = None if file is None and backend is None else choose_backend(backend)
        except ValueError as error:
            raise ValueError(f"checkpoint_{error}" if backend else str(error)) from None
        self.file = None if file is None else Path(file).absolute()  # the run may change directory
        self.mid_step = self.best_is_due = False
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
        trainer = self._trainer
        return trainer.collected_frames if self._unit == "frames" else trainer.optim_count

    def prepare(self) -> None:
        """Fails now, and not after hours, if there is nowhere to write or a state cannot be."""
        if self.file is None:
            return
        self.file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.file.parent).close()
        if not any(map(is_lazy, all_parameters(self._trainer))):
            modules = self._trainer.modules.items()
            savable({name: each.state_dict() for name, each in modules if not is_buffer(each)})

    def after_load(self) -> None:
        self._saved_at, self.mid_step, self.best_is_due = self._position(), False, False

    def is_due(self) -> bool:
        if self.file is None or self._interval is None:
            return False
        return self._position() // self._interval > self._saved_at // self._interval

    def save(self, name: str | None = None) -> Path:
        path, doubt = self.path(name), self._doubt()
        if name is None:
            self._saved_at = self._position()
        written = path if doubt is None else self.path("failed")
        write_checkpoint(self._trainer.state_dict(), written, self._backend)
        if doubt is not None:
            message = f"{doubt}, so the state went to {written}, and {path} is as it was."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return written

    def save_what_is_due(self, *, force: bool = False) -> None:
        # The best comes first: once the latest knows of it, a resumed run would not save it again.
        if self.best_is_due and self.file is not None:
            self.best_is_due = False
            self.save("best")
            force = True  # or a run resumed after a kill would put a worse one in its place
        if self.file is not None and (force or self.is_due()):
            self.save()

    def save_at_end(self) -> None:
        self.save_what_is_due(force=True)

    def _doubt(self) -> str | None:
        if self.mid_step:
            return "An optimizer step was cut short"
        if not all(
            is_lazy(each) or each.isfinite().all() for each in all_parameters(self._trainer)
        ):
            return "The weights are not finite"
        return None
