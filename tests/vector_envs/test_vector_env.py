"""`VectorEnv` returns what Gymnasium's `SyncVectorEnv` returns."""

import multiprocessing
import os
import random
import signal
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from rollstream import SyncDataCollector, VectorEnv, WorkerDied, WorkerError, WorkerTimeout
from rollstream.testing import CountingEnv, FailingEnv, check_batch
from tests.vector_envs.envs import SPACES, Arbitrary, assert_equivalent

modes = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)
NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
ZEROS = np.zeros(4, np.int64)


def walk_together(ours, theirs, rng, steps):
    """Makes the same random calls on both, and compares all that they return."""

    def both(method, *args, options=None, **kwargs):
        results = [
            getattr(envs, method)(
                *args, **kwargs, **({"options": dict(options)} if options else {})
            )
            for envs in (ours, theirs)
        ]
        assert_equivalent(*results)
        return results[0]

    count = theirs.num_envs
    theirs.action_space.seed(int(rng.integers(1000)))
    both("reset", seed=int(rng.integers(1000)))
    for _ in range(steps):
        actions = theirs.action_space.sample()
        if isinstance(actions, np.ndarray) and rng.random() < 0.3:
            actions = actions.astype(np.float64) if rng.random() < 0.5 else actions.tolist()
        _, _, terminated, truncated, _ = both("step", actions)
        mask = rng.random(count) < 0.03
        if theirs.metadata["autoreset_mode"] == DISABLED:
            mask |= terminated | truncated
        if mask.any():
            both("reset", options={"reset_mask": mask, "note": 1})
        if rng.random() < 0.03:
            both(
                "reset",
                seed=[int(seed) if seed % 2 else None for seed in rng.integers(99, size=count)],
            )
        if rng.random() < 0.03:
            both("set_attr", "level", rng.integers(9, size=count).tolist())
            both("call", "add", 2, times=3)
            both("get_attr", "level")


