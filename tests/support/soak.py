"""A long collection with many restarts, for the tests and the benchmark of faults."""

import random
from functools import partial

import torch

from rollstream import MultiSyncCollector
from rollstream.testing import CountingEnv, check_batch
from tests.support.leftovers import killing


def soak(kind, kills, **further):
    """Kills random processes at random moments, and checks every row against the env's dynamics."""
    rng, latest, rows, steps = random.Random(0), {}, 0, 25
    frames = steps * (6 if kind is MultiSyncCollector else 2)
    options = dict(num_workers=3, num_envs=6, frames_per_batch=frames, max_restarts=kills)
    with kind(partial(CountingEnv, (1, 60)), **options, **further) as collector:
        for done in range(kills):
            collector.get_attr("length")  # every worker is up, so its pid is known
            victim = rng.choice([process.pid for process in collector._runners.pool.workers])
            with killing(victim, after=rng.uniform(0, 0.02)):
                while collector.stats()["restarts"] == done:
                    batch = collector.next()
                    assert batch.numel() == frames
                    _check_rows(batch, latest)
                    rows += frames
        restarts = collector.stats()["restarts"]
    return {"restarts": restarts, "rows_checked": rows, "episodes": len(latest)}


def _check_rows(batch, latest):
    """`latest` maps each id to its last observation, or to `None` once its episode has ended."""
    check_batch(batch)
    batch = batch.reshape(-1)
    keys = ("collector", "traj_ids"), "observation", "action", ("next", "observation")
    columns = [batch[key].tolist() for key in keys]
    ended = batch["next", "terminated"][:, 0].tolist()
    assert torch.equal(batch["next", "reward"][:, 0], batch["action"] + 1.0)
    for traj_id, before, action, after, terminated in zip(*columns, ended, strict=True):
        assert before == latest.get(traj_id, [0, 0, before[2]])
        assert after == [before[0] + 1, before[1] + action, before[2]]
        assert terminated == (after[0] == after[2])
        latest[traj_id] = None if terminated else after
