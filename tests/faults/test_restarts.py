import os
import signal
from functools import partial

import pytest
import torch

from rollstream import WorkerDied, WorkerError
from rollstream.testing import CountingEnv, FailingEnv, check_batch
from tests.support import leftovers
from tests.support.collectors import Async, MultiAsync, MultiSync, assert_counting, make, over, take
from tests.support.models import Rule, Stamped, stamps
from tests.support.soak import soak

IDS, MASK = ("collector", "traj_ids"), ("collector", "mask")


def kill(collector, worker):
    os.kill(collector.worker_pids[worker], signal.SIGKILL)
    leftovers.wait_until(lambda: leftovers.is_reported(collector, worker))


def assert_one_history(batches):
    """Each id is one episode, from its first step on, with no gap and no repeat."""
    steps = {}
    for batch in batches:
        check_batch(batch)
        assert_counting(batch)
        rows = batch.reshape(-1)
        for traj_id, step in zip(
            rows[IDS].tolist(), rows["observation"][:, 0].tolist(), strict=True
        ):
            assert step == steps.get(traj_id, 0)
            steps[traj_id] = step + 1


@over(MultiSync, MultiAsync)
@pytest.mark.parametrize("how", ["raise", "segfault", "freeze"])
@pytest.mark.on_ray("segfault-MultiSyncDataCollector")
def test_a_failed_worker_is_replaced_and_batches_stay_whole(kind, how, tmp_path):
    envs = [CountingEnv, partial(FailingEnv, how, after=7, once=tmp_path / "failed")]
    limit = 2 if how == "freeze" else None
    with make(kind, envs, steps=3, num_envs=4, max_restarts=1, step_timeout=limit) as collector:
        first_pids, batches = collector.worker_pids, []
        with pytest.warns(RuntimeWarning, match=r"Restarting worker 1 \(1 of 1\).*Worker 1"):
            while sum(bool((batch[IDS] % 4 == 3).any()) for batch in batches) < 6:
                batches.append(collector.next())
        assert collector.stats()["restarts"] == 1
        assert collector.worker_pids[0] == first_pids[0]
        assert collector.worker_pids[1] != first_pids[1]
        assert not leftovers.is_alive(first_pids[1])
    assert len({batch.shape for batch in batches}) == 1
    assert_one_history(batches)


@pytest.mark.filterwarnings("ignore:Restarting")
@over(MultiSync, Async)
@pytest.mark.parametrize("factory", [False, True])
@pytest.mark.on_ray("False-aSyncDataCollector")
def test_a_replacement_has_the_weights_and_attributes_and_new_seeds(kind, factory):
    options = {"policy_factory": Stamped} if factory else {"policy": Stamped()}
    with make(kind, CountingEnv, steps=2, seed=0, max_restarts=3, **options) as collector:
        collector.set_attr("length", 2)
        collector.set_attr("length", (10, 1_000_000))
        lengths = [float(collector.next()["observation"][0, 0, 2])]
        for version in (1, 2, 3):
            kill(collector, 0)
            collector.update_policy_weights_(Stamped().stamp(version))
            batch = collector.next()
            assert stamps(batch) == {version}
            assert batch["observation"][0, :, 0].tolist() == [0, 1]
            lengths.append(float(batch["observation"][0, 0, 2]))
        assert len(set(lengths)) == 4
        assert min(lengths) >= 10
        kill(collector, 0)
        with pytest.raises(WorkerDied):
            collector.next()


@pytest.mark.filterwarnings("ignore:Restarting")
def test_a_factorys_policy_is_rebuilt_as_it_was():
    def factory():
        return Stamped().stamp(float(torch.rand(())))

    with make(Async, CountingEnv, steps=1, policy_factory=factory, max_restarts=1) as collector:
        before = stamps(collector.next())
        kill(collector, 0)
        assert stamps(collector.next()) == before


@pytest.mark.filterwarnings("ignore:Restarting")
def test_a_call_outlives_a_restart():
    with make(MultiAsync, CountingEnv, steps=2, max_restarts=1) as collector:
        batches = take(collector, 3)
        kill(collector, 1)
        assert collector.get_attr("length") == [5, 5]
        assert_one_history(batches + take(collector, 5))


def test_a_failure_at_first_start_is_not_retried():
    with pytest.raises(WorkerError, match="cue in init"):
        make(MultiSync, partial(FailingEnv, where="init"), steps=1, max_restarts=5)


def test_a_replacement_that_fails_to_start_uses_up_the_allowance(tmp_path):
    def env():
        return FailingEnv(where="init" if (tmp_path / "broken").exists() else "cue")

    collector = make(Async, env, steps=1, max_restarts=3)
    (tmp_path / "broken").touch()
    kill(collector, 0)
    with pytest.warns(RuntimeWarning) as caught, pytest.raises(WorkerError, match="cue in init"):
        collector.next()
    assert len(caught) == 3


@pytest.mark.filterwarnings("ignore:Restarting")
def test_an_episode_cut_by_a_restart_is_never_delivered_or_counted():
    env = partial(CountingEnv, (3, 12))
    with make(MultiSync, env, steps=2, trajs_per_batch=1, max_restarts=9, seed=0) as collector:
        for round_number in range(8):
            padded = collector.next()
            assert padded["observation"][0, :, 0].tolist() == list(range(padded.shape[1]))
            assert padded["next", "terminated"][0, -1]
            kill(collector, round_number % 2)
        collector.get_attr("length")
        assert all(episode.length >= 3 for episode in collector.pop_episodes())


@pytest.mark.filterwarnings("ignore:Restarting")
@pytest.mark.parametrize("kills", [6, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_the_soak(kills):
    for kind in (MultiSync, MultiAsync):
        assert soak(kind, kills)["restarts"] == kills


@pytest.mark.process_only
@pytest.mark.filterwarnings("ignore:Restarting")
@pytest.mark.parametrize("kills", [6, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_the_soak_with_a_policy_server(kills):
    for kind in (MultiSync, MultiAsync):
        assert soak(kind, kills, policy=Rule(), inference="central")["restarts"] == kills