@pytest.mark.parametrize(
    "seed",
    [*range(len(SPACES)), *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(10, 150))],
)
def test_random_calls_give_what_sync_vector_env_gives(seed):
    rng, names = np.random.default_rng(seed), list(SPACES)
    make = partial(Arbitrary, names[seed % len(names)], names[(3 * seed + seed // 10) % len(names)])
    fns, mode = [make] * int(rng.integers(1, 8)), list(AutoresetMode)[seed % 3]
    options = dict(num_workers=int(rng.integers(1, 4)), shared_memory=seed % 7 != 6)
    theirs = SyncVectorEnv(fns, autoreset_mode=mode)
    with VectorEnv(fns, autoreset_mode=mode, **options) as ours:
        for name in ("observation_space", "action_space", "single_action_space", "metadata"):
            assert getattr(ours, name) == getattr(theirs, name)
        walk_together(ours, theirs, rng, 150)


def test_gymnasiums_wrappers_work_on_it():
    def wrap(envs):
        return wrappers.DictInfoToList(
            wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))
        )

    fns = [partial(gymnasium.make, "InvertedPendulum-v5")] * 3
    theirs = wrap(SyncVectorEnv(fns))
    with VectorEnv(fns, num_workers=2) as envs:
        ours = wrap(counted := wrappers.RecordEpisodeStatistics(envs))
        assert_equivalent(ours.reset(seed=0), theirs.reset(seed=0))
        for actions in np.random.default_rng(0).uniform(-3, 3, (60, 3, 1)).astype(np.float32):
            found, expected = ours.step(actions), theirs.step(actions)
            for info in found[4]:
                info.pop("episode", None)
            assert_equivalent(found, expected)
    assert len(counted.length_queue) > 3


@pytest.mark.parametrize("mode", [NEXT, SAME])
@pytest.mark.parametrize("observed", ["dict", "text"])
def test_each_env_has_the_same_story_whichever_are_served_first(mode, observed):
    rng, make = np.random.default_rng(0), partial(Arbitrary, observed)
    alone = [SyncVectorEnv([make], autoreset_mode=mode) for _ in range(7)]
    expected = {}
    for index, env in enumerate(alone):
        observation, info = env.reset(seed=5 + index)
        expected[index] = observation, np.zeros(1), *np.zeros((2, 1), bool), info
    served = np.zeros(7, int)
    with VectorEnv([make] * 7, autoreset_mode=mode, num_workers=2, batch_size=3) as envs:
        envs.async_reset(seed=5)
        while served.min() < 40:
            observations, rewards, terminated, truncated, infos = envs.recv()
            ids, actions = infos["env_id"], rng.integers(-2, 3, 3)
            rows = gymnasium.vector.utils.iterate(envs.observation_space, observations)
            for row, (index, observation) in enumerate(zip(ids, rows, strict=False)):
                seen, reward, ended, cut, info = expected[index]
                first = next(iter(gymnasium.vector.utils.iterate(alone[0].observation_space, seen)))
                assert_equivalent(observation, first)
                assert (rewards[row], terminated[row], truncated[row]) == (reward, ended, cut)
                for key in ("x", "final_obs"):
                    assert (key in infos and infos[f"_{key}"][row]) == (key in info)
                    if key in info:
                        assert_equivalent(infos[key][row], info[key][0])
                expected[index] = alone[index].step(actions[row : row + 1])
            served[ids] += 1
            envs.send(actions, ids)
        assert envs.get_attr("level") == (0,) * 7
        assert len(envs.recv()[1]) == 3
        assert_equivalent(envs.reset(seed=1), SyncVectorEnv([make] * 7).reset(seed=1))


class Gated(CountingEnv):
    def __init__(self, gate=None):
        super().__init__()
        self.gate = gate

    def step(self, action):
        while self.gate and not self.gate.exists():
            time.sleep(0.005)
        return super().step(action)


def test_a_slow_env_holds_up_no_other(tmp_path):
    fns = [partial(Gated, tmp_path / "open"), Gated]
    with VectorEnv(fns, num_workers=2, batch_size=1) as envs:
        envs.async_reset()
        served = []
        while served.count(0) < 1 or served.count(1) < 20:
            served += (ids := envs.recv()[4]["env_id"]).tolist()
            envs.send(ZEROS[:1], ids)
        assert served.count(0) == 1
        (tmp_path / "open").touch()
        while (ids := envs.recv()[4]["env_id"]) != 0:
            envs.send(ZEROS[:1], ids)


def test_more_calls_than_a_socket_holds_do_not_hang():
    count = 1500
    actions = np.zeros(count, np.int64)
    with VectorEnv([CountingEnv] * count, num_workers=1, batch_size=1, max_restarts=1) as envs:
        envs.reset()
        assert envs.step(actions)[0][:, 0].tolist() == [1] * count
        envs.set_attr("length", 7)
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Restarting worker 0"):
            assert envs.step(actions)[3].all()
        assert envs.step(actions)[0].tolist() == [[0, 0, 7]] * count


def test_calls_out_of_order_are_refused_and_harm_nothing(tmp_path):
    with VectorEnv([partial(Gated, tmp_path / "open")] * 4, num_workers=2, batch_size=3) as envs:
        for call in (envs.step_wait, envs.reset_wait, envs.call_wait, envs.recv):
            with pytest.raises(error.NoAsyncCallError):
                call()
        envs.reset()
        with pytest.raises(ValueError, match="3 actions for 4 envs"):
            envs.step(ZEROS[:3])
        with pytest.raises(AttributeError, match="absent"):
            envs.get_attr("absent")
        envs.step_async(ZEROS)
        for call in (envs.reset, partial(envs.step, ZEROS), partial(envs.get_attr, "gate")):
            with pytest.raises(error.AlreadyPendingCallError, match=r"step_wait\(\)"):
                call()
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.01)
        (tmp_path / "open").touch()
        assert envs.step_wait()[0][:, 0].tolist() == [1] * 4
        envs.async_reset()
        ids = envs.recv()[4]["env_id"]
        with pytest.raises(RuntimeError, match="wait for ever"):
            envs.recv()
        with pytest.raises(ValueError, match="each env once"):
            envs.send(ZEROS[:2], ids[[0, 0]])
        for wrong in ([True, False], ids[0], ids[:2, None], ids[:2] / 1):
            with pytest.raises(TypeError, match=r"env_ids must be .* indices"):
                envs.send([0, 0], wrong)
        for reset in (envs.reset, envs.async_reset):
            with pytest.raises(ValueError, match="1 seeds for 4 envs"):
                reset(seed=[0])
            with pytest.raises(TypeError, match="options cannot be sent"):
                reset(options={"levels": (level for level in ())})
        envs.send(ZEROS[:3], ids)
        assert len(envs.recv()[1]) == 3
    with pytest.raises(error.ClosedEnvironmentError):
        envs.reset()


