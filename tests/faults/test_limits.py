import os
import signal
import time
from functools import partial

import pytest
import torch

from rollstream import WorkerTimeout
from rollstream.testing import CountingEnv, FailingEnv, check_batch
from tests.support.collectors import (
    Async,
    MultiAsync,
    MultiSync,
    Sync,
    assert_counting,
    make,
    take,
)
from tests.support.scripts import run_python

one_second_a_step = partial(CountingEnv, step_seconds=1)
# These tests wait for seconds, and the two kinds share their limits.
over_both = pytest.mark.parametrize(
    "kind", [MultiSync, pytest.param(MultiAsync, marks=pytest.mark.exhaustive)]
)
IDS, MASK = ("collector", "traj_ids"), ("collector", "mask")


@over_both
@pytest.mark.on_ray("MultiSyncDataCollector")
def test_max_idle_count_of_3_fails(kind, monkeypatch):
    monkeypatch.setenv("MAX_IDLE_COUNT", "3")
    collector = make(kind, one_second_a_step, steps=5)
    monkeypatch.delenv("MAX_IDLE_COUNT")  # it is read at construction
    text = "Failed to gather all collector output within 3 seconds.*MAX_IDLE_COUNT"
    with pytest.raises(WorkerTimeout, match=text):
        collector.next()


@pytest.mark.exhaustive
def test_max_idle_count_of_10_passes_and_the_option_beats_the_variable(monkeypatch):
    monkeypatch.setenv("MAX_IDLE_COUNT", "3")
    with make(MultiSync, one_second_a_step, steps=5, max_idle_count=10) as collector:
        assert_counting(collector.next())


def test_a_bad_variable_is_refused_only_where_it_applies(monkeypatch):
    monkeypatch.setenv("MAX_IDLE_COUNT", "soon")
    with pytest.raises(ValueError, match="MAX_IDLE_COUNT"):
        make(MultiSync, CountingEnv, steps=1)
    make(Sync, CountingEnv, steps=1).shutdown()


@over_both
def test_slow_start_up_and_a_pausing_learner_are_no_fault(kind):
    def slow_to_build():
        time.sleep(2.5)
        return CountingEnv()

    with make(kind, slow_to_build, steps=2, step_timeout=2, max_idle_count=2) as collector:
        collector.next()
        collector.set_attr("length", 4)
        time.sleep(2.5)
        collector.update_policy_weights_()
        assert_counting(torch.cat(take(collector, 3)))


@pytest.mark.on_ray
def test_limits_are_for_one_call_not_for_a_batch_or_a_vector_step():
    def slow():
        time.sleep(0.3)
        return CountingEnv(step_seconds=0.3)

    with make(Async, slow, steps=1, num_envs=8, step_timeout=2, startup_timeout=2) as collector:
        assert_counting(collector.next())


def test_a_healthy_worker_does_not_hide_a_frozen_one():
    envs = [CountingEnv, partial(FailingEnv, "freeze"), CountingEnv]
    delivered = 0
    with pytest.raises(WorkerTimeout, match=r"Worker 1 .* 2 seconds.*step_timeout"):
        for _ in MultiAsync(envs, frames_per_batch=2, step_timeout=2):
            delivered += 1
            time.sleep(0.01)  # so that a batch is always waiting
    assert delivered > 2


@over_both
def test_a_stopped_worker_times_out(kind):
    collector = make(kind, CountingEnv, steps=2, step_timeout=2)
    os.kill(collector.worker_pids[1], signal.SIGSTOP)
    with pytest.raises(WorkerTimeout) as caught:
        collector.set_attr("metadata", {"larger than any socket buffer": bytes(5_000_000)})
    assert caught.value.worker == 1


@pytest.mark.exhaustive
def test_a_worker_stuck_with_no_limit_is_killed_at_shutdown():
    envs = [CountingEnv, partial(FailingEnv, "freeze_in_c")]
    with pytest.warns(RuntimeWarning, match="Worker 1 did not stop within 5 seconds"):
        with MultiAsync(envs, frames_per_batch=2, step_timeout=None) as collector:
            collector.next()
            time.sleep(1)


@pytest.mark.on_ray
def test_preemption_cuts_a_straggler_short_and_loses_none_of_its_rows():
    envs = [partial(CountingEnv, 10_000), partial(CountingEnv, 10_000, step_seconds=0.1)]
    options = dict(preemptive_threshold=0.5, set_truncated=True, total_frames=1200)
    with MultiSync(envs, frames_per_batch=1000, **options) as collector:
        with pytest.raises(TypeError, match="preemptive_threshold"):
            len(collector)
        batches = list(collector)
    for batch in batches:
        check_batch(batch)
        assert_counting(batch)
        taken = int(batch[MASK][1].sum())
        assert batch[MASK][0].all()
        assert 1 <= taken < 500
        assert torch.equal(batch[IDS] == -1, ~batch[MASK])
        assert batch["next", "truncated"][1, :, 0].nonzero().tolist() == [[taken - 1]]
        assert not any(value.any() for value in batch[1, taken:].exclude(IDS).values(True, True))
    slow = torch.cat([batch[1][batch[MASK][1]] for batch in batches])
    assert slow["observation"][:, 0].tolist() == list(range(len(slow)))
    assert collector.stats()["frames"] == 500 * len(batches) + len(slow) >= 1200


@pytest.mark.on_ray
def test_preemption_at_zero_takes_one_step():
    with make(MultiSync, CountingEnv, steps=4, preemptive_threshold=0) as collector:
        assert collector.next()[MASK].int().tolist() == [[1, 0, 0, 0]] * 2


SUSPENDED = """
    import os, subprocess, time
    from functools import partial
    from rollstream import MultiAsyncCollector, MultiSyncCollector
    from rollstream.envs import ParallelEnv
    from rollstream.testing import CountingEnv

    class Suspends(CountingEnv):
        def suspend(self):
            job = f"{self.parent} {os.getppid()} {os.getpid()}"
            subprocess.run(f"kill -STOP {job}; sleep 7; kill -CONT {job}", shell=True)
            time.sleep(0.5)  # the parent looks at a call that has not returned

        def __init__(self, parent, when):
            super().__init__()
            self.parent, self.when = parent, when
            if when == "build":
                self.suspend()

        def step(self, action):
            if self.when == "step":
                self.when = self.suspend()
            elif self.when == "second step":
                self.when = "step"
            return super().step(action)

        def close(self):
            if self.when == "close":
                self.suspend()

    env = lambda when: [partial(Suspends, os.getpid(), when)]
    limits = dict(step_timeout=4, startup_timeout=4)
    for when in ("build", "step", "close"):
        with MultiSyncCollector(env(when), frames_per_batch=2, max_idle_count=4, **limits) as it:
            it.next()
    with ParallelEnv(1, env("step"), **limits) as it:
        it.rollout(2)
    with MultiAsyncCollector(env("second step"), frames_per_batch=1, **limits) as it:
        it.next()
        time.sleep(3)  # the caller is elsewhere when it happens
        it.next()
    print("done")
"""


@pytest.mark.exhaustive
@pytest.mark.process_only
def test_a_job_that_is_suspended_as_a_whole_goes_on(tmp_path):
    result = run_python(SUSPENDED, tmp_path)
    assert (result.stdout, result.stderr) == ("done\n", "")
