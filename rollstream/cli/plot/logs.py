"""Reads a run's metrics from whatever it has: a CSV log, TensorBoard's files, or checkpoints."""

from __future__ import annotations

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rollstream.cli.train.run_file import CSV, FLAGS, TENSORBOARD, read_flags
from rollstream.common.extras import needs_extra
from rollstream.loggers.csv_file import read_csv
from rollstream.training.checkpoint.files import read_checkpoint

EVALUATION = "total_r_evaluation"
_REMEDY = "Give the --out of `rollstream train`, or the file of a CSVLogger."
_Points = dict[int, float]


def find_logs(paths: Sequence[Path]) -> list[Log]:
    """Each run once. A folder of runs stands for them all, and an empty run is left out."""
    runs = {run.resolve(): run for path in paths for run in _runs_in(path)}
    logs = [Log(run) for run in runs.values()]
    empty = ", ".join(str(log.path) for log in logs if not log.names)
    if not any(log.names for log in logs):
        raise ValueError(f"There are no metrics by frame in {empty}. {_REMEDY}")
    if empty:
        warnings.warn(f"There are no metrics to draw in {empty}.", stacklevel=1)
    return [log for log in logs if log.names]


def _runs_in(path: Path) -> list[Path]:
    if not path.exists():
        raise ValueError(f"There is no {path}. {_REMEDY}")
    if not path.is_dir() and path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise ValueError(f"{path} is neither a run's folder nor a CSV file. {_REMEDY}")
    if not path.is_dir() or (path / FLAGS).exists() or (path / CSV).exists():
        return [path]
    return sorted({file.parent for name in (FLAGS, CSV) for file in path.rglob(name)}) or [path]


class Log:
    """One run.

    Attributes:
        flags: Those in its run.json, or `None` without one.
        names: The metrics that it has.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / CSV if path.is_dir() else path
        self.flags = read_flags(path) if (path / FLAGS).is_file() else None
        self._cells: dict[str, dict[int, str]] = defaultdict(dict)
        self._points: dict[str, _Points] = defaultdict(dict)
        # The first release kept no CSV log unless it was asked to, so one may begin at a resume.
        if self._read_csv() != 0 and (path / TENSORBOARD).is_dir():
            self._read_tensorboard()
        if not (self._cells or self._points):
            self._read_checkpoints()
        self.names = sorted({*self._cells, *self._points})

    def curve(self, name: str) -> _Points:
        """The finite values by frame, in order."""
        cells = self._cells.get(name, {})
        points = self._points.get(name, {}) | {at: self._number(name, cells[at]) for at in cells}
        return {frame: points[frame] for frame in sorted(points) if math.isfinite(points[frame])}

    def _number(self, name: str, cell: str) -> float:
        try:
            if self._decimal_mark == "," and "." in cell:
                raise ValueError
            return float(cell.replace(self._decimal_mark, "."))
        except ValueError:
            raise self._not_a_number(name, cell) from None

    def _not_a_number(self, name: str, cell: str) -> ValueError:
        return ValueError(
            f"{self._file} has {cell!r} under {name}. Only plain numbers can be plotted, with no "
            "thousands separators."
        )

    def _read_csv(self) -> int | None:
        """Returns the frame at which the log begins."""
        if not self._file.is_file():
            return None
        content, frames = read_csv(self._file, _REMEDY), []
        self._decimal_mark = content.dialect.decimal_mark
        header = [name.strip() for name in content.header]
        for row in content.rows:
            cells = {k: v.strip() for k, v in zip(header, row, strict=False) if k and v.strip()}
            if not (step := cells.pop("env_step", None)) or step == "env_step":
                continue
            if not (found := re.fullmatch(r"(\d+)([.,]00?)?", step)):
                raise self._not_a_number("env_step", step)
            frames.append(frame := int(found[1]))
            # Each `train` logs its flags first. What lay beyond its checkpoint is done again.
            if "run.algorithm" in cells:
                for column in self._cells.values():
                    for later in [each for each in column if each > frame]:
                        del column[later]
            for name, cell in cells.items():
                if not name.startswith(("run.", "hyperparameters.")):
                    self._cells[name][frame] = cell
        return min(frames, default=None)

    def _read_tensorboard(self) -> None:
        with needs_extra("tensorboard", f"Plotting {self.path}"):
            from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str((self.path / TENSORBOARD).absolute()), {"scalars": 0})
        for name in events.Reload().Tags()["scalars"]:
            points = self._points[name]
            for event in events.Scalars(name):
                while points and next(reversed(points)) >= event.step:  # the run was resumed
                    points.popitem()
                points[event.step] = event.value

    def _read_checkpoints(self) -> None:
        for file in sorted(self.path.glob("checkpoint*.pt")):
            state = read_checkpoint(file)["modules"].get("recorder", {})
            if state.get("latest"):
                mean = float(state["latest"]["returns"].mean())
                self._points[EVALUATION][state["at_frames"]] = mean
        if self._points:
            message = f"{self.path} has no log, so only its checkpoints' evaluations are shown."
            warnings.warn(message, stacklevel=1)
