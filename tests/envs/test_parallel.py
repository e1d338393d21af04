import gc
import os
import pickle
import random
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from tensordict import TensorDict

from rollstream import WorkerDied, WorkerError, WorkerTimeout
from rollstream.envs import ParallelEnv, SerialEnv
from rollstream.envs.parallel.env_workers import EnvWorkers
from rollstream.testing import CountingEnv, FailingEnv, generate_seeds
from tests.envs.reference import assert_same_story, over_cuts, story, uneven
from tests.support import leftovers
from tests.support.collectors import Async, MultiSync, Sync, assert_counting, assert_same


def parallel(*args, **options):
    return ParallelEnv(*args, num_processes=2, **options)


both = pytest.mark.parametrize("many", [SerialEnv, parallel], ids=["serial", "parallel"])


class Tally(CountingEnv):
    """Its state is the number of resets so far."""

    resets = 0

    def reset(self, **options):
        self.resets += 1
        return super().reset(**options)

    def state_dict(self):
        return {"resets": self.resets}

    def load_state_dict(self, state):
        self.resets = state["resets"]

    def draws(self):
        return os.getpid(), random.random(), np.random.rand(), torch.rand(()).item()


@both
@over_cuts
def test_in_a_collector_it_gives_what_its_envs_give_alone(many, cuts):
    options = {"info_keys": ["steps"], **cuts}
    found = story(lambda: many(5, uneven), None, 5, **options)
    assert_same_story(found, story(uneven, 5, 5, **options))


@both
def test_it_holds_vector_envs_and_is_joined_with_others(many):
    found = story(lambda: many(2, lambda: SyncVectorEnv([uneven] * 2)), 2, 8)
    assert_same_story(found, story(uneven, 8, 8))


@pytest.mark.exhaustive
def test_it_runs_inside_workers():
    found = story(lambda: parallel(2, uneven), 1, 2, MultiSync, num_workers=1)
    assert_same_story(found, story(uneven, 2, 2))


@pytest.mark.parametrize("many", [SerialEnv, pytest.param(parallel, marks=pytest.mark.exhaustive)])
def test_a_worker_gets_a_copy_of_an_instance(many):
    with many(2, CountingEnv) as env:
        env.set_attr("length", 2)
        with Async(env, frames_per_batch=8) as collector:
            batch = collector.next()
    assert_counting(batch)
    assert (batch["observation"][..., 2] == 2).all()


@both
def test_a_copy_takes_over_seeds_attributes_and_state(many):
    with many(2, Tally) as env:
        env.reset()
        env.set_attr("length", (1, 1000))
        env.set_seed(4)
        with pickle.loads(pickle.dumps(env)) as copy:
            assert_same(copy.reset(), env.reset())
            assert copy.get_attr("resets") == [2, 2]


@both
def test_the_collectors_options_reach_the_envs(many):
    def member():
        env = gymnasium.make("MountainCarContinuous-v0")
        return gymnasium.wrappers.DtypeObservation(env, np.float64)

    def policy(td):
        return td.set("action", torch.full((2, 1), 50.0))

    options = {"policy": policy, "float_dtype": None, "clip_actions": False}
    assert_same_story(
        story(lambda: many(2, member), 1, 2, **options), story(member, 2, 2, **options)
    )


def test_resets_need_no_message_of_their_own_but_never_run_ahead_of_the_user(monkeypatch):
    sent, start = [], EnvWorkers.start

    def record(workers, worker, call, on_reply):
        sent.append("step" if isinstance(call, int) else call[2])
        start(workers, worker, call, on_reply)

    with parallel(4, Tally, {"length": 2}) as env, Sync(env, frames_per_batch=24) as collector:
        collector.next()
        assert collector.get_attr("resets") == [3] * 4
        collector.set_attr("length", 3)
        monkeypatch.setattr(EnvWorkers, "start", record)
        assert (collector.next()["observation"][..., 2] == 3).all()
        assert sent == ["reset"] * 2 + ["step"] * 12


