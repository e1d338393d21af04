"""What a collector accepts, and how it refuses the rest."""

import inspect
import os
import threading
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from torch import nn

import rollstream
from rollstream.testing import CountingEnv
from rollstream.workers.resources import usable_cores
from tests.support.collectors import ALL, Async, MultiAsync, MultiSync, Sync, make, over
from tests.support.models import Rule


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Sync, {"total_frame": 5}, "no option 'total_frame'. Did you mean 'total_frames'"),
        (Sync, {"zzz": 5}, "Its options are .*clip_actions"),
        (Sync, {"num_workers": 2}, "use MultiSyncDataCollector"),
        (Sync, {"step_timeout": 2}, "worker processes"),
        (Sync, {"return_same_td": True}, "yours to keep"),
        (MultiAsync, {"preemptive_threshold": 0.5}, "MultiSyncDataCollector"),
        (Sync, {"frames_per_batch": 0}, "frames_per_batch must be a whole number of at least 1"),
        (Sync, {"frames_per_batch": 2.5}, "frames_per_batch"),
        (Sync, {"frames_per_batch": True}, "frames_per_batch"),
        (Sync, {"total_frames": "many"}, "total_frames"),
        (Sync, {"total_frames": float("nan")}, "total_frames"),
        (Sync, {"num_envs": 0}, "num_envs"),
        (Sync, {"seed": -1}, "seed"),
        (Sync, {"max_frames_per_traj": -2}, "max_frames_per_traj"),
        (Sync, {"init_random_frames": -5}, "init_random_frames"),
        (Sync, {"set_truncated": "no"}, "set_truncated must be True or False"),
        (Sync, {"exploration_type": "greedy"}, "exploration_type .*deterministic"),
        (Sync, {"float_dtype": torch.int32}, "float_dtype"),
        (Sync, {"postproc": 3}, "postproc"),
        (Sync, {"replay_buffer": 3}, "replay_buffer .*extend"),
        (Sync, {"info_keys": 3}, "info_keys"),
        (Sync, {"reset_when_done": False}, "reset_when_done=False is not supported"),
        (Sync, {"trajs_per_batch": 1, "reset_at_each_iter": True}, "would cut the episodes"),
        (Sync, {"create_env_kwargs": "length"}, "create_env_kwargs"),
        (Sync, {"initial_state": {"h": 0}}, "no policy"),
        (Sync, {"policy": Rule}, "policy_factory"),
        (Sync, {"policy": Rule(), "policy_factory": Rule}, "not both"),
        (Sync, {"policy_factory": Rule, "update_at_each_batch": True}, "update_at_each_batch"),
        (Sync, {"create_env_fn": "Cartpole-v1"}, "'Cartpole-v1'.*Did you mean"),
        (Sync, {"create_env_fn": 3}, "create_env_fn must be"),
        (Sync, {"create_env_fn": list}, "create_env_fn gave list"),
        (Sync, {"create_env_fn": []}, "at least one"),
        (Sync, {"create_env_fn": CountingEnv(), "num_envs": 2}, "num_envs counts factory calls"),
        (Sync, {"create_env_fn": CountingEnv(), "create_env_kwargs": {"a": 1}}, "already built"),
        (Sync, {"create_env_fn": lambda env=CountingEnv(): env, "num_envs": 2}, "same env twice"),  # noqa: B008
        (Async, {"num_workers": 2}, "2 for num_workers"),
        (MultiSync, {"create_env_fn": []}, "at least one"),
        (MultiSync, {"create_env_fn": [CountingEnv] * 2, "num_workers": 3}, "3 for num_workers"),
        (MultiSync, {"num_workers": 2, "create_env_kwargs": [{}]}, "create_env_kwargs"),
        (MultiSync, {"num_workers": 3, "num_envs": 2}, "without an env"),
        (MultiSync, {"cat_results": 1}, "cat_results"),
        (MultiSync, {"cat_results": 0, "num_envs": 2}, "cat_results has no effect"),
        (MultiSync, {"step_timeout": 0}, "step_timeout"),
        (MultiSync, {"max_restarts": -1}, "max_restarts"),
        (MultiSync, {"preemptive_threshold": 1.5}, "preemptive_threshold"),
        (MultiSync, {"create_env_fn": [CountingEnv, "CartPole-v1"]}, "Worker 1.*'observation'"),
        (MultiSync, {"policy": nn.LazyLinear(3)}, r"lazy .*\(weight, bias\)"),
        (MultiAsync, {"cat_results": 0}, "cat_results must be 'stack'"),
        (MultiAsync, {"num_workers": 2, "num_envs": 3}, "equal shares"),
    ],
)
def test_bad_options_fail_at_construction(kind, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(**{"create_env_fn": CountingEnv, "frames_per_batch": 12, **options})


@over(*ALL)
def test_the_signature_and_the_manual_list_every_option(kind):
    parameters = inspect.signature(kind).parameters
    assert list(parameters)[:3] == ["create_env_fn", "policy", "frames_per_batch"]
    assert parameters["clip_actions"].default is True
    assert ("num_workers" in parameters) == (kind is not Sync)
    manual = (Path(__file__).parents[2] / "docs" / "collectors.md").read_text()
    assert [name for name in parameters if f"`{name}`" not in manual] == []


def test_workers_default_to_a_divisor_of_num_envs():
    with MultiSync(CountingEnv, frames_per_batch=usable_cores()) as collector:
        assert len(collector.worker_pids) == usable_cores()
    with MultiSync(CountingEnv, num_envs=7, frames_per_batch=7) as collector:
        assert len(collector.worker_pids) == (7 if usable_cores() >= 7 else 1)


@over(*ALL)
@pytest.mark.on_ray("MultiSyncDataCollector")
def test_each_env_is_made_once_where_it_steps_and_closed_once(kind, tmp_path):
    def log(event):
        with open(tmp_path / "log", "a") as file:
            print(event, os.getpid(), file=file)

    class Logged(CountingEnv):
        def __init__(self):
            super().__init__()
            log("made")

        def close(self):
            log("closed")

    with make(kind, Logged, steps=2, num_envs=4) as collector:
        collector.next()
        pids = collector.worker_pids or [os.getpid()]
    collector.shutdown()
    expected = [f"{e} {pid}" for e in ("made", "closed") for pid in pids] * (4 // len(pids))
    assert sorted((tmp_path / "log").read_text().splitlines()) == sorted(expected)


def test_sync_uses_the_users_own_objects_and_leaves_an_instance_open():
    env, policy = CountingEnv(), Rule()
    env.close = lambda: pytest.fail("the collector closed an env that it did not make")
    with Sync(env, policy, frames_per_batch=2) as collector:
        assert collector.env is env
        assert collector.policy is policy
        assert collector.worker_pids == []
    with Sync(CountingEnv, policy_factory=Rule, num_envs=2, frames_per_batch=2) as collector:
        assert [type(env) for env in collector.env] == [CountingEnv] * 2
        assert isinstance(collector.policy, Rule)


@pytest.mark.parametrize("through_factory", [False, True])
@pytest.mark.on_ray("False")
def test_ids_registered_at_run_time_and_local_classes(through_factory):
    class Local(CountingEnv):
        pass

    gymnasium.register("Local-v0", Local, kwargs={"length": 7})
    try:
        env = (lambda: gymnasium.make("Local-v0")) if through_factory else "Local-v0"
        with make(MultiSync, env, steps=1) as collector:
            assert collector.next()["observation"][:, 0, 2].tolist() == [7, 7]
    finally:
        del gymnasium.registry["Local-v0"]


def test_what_cannot_be_pickled_is_named():
    env, policy, lock = CountingEnv(), nn.Sequential(Rule()), threading.Lock()
    env.guard = policy[0].guard = lock
    build = partial(MultiSync, frames_per_batch=2)
    with pytest.raises(TypeError, match=r"create_env_fn\.guard \(a lock\).*factory"):
        build(env)
    with pytest.raises(TypeError, match=r"create_env_fn -> lock \(a lock\).*factory"):
        build(lambda: lock and CountingEnv())
    with pytest.raises(TypeError, match=r"create_env_kwargs\['length'\].*factory"):
        build(CountingEnv, create_env_kwargs={"length": lock})
    with pytest.raises(TypeError, match=r"policy.*\['0'\]\.guard.*policy_factory"):
        build(CountingEnv, policy)


def test_spaces():
    observation, action = rollstream.envs.spaces("CartPole-v1")
    assert (observation.shape, action) == ((4,), gymnasium.spaces.Discrete(2))
    assert rollstream.envs.spaces([CountingEnv])[1] == gymnasium.spaces.Discrete(3)
