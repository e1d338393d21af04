"""Each env learns which one it is, from `env_index` or from its own entry of a list."""

import functools
import os
import signal
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest

from rollstream import VectorEnv, evaluate
from rollstream.envs import ParallelEnv, SerialEnv, spaces
from tests.support.collectors import Async, MultiAsync, MultiSync, Sync
from tests.support.ports import PortEnv, free_ports


@pytest.fixture
def ports():
    with free_ports(6) as found:
        yield found


def on(ports):
    return lambda env_index: PortEnv(ports[env_index])


def by_hand(port, steps):
    env = PortEnv(port)
    rows, (observation, _) = [], env.reset()
    for _ in range(steps):
        rows.append(observation.tolist())
        observation, _, terminated, _, _ = env.step(env.action_space.sample())
        if terminated:
            observation, _ = env.reset()
    env.close()
    return rows


@pytest.mark.parametrize("form", ["env_index", "factories", "keywords"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Sync, {}),
        (MultiSync, {"num_workers": 2}),
        pytest.param(MultiSync, {"num_workers": 4}, marks=pytest.mark.exhaustive),
        pytest.param(MultiAsync, {"num_workers": 2}, marks=pytest.mark.exhaustive),
        pytest.param(Async, {}, marks=pytest.mark.exhaustive),
    ],
)
def test_each_env_has_its_own_port(kind, options, form, ports):
    expected = [by_hand(port, 6) for port in ports]
    env, more = {
        "env_index": (on(ports), {"num_envs": 6}),
        "factories": ([partial(PortEnv, port) for port in ports], {}),
        "keywords": (PortEnv, {"create_env_kwargs": [{"port": port} for port in ports]}),
    }[form]
    rows = 3 if kind is MultiAsync else 6
    with kind(env, frames_per_batch=rows * 6, track_env_index=True, **options, **more) as collector:
        batch = collector.next()
        assert collector.get_attr("port") == ports
    assert batch.shape == (rows, 6)
    indices = batch["collector", "env_index"][:, 0]
    assert batch["observation"].tolist() == [expected[index] for index in indices]


def test_a_replacement_takes_the_same_ports(ports):
    options = dict(num_workers=2, num_envs=5, frames_per_batch=5, max_restarts=1)
    with MultiSync(on(ports), **options) as collector:
        os.kill(collector.worker_pids[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning):
            batch = collector.next()
        assert collector.stats()["restarts"] == 1
    assert batch["observation"][:, 0, 0].tolist() == ports[:5]


def test_a_list_as_long_as_the_workers_still_has_one_entry_for_each_worker(ports):
    factories = [on(ports), on(ports[::-1][:3] * 2)]
    with MultiSync(factories, num_envs=4, frames_per_batch=4) as collector:
        assert collector.get_attr("port") == [ports[0], ports[1], ports[3], ports[5]]
    with Sync(PortEnv, create_env_kwargs=[{"port": ports[0]}], frames_per_batch=2) as collector:
        assert collector.next().shape == (2,)


class Indexed(gymnasium.Wrapper):
    def __init__(self, env_index):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.given = env_index


def passing_on(function):
    return functools.wraps(function)(lambda **given: function(**given))


def filling_in(function):
    return functools.wraps(function)(lambda: function(7))


@pytest.mark.parametrize(
    ("factory", "keywords", "expected"),
    [
        (Indexed, None, [0, 1]),
        (partial(lambda first, *, env_index: Indexed(first + env_index), 5), None, [5, 6]),
        (passing_on(lambda env_index: Indexed(env_index)), None, [0, 1]),
        ("Indexed-v0", None, [0, 1]),
        ("Indexed-v0", {"env_index": 7}, [7, 7]),
        (Indexed, {"env_index": 7}, [7, 7]),
        (partial(Indexed, env_index=7), None, [7, 7]),
        (partial(Indexed, 7), None, [7, 7]),
        (lambda env_index=7: Indexed(env_index), None, [7, 7]),
        (lambda **given: Indexed(given.get("env_index", 7)), None, [7, 7]),
        (filling_in(lambda env_index: Indexed(env_index)), None, [7, 7]),
    ],
)
def test_only_a_parameter_that_nothing_fills_gets_the_index(factory, keywords, expected):
    gymnasium.register("Indexed-v0", lambda env_index: Indexed(env_index))
    try:
        with Sync(factory, create_env_kwargs=keywords, num_envs=2, frames_per_batch=2) as collector:
            assert collector.get_attr("given") == expected
    finally:
        del gymnasium.registry["Indexed-v0"]


def test_batched_envs_number_their_sub_envs(ports):
    for kind in (SerialEnv, partial(ParallelEnv, num_processes=2)):
        with kind(3, on(ports)) as env:
            assert env.get_attr("port") == ports[:3]
        with Sync(partial(kind, 3, on(ports)), num_envs=2, frames_per_batch=6) as collector:
            assert collector.next()["observation"][:, 0, 0].tolist() == ports

    def three(env_index):
        return SerialEnv(3, on(ports[3 * env_index :]))

    with Sync(three, num_envs=2, frames_per_batch=6) as collector:
        assert collector.get_attr("port") == ports


def test_a_vector_env_keeps_its_ports_through_a_restart(ports):
    envs = VectorEnv([on(ports)] * 3, num_workers=2, max_restarts=1)
    try:
        assert envs.reset()[0][:, 0].tolist() == ports[:3]
        os.kill(envs.worker_pids[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning):
            envs.step(np.zeros((3, 1), np.float32))
        assert list(envs.get_attr("port")) == ports[:3]
    finally:
        envs.close()


def test_spaces_and_evaluate_give_the_index(ports):
    assert spaces(on(ports))[0].shape == (2,)
    result = evaluate(on(ports), episodes=3, num_envs=3, render=True)
    assert result.returns.tolist() == [PortEnv.LENGTH * port for port in ports[:3]]
    assert [video[0, 0, 0, 0] for video in result.frames] == [port % 256 for port in ports[:3]]


def test_built_envs_in_a_list_are_used_and_left_open(ports):
    envs = [PortEnv(port) for port in ports[:2]]
    with Sync(envs, frames_per_batch=2) as collector:
        assert collector.env == envs
    for env in envs:
        assert env.reset()[0][0] == env.port
        env.close()


ONE, LOCK = Indexed(0), threading.Lock()


@pytest.mark.parametrize(
    ("kind", "env", "options", "message"),
    [
        (Sync, [Indexed] * 2, {"num_envs": 4}, "envs is 2 for the list.*leave num_envs out"),
        (Sync, [Indexed] * 2, {"create_env_kwargs": [{}] * 3}, "3 for the list in create_env_kw"),
        (Sync, [ONE, ONE], {}, "different objects"),
        (Sync, [ONE, Indexed], {}, "mixed with factories"),
        (Sync, [Indexed, 3], {}, "create_env_fn must be"),
        (MultiSync, [Indexed] * 4, {"num_workers": 2, "cat_results": 0}, "cat_results has no"),
        (MultiAsync, [Indexed] * 3, {"num_workers": 2}, "equal shares"),
        (Async, [Indexed, lambda lock=LOCK: 0], {}, r"because create_env_fn -> .*\(a lock\)"),
    ],
)
def test_bad_lists(kind, env, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(env, frames_per_batch=12, **options)