def test_an_ended_env_is_not_stepped_without_auto_reset():
    with VectorEnv([CountingEnv, partial(CountingEnv, 1)], autoreset_mode=DISABLED) as envs:
        envs.reset()
        envs.step(ZEROS[:2])
        with pytest.raises(AssertionError, match=r"envs \[1\] have ended"):
            envs.step(ZEROS[:2])
        assert envs.reset(options={"reset_mask": np.array([False, True])})[0][:, 0].tolist() == [
            1,
            0,
        ]


class OneArray(CountingEnv):
    def reset(self, **options):
        self.held = getattr(self, "held", np.zeros(3, np.float32))
        self.held[:], info = super().reset(**options)
        return self.held, info

    def step(self, action):
        self.held[:], *rest = super().step(action)
        return self.held, *rest


def test_a_reset_does_not_overwrite_the_final_observation():
    with VectorEnv([partial(OneArray, 1)], autoreset_mode=SAME) as envs:
        envs.reset()
        observations, *_, infos = envs.step(ZEROS[:1])
    assert (observations[0, 0], infos["final_obs"][0][0]) == (0, 1)


class TakesOption(CountingEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"level": options.pop("level", 0)}


def test_each_env_gets_its_own_options():
    with VectorEnv([TakesOption] * 4, num_workers=2) as envs:
        assert envs.reset(options={"level": 3})[1]["level"].tolist() == [3] * 4


class Misshapen(CountingEnv):
    def step(self, action):
        return np.float32(1), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (partial(FailingEnv, "raise"), WorkerError, "Worker 1 raised(.|\n)*Traceback"),
        (partial(FailingEnv, "segfault"), WorkerDied, "SIGSEGV"),
        (partial(FailingEnv, "freeze"), WorkerTimeout, "step_timeout(.|\n)*in step"),
        (Misshapen, WorkerError, r"Env 1's observation is float32\[\], but its space"),
    ],
)
def test_a_fault_is_raised_and_closes_the_env(make, kind, message):
    timeout = 1 if kind is WorkerTimeout else 300
    envs = VectorEnv([CountingEnv, make], num_workers=2, batch_size=1, step_timeout=timeout)
    envs.async_reset()
    with pytest.raises(kind, match=message):
        while True:  # the healthy env keeps answering meanwhile
            envs.send(ZEROS[:1], envs.recv()[4]["env_id"])
    with pytest.raises(error.ClosedEnvironmentError):
        envs.recv()


