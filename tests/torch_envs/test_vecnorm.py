"""Statistics that an EnvCreator shares. With no decay, their count is every call in any worker."""

import os
import signal

import pytest
import torch
from torchrl import envs

from rollstream import WorkerError
from rollstream.envs import spaces
from rollstream.envs.factory import EnvFactory
from tests.support.collectors import MultiSync, Sync, make
from tests.torch_envs.ticker import Ticker

pytestmark = pytest.mark.filterwarnings("ignore:.*VecNorm(V2`| wasn't| transform)")


def normalised(norm, used=False):
    env = envs.TransformedEnv(
        Ticker(length=1000), getattr(envs, norm)(in_keys=["observation"], decay=1.0)
    )
    if used:
        env.reset()
    return env


def counts(tree, name=""):
    if isinstance(tree, dict):
        return [count for key, value in tree.items() for count in counts(value, key)]
    return [int(tree)] if "count" in name and torch.is_tensor(tree) else []


@pytest.mark.parametrize(
    "kind, norm, steps",
    [
        (Sync, "VecNorm", 5),
        (MultiSync, "VecNormV2", 20),
        *(
            pytest.param(kind, norm, 100, marks=pytest.mark.exhaustive)
            for kind in (Sync, MultiSync)
            for norm in ("VecNorm", "VecNormV2")
        ),
    ],
)
def test_all_envs_update_one_set_of_statistics(kind, norm, steps):
    creator = envs.EnvCreator(lambda: normalised(norm))
    (start,) = counts(creator.state_dict())
    calls = steps + 1  # with the reset
    with make(kind, creator, steps=steps, num_envs=4) as collector:
        collector.next()
        state = collector.state_dict()
        assert counts(state) == [start + 4 * calls] * 4
        assert counts(creator.state_dict()) == counts(creator().state_dict()) == [start + 4 * calls]
        collector.next()
        collector.load_state_dict(state)
        collector.next()
        assert counts(collector.state_dict()) == [start + 8 * calls] * 4


@pytest.mark.exhaustive
def test_a_creator_inside_a_function_is_shared_too():
    creator = envs.EnvCreator(lambda: normalised("VecNormV2"))
    (start,) = counts(creator.state_dict())
    with make(MultiSync, lambda: creator(), steps=5) as collector:
        collector.next()
    assert counts(creator.state_dict()) == [start + 2 * 6]


@pytest.mark.exhaustive
def test_a_worker_that_dies_holding_the_lock_blocks_nobody(tmp_path):
    creator = envs.EnvCreator(lambda: normalised("VecNormV2"))

    def make_env(doomed):
        env = creator()
        if doomed and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            env.transform._stateful_update = lambda data: os.kill(os.getpid(), signal.SIGKILL)
        return env

    options = {"create_env_kwargs": [{"doomed": True}, {"doomed": False}], "max_restarts": 1}
    (start,) = counts(creator.state_dict())
    with make(MultiSync, make_env, steps=5, **options) as collector:
        with pytest.warns(RuntimeWarning, match="Restarting worker 0"):
            collector.next()
        assert counts(collector.state_dict()) == [start + 2 * 6] * 2


def test_statistics_that_the_env_does_not_take_up_are_refused():
    creator = envs.EnvCreator(lambda: normalised("VecNorm", used=True))
    with pytest.raises(ValueError, match="did not take the statistics"):
        spaces(EnvFactory(creator).pack().open().make)


@pytest.mark.exhaustive
def test_a_worker_refuses_them_too():
    creator = envs.EnvCreator(lambda: normalised("VecNorm", used=True))
    with pytest.raises(WorkerError, match="did not take the statistics"):
        make(MultiSync, creator, steps=1, num_workers=1)


def test_a_built_env_gives_a_warning_when_it_is_pickled_for_a_worker():
    with pytest.warns(RuntimeWarning, match="each worker gets its own copy"):
        EnvFactory(normalised("VecNormV2", used=True)).pack()


@pytest.mark.exhaustive
@pytest.mark.parametrize("norm", ["VecNorm", "VecNormV2"])
def test_copies_of_a_built_env_get_a_warning(norm):
    env = normalised(norm, used=True)
    with pytest.warns(RuntimeWarning, match="each worker gets its own copy"):
        MultiSync([env], frames_per_batch=2).shutdown()
