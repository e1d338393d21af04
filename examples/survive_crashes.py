"""Goes on through a simulator's segfault, then resumes from a saved state."""

import tempfile
from functools import partial
from pathlib import Path

import torch

from rollstream import MultiSyncDataCollector
from rollstream.testing import FailingEnv

with tempfile.TemporaryDirectory() as folder:
    make_env = partial(FailingEnv, "segfault", after=150, once=Path(folder, "crashed"))
    options = {"num_workers": 2, "frames_per_batch": 100, "total_frames": 2000, "max_restarts": 3}

    with MultiSyncDataCollector(make_env, **options) as collector:
        for _ in range(10):  # a warning reports the crash
            collector.next()
        torch.save(collector.state_dict(), Path(folder, "collector.pt"))

    with MultiSyncDataCollector(make_env, **options) as collector:
        collector.load_state_dict(torch.load(Path(folder, "collector.pt"), weights_only=True))
        for batch in collector:
            assert batch.shape == (2, 50)
        print(f"finished at {collector.stats()['frames']} frames")
