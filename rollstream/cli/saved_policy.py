"""Loads the policy of a saved run, for `eval` and `collect`."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollstream.cli.loading import load_option
from rollstream.cli.train.run_file import CHECKPOINT, Run, in_its_directory, read_flags
from rollstream.common.arrays import to_tensor
from rollstream.common.keys import ACTION, OBSERVATION
from rollstream.common.spaces import leaves, sample
from rollstream.policies.calling import make_caller
from rollstream.policies.discovery import evaluating
from rollstream.training import load_policy
from rollstream.training.checkpoint.file_format import INDEX


def find_checkpoint(path: Path) -> Path:
    """The latest checkpoint of a run's folder, or else the path itself."""
    if (path / CHECKPOINT).exists():
        return path / CHECKPOINT
    if others := sorted(path.glob("checkpoint.*.pt")):
        raise ValueError(f"{path} has no {CHECKPOINT}. Name a checkpoint, such as {others[0]}.")
    if not (path.is_file() or (path / INDEX).exists()):  # the memmap backend writes a folder
        raise ValueError(f"There is no checkpoint at {path}. Give the --out of `rollstream train`.")
    return path


def load_saved_policy(path: Path) -> Any:
    """The checkpoint names an encoder, but only run.json has its file and its arguments."""
    checkpoint, run = find_checkpoint(path), Run()
    with contextlib.suppress(OSError, ValueError):  # a checkpoint from Python has none of ours
        run = read_flags(checkpoint.parent)
    if (name := (run.options or {}).get("encoder")) is None:
        return load_policy(checkpoint)
    checkpoint = checkpoint.absolute()
    with in_its_directory(run):
        return load_policy(checkpoint, encoder=load_option("encoder", name))


def require_fit(policy: Any, spaces: tuple[Any, Any], problem: str) -> None:
    """Tries the policy on one observation. `problem` begins the error's message."""
    generator = np.random.default_rng(0)
    observed = leaves(spaces[0], OBSERVATION, np.dtype(np.float32))
    inputs = {leaf.key: to_tensor(sample(leaf, 1, generator)) for leaf in observed}
    try:
        with torch.no_grad(), evaluating(policy):
            shape = make_caller(policy, (1,))(inputs)[ACTION].shape[1:]
    except Exception as error:
        raise ValueError(
            f"{problem}: it was trained on other observations than {spaces[0]}."
        ) from error
    if shape != spaces[1].shape:
        raise ValueError(f"{problem}: it was trained on other actions than {spaces[1]}.")