@both
def test_reset_and_step_follow_gymnasium(many):
    references = [gymnasium.make("CartPole-v1") for _ in range(3)]
    *seeds, following = generate_seeds(7, 4)
    with many(3, "CartPole-v1") as env:
        assert (env.set_seed(7), env.batch_size) == (following, (3,))
        root = env.reset()
        seen = [each.reset(seed=seed)[0] for each, seed in zip(references, seeds, strict=True)]
        rows, expected = [], []
        for _ in range(25):
            row, root = env.step_and_maybe_reset(root.set("action", torch.tensor([0, 1, 1])))
            rows.append(row)
            for index, each in enumerate(references):
                after, _, done, _, _ = each.step(min(index, 1))
                expected.append((seen[index].tolist(), after.tolist(), [done]))
                seen[index] = each.reset()[0] if done else after
    batch = torch.cat(rows)
    keys = "observation", ("next", "observation"), ("next", "done")
    assert list(zip(*(batch[key].tolist() for key in keys), strict=True)) == expected
    assert batch["next", "done"].sum() >= 3


@both
def test_an_ended_env_must_be_reset_and_can_be_reset_alone(many):
    with many(2, CountingEnv, create_env_kwargs=[{"length": 1}, {"length": 9}]) as env:
        action = TensorDict({"action": torch.tensor([1, 2])}, [2])
        done = env.step(env.reset().update(action))["next", "done"]
        with pytest.raises(RuntimeError, match=r"Envs \[0\] are outside an episode"):
            env.step(action)
        root = env.reset(TensorDict({"_reset": done}, [2]))
        assert root["observation"].tolist() == [[0, 0, 1], [1, 2, 9]]
        with pytest.raises(ValueError, match="'action' has shape"):
            env.step(root.set("action", torch.zeros(2, 1)))


@both
def test_rollout(many):
    class Doubler(torch.nn.Module):
        def forward(self, observation):
            return observation[:, 0].long() % 2 * 2

    def remembering(td):
        td["next", "count"] = td.get("count", torch.zeros(2)) + 1
        return td.set("action", torch.zeros(2, dtype=torch.int64))

    with many(2, [CountingEnv, lambda length: CountingEnv(length + 1)], {"length": 3}) as env:
        short = env.rollout(10, Doubler())
        assert (short.shape, short.names) == ((2, 3), [None, "time"])
        assert short["action"].tolist() == [[0, 2, 0]] * 2
        counts = env.rollout(5, remembering, break_when_any_done=False)["count"]
        assert counts.tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
        env.set_seed(0)
        batch = env.rollout(20, break_when_any_done=False)
        env.set_seed(0)
        assert_same(env.rollout(20, break_when_any_done=False), batch)
    assert_counting(batch)
    assert batch["action"].unique().tolist() == [0, 1, 2]


@both
def test_its_own_seed_stands_in_an_unseeded_collector(many):
    with many(2, uneven) as env, Sync(env, frames_per_batch=2) as collector:
        env.set_seed(5)
        collector.next()
        assert env.get_attr("np_random_seed") == generate_seeds(5, 2)


@both
def test_state_is_saved_for_each_env(many):
    with many(3, Tally) as env, many(3, CountingEnv) as stateless:
        state = {f"worker{index}": {"resets": 10 * index} for index in range(3)}
        env.load_state_dict(state)
        assert env.get_attr("resets") == [0, 10, 20]
        with Sync(env, frames_per_batch=3) as collector:
            saved = collector.state_dict()
            collector.next()
            assert env.state_dict() != saved["env_state_dict"] == state
            collector.load_state_dict(saved)
        assert env.state_dict() == state
        assert stateless.state_dict() == {}
        with pytest.raises(ValueError, match="3 envs"):
            env.load_state_dict({"worker0": {}})