@modes
@pytest.mark.parametrize("shared_memory", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_replaced_workers_episodes_come_back_truncated(mode, shared_memory):
    options = dict(autoreset_mode=mode, shared_memory=shared_memory, num_workers=2, max_restarts=1)
    with VectorEnv([CountingEnv] * 4, **options) as envs:
        envs.reset()
        envs.set_attr("length", 7)
        before = envs.step(ZEROS + 1)[0]
        os.kill(envs.worker_pids[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Restarting worker 1"):
            observations, rewards, terminated, truncated, infos = envs.step(ZEROS)
        assert truncated.tolist() == [False, False, True, True] and not terminated.any()
        assert rewards.tolist() == [1, 1, 0, 0]
        assert infos["restarted"].tolist() == truncated.tolist()
        last = np.stack(infos["final_obs"][2:]) if mode == SAME else observations[2:]
        assert_equivalent(last, before[2:])
        if mode == NEXT:
            observations = envs.step(ZEROS)[0]
        elif mode == DISABLED:
            observations = envs.reset(options={"reset_mask": truncated})[0]
        assert observations[2:].tolist() == [[0, 0, 7]] * 2
        assert envs.step(ZEROS)[0][2:, 0].tolist() == [1, 1]
        os.kill(envs.worker_pids[1], signal.SIGKILL)
        with pytest.raises(WorkerDied):
            envs.step(ZEROS)


@pytest.mark.parametrize("length", [1, 5], ids=["ended", "lost"])
def test_a_replacement_has_been_reset_when_it_is_called(length):
    def make():
        return gymnasium.wrappers.OrderEnforcing(CountingEnv(length))

    with VectorEnv([make], max_restarts=1) as envs:
        envs.reset()
        envs.step(ZEROS[:1])
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Restarting worker 0"):
            assert envs.get_attr("has_reset") == (True,)
        observations, _, _, truncated, _ = envs.step(ZEROS[:1])
    assert (observations[0, 0], truncated[0]) == ((0, False) if length == 1 else (1, True))


@pytest.mark.filterwarnings("ignore:Restarting")
def test_no_row_is_wrong_while_workers_are_killed_at_random():
    rng, last, restarts = random.Random(0), {}, 0
    with VectorEnv([CountingEnv] * 8, num_workers=2, batch_size=3, max_restarts=99) as envs:
        envs.async_reset()
        for step in range(1, 600):
            observations, _, terminated, truncated, infos = envs.recv()
            for row, index in enumerate(infos["env_id"].tolist()):
                restarted = "restarted" in infos and infos["restarted"][row]
                assert restarted == truncated[row]
                restarts += restarted
                count = last[index] + (not restarted) if last.get(index) is not None else 0
                assert observations[row, 0] == count
                last[index] = None if terminated[row] or truncated[row] else count
            envs.send(ZEROS[:3], infos["env_id"])
            if step % 100 == 0:
                os.kill(rng.choice(envs.worker_pids), signal.SIGKILL)
                envs.get_attr("length")
    assert restarts > 0


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
def test_a_fork_is_refused_and_ctrl_c_closes_it():
    class Interrupting(list):
        def __iter__(self):
            raise KeyboardInterrupt

    with VectorEnv([CountingEnv] * 4, num_workers=2) as envs:
        envs.reset()
        if (pid := os.fork()) == 0:
            try:
                envs.step(ZEROS + 1)
            except RuntimeError as refusal:
                envs.close()
                os._exit("fork" not in str(refusal))
            os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        assert envs.step(ZEROS)[0][:, :2].tolist() == [[1, 0]] * 4
        with pytest.raises(KeyboardInterrupt):
            envs.step(Interrupting())
        with pytest.raises(error.ClosedEnvironmentError, match="Ctrl-C"):
            envs.step(ZEROS)


@pytest.mark.filterwarnings("error")
def test_terminate_ends_busy_and_idle_workers_without_a_warning(tmp_path):
    envs = VectorEnv([partial(Gated, tmp_path / "never"), Gated], num_workers=2)
    envs.reset()
    envs.step_async(ZEROS[:2])
    envs.close(terminate=True)
    for pid in envs.worker_pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_class_that_comes_back_from_a_worker_is_not_overwritten():
    scale = [1]

    class Score:
        def value(self):
            return scale[0]

    class Scored(CountingEnv):
        def reset(self, **options):
            self.score = Score()
            return super().reset(**options)[0], {"score": self.score}

    with VectorEnv([Scored]) as envs:
        found = envs.reset()[1]["score"][0], envs.get_attr("score")[0]
    scale[0] = 2
    assert [(type(each), each.value()) for each in found] == [(Score, 2)] * 2


def bounded(high):
    env = Arbitrary()
    env.observation_space = spaces.Box(0, high, (3,))
    return env


def test_options_are_gymnasiums():
    fns, state = [partial(bounded, 1), partial(bounded, 2)], random.getstate()
    with VectorEnv(
        fns, True, False, "spawn", observation_mode="different", max_concurrency=1
    ) as envs:
        assert envs.observation_space == SyncVectorEnv(fns, True, "different").observation_space
        assert len(envs.worker_pids) == 1
        assert np.shares_memory(envs.reset(seed=3)[0], envs.step(ZEROS[:2])[0])
        assert envs.np_random_seed == (3, 4)
    assert random.getstate() == state
    for given, options, kind, message in [
        (fns, {}, RuntimeError, "Env 1's observation space.*observation_mode='different'"),
        ([Arbitrary, partial(Arbitrary, acted="box")], {}, RuntimeError, "Env 1's action space"),
        (fns, {"worker": print}, ValueError, "wrapper"),
        (fns, {"batch_size": 3}, ValueError, "more than the 2 envs"),
        ([Arbitrary()], {}, TypeError, "functions that make envs"),
        ([partial(Arbitrary, threading.Lock())], {}, TypeError, r"env_fns\[i\] .* \(a lock\)"),
        ([dict], {}, WorkerError, "must make Gymnasium envs"),
    ]:
        with pytest.raises(kind, match=message):
            VectorEnv(given, **options)


def test_a_collector_takes_it():
    with VectorEnv([CountingEnv] * 3, num_workers=2) as envs:
        with SyncDataCollector(envs, frames_per_batch=36) as collector:
            check_batch(batch := collector.next())
    assert batch["observation"][..., 0].tolist() == [[0, 1, 2, 3, 4] * 2 + [0, 1]] * 3