def test_processes_share_the_envs_and_draw_from_rngs_of_their_own():
    with parallel(5, Tally) as env, parallel(2, Tally) as other:
        draws = env.call("draws")
        first, second = env.worker_pids
        assert [pid for pid, *_ in draws] == [first] * 3 + [second] * 2
        assert len({x for _, *each in draws + other.call("draws") for x in each}) == 21
        seeded = []
        for _ in range(2):
            other.set_seed(1, static_seed=True)
            other.reset()
            seeded.append([each for _, *each in other.call("draws")])
        assert seeded[0] == seeded[1] and seeded[0][0] != seeded[0][1]


def test_ids_registered_at_run_time_work_inside_factories(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Late-v0", lambda: CountingEnv(2))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with parallel(2, ["Late-v0", lambda: gymnasium.make("Late-v0")]) as env:
        assert env.rollout(9).shape == (2, 2)


@pytest.mark.parametrize(
    "how, error, text, options",
    [
        ("raise", WorkerError, "failed on cue in step", {}),
        ("segfault", WorkerDied, "SIGSEGV", {}),
        ("freeze", WorkerTimeout, "step_timeout", {"step_timeout": 3}),
    ],
)
def test_a_fault_is_raised_and_ends_every_process(how, error, text, options):
    env = parallel(2, [CountingEnv, lambda: FailingEnv(how, after=2)], **options)
    with pytest.raises(error, match=text) as caught:
        env.rollout(5)
    assert caught.value.worker == 1
    assert not any(map(leftovers.is_alive, env.worker_pids))
    with pytest.raises(RuntimeError, match="Make a new one"):
        env.reset()


def test_faults_in_building_are_raised():
    with pytest.raises(WorkerError, match="failed on cue in init"):
        parallel(2, FailingEnv, {"where": "init"})
    with pytest.raises(WorkerTimeout, match="startup_timeout"):
        ParallelEnv(1, FailingEnv, {"how": "freeze", "where": "init"}, startup_timeout=1)
    with pytest.raises(ValueError, match="worker 1 has 'observation'"):
        parallel(2, [CountingEnv, "CartPole-v1"])


def test_a_failed_call_leaves_it_usable():
    with parallel(2, FailingEnv, {"where": "cue"}) as env:
        with pytest.raises(AttributeError, match="missing"):
            env.get_attr("missing")
        with pytest.raises(WorkerError, match="failed on cue"):
            env.call("fail")
        assert_counting(env.rollout(3))


@both
def test_each_env_is_closed_once(many, tmp_path):
    class Noting(CountingEnv):
        def close(self):
            with open(tmp_path / "closed", "a") as file:
                file.write("x")

    with many(3, Noting) as env:
        pass
    env.close()
    assert (tmp_path / "closed").read_text() == "xxx"
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


def test_nothing_outlives_a_forgotten_env():
    parallel(2, CountingEnv).close()  # starts the fork server, which stays
    gc.collect()
    before = leftovers.holdings()
    env = parallel(2, CountingEnv)
    env.rollout(3)
    del env
    assert not leftovers.workers()
    assert leftovers.holdings() == before


@pytest.mark.exhaustive
def test_envs_are_closed_when_a_script_ends():
    script = (
        "from rollstream.envs import ParallelEnv\n"
        "from rollstream.testing import CountingEnv\n"
        "class Loud(CountingEnv):\n"
        "    def close(self): print('closed')\n"
        "env = ParallelEnv(2, Loud, num_processes=1)\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr, result.returncode) == ("closed\n" * 2, "", 0)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: SerialEnv(0, CountingEnv), "num_workers"),
        (lambda: SerialEnv(3, [CountingEnv] * 2), "list in create_env_fn"),
        (lambda: SerialEnv(2, CountingEnv, [{}]), "list in create_env_kwargs"),
        (lambda: SerialEnv(2, object), "num_envs"),
        (lambda: ParallelEnv(2, CountingEnv()), "Pass a factory"),
        (lambda: ParallelEnv(2, CountingEnv, num_processes=3), "num_processes"),
        (lambda: ParallelEnv(2, CountingEnv, step_timeout=0), "step_timeout"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
