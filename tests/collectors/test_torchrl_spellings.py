"""TorchRL's ways to build, read, run and end a collector."""

import inspect
import math
import threading
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import nn

from rollstream import Collector, split_trajectories
from rollstream.collectors.torchrl_options import REMEDIES, SAME_AS_DEFAULT, translate
from rollstream.testing import CountingEnv
from tests.support import leftovers
from tests.support.collectors import (
    Async,
    MultiAsync,
    MultiSync,
    Sync,
    assert_counting,
    assert_same,
    make,
    over,
    take,
)


class Batches(list):
    extend = list.append


def first(**options):
    with make(Sync, CountingEnv, steps=7, seed=0, **options) as collector:
        return collector.next()


def test_torchrls_defaults_are_all_taken_and_its_other_values_have_remedies():
    from torchrl import collectors

    ours = inspect.signature(MultiSync).parameters.keys()
    assert not ours & REMEDIES.keys()
    for kind in (collectors.Collector, collectors.MultiSyncCollector):
        theirs = inspect.signature(kind.__init__).parameters.values()
        defaults = {p.name: p.default for p in theirs if p.default is not p.empty}
        assert translate(defaults, in_process=False).keys() <= ours
        assert defaults.keys() - ours - REMEDIES.keys() <= {
            *("use_buffers", "auto_register_policy_transforms", "traj_format", "compact_obs")
        }
        if kind is collectors.Collector:
            assert_same(first(**{**defaults, "policy": None}), first())


def test_values_that_change_nothing():
    expected = first()
    further = {"backend": (None, "direct"), "extend_buffer": (True, False)}
    for name, values in {**SAME_AS_DEFAULT, **further}.items():
        for value in values:
            assert_same(first(**{name: value}), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extend_buffer": False, "replay_buffer": Batches()}, "extended with each batch"),
        ({"track_traj_ids": False}, "always stored"),
        ({"replay_write_mode": "trajectory"}, "trajs_per_batch"),
        ({"use_buffers": "yes"}, "use_buffers must be True, False or None"),
        ({"total_frames": -math.inf}, "total_frames"),
        ({"compile_policy": {"backend": "eager"}}, r"\['backend'\] would be ignored"),
        ({"compile_policy": {"mode": "max-autotune"}}, r"\['mode'\] must be"),
        ({"cudagraph_policy": {"warmup": 3}, "policy": nn.Linear(3, 1)}, "on a CUDA device"),
        ({"traj_format": "cat"}, "without trajs_per_batch"),
        ({"traj_format": "flat"}, "traj_format must be"),
        ({"compact_obs": True, "postproc": 3}, "postproc must be"),
        ({"sync": True}, "Choose the class"),
        ({"num_collectors": 0}, "num_collectors must be"),
        ({"num_collectors": 2, "sync": "yes"}, "sync must be"),
        ({"num_collectors": 2, "num_workers": 3}, "only one"),
        ({"num_collectors": 2, "backend": "direct"}, "has no workers"),
        ({"backend": "rpc"}, "backend must be 'process' or 'ray'"),
    ],
)
def test_what_would_be_ignored_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Collector(CountingEnv, frames_per_batch=4, **options)


@pytest.mark.parametrize("arguments", [{}, {"mode": "default", "fullgraph": True, "warmup": 1}])
def test_a_dict_turns_compiling_on(arguments):
    assert translate({"compile_policy": arguments}, in_process=True) == {"compile_policy": True}


@pytest.mark.parametrize(
    ("env", "options", "kind", "shape"),
    [
        (CountingEnv, {"num_collectors": 2, "sync": True}, MultiSync, (2, 3)),
        (CountingEnv, {"num_collectors": 2}, MultiAsync, (6,)),
        ([CountingEnv] * 2, {"backend": "process", "sync": True}, MultiSync, (2, 3)),
    ],
)
def test_collector_chooses_a_class_with_workers(env, options, kind, shape):
    with Collector(create_env_fn=env, frames_per_batch=6, **options) as collector:
        assert type(collector) is kind and len(collector.worker_pids) == 2
        batch = collector.next()
    assert batch.shape == shape
    assert_counting(batch)


def test_collector_is_still_the_sync_class_and_subclasses_keep_their_own_names():
    class Mine(Collector):
        def __init__(self, num_collectors):
            self.total_frames, self.replay_buffer = 5, "mine"
            super().__init__(CountingEnv, num_envs=num_collectors, frames_per_batch=6)

    assert Collector is Sync
    with Mine(num_collectors=3) as collector:
        assert collector.next().shape == (3, 2)
        assert (collector.total_frames, collector.replay_buffer) == (5, "mine")


@over(Sync, Async)
def test_settings_can_be_read(kind):
    buffer = Batches()
    options = dict(steps=3, batches=2, init_random_frames=4, replay_buffer=buffer)
    with make(kind, CountingEnv, **options) as c:
        c.update_policy_weights_()
        assert (c.total_frames, c.frames_per_batch, c.init_random_frames) == (12, 6, 4)
        assert c.policy_version == 1 and c.replay_buffer is buffer
        assert c.getattr_rb("extend") == buffer.extend and c.getattr_env("length") == 5
        with pytest.warns(UserWarning, match="total_frames does not change"):
            c.total_frames = 100
        assert len(c) == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda new: {"policy": new}, None),
        (lambda new: {"policy_or_weights": new, "model_id": "policy", "worker_ids": None}, None),
        (lambda new: {"weights_dict": {"policy": TensorDict.from_module(new)}}, None),
        (lambda new: {"weights_dict": {"policy": new, "postproc": new}}, "not those of 'postproc'"),
        (lambda new: {"weights": new, "model_id": "critic"}, "not those of 'critic'"),
        (lambda new: {"weights": new, "worker_ids": 0}, "Leave worker_ids out"),
        (lambda new: {"weights": new, "policy": new}, "only one"),
        (lambda new: {"wieghts": new}, "no argument 'wieghts'"),
    ],
)
def test_keywords_for_weights(keywords, message):
    new = Telling()
    new.weight.data += 7
    with make(Sync, CountingEnv, Telling(), steps=1) as collector:
        if message is None:
            collector.update_policy_weights_(**keywords(new))
        else:
            with pytest.raises((TypeError, ValueError), match=message):
                collector.update_policy_weights_(**keywords(new))
        assert collector.next()["facts"][..., 0].unique().tolist() == [0 if message else 7]


def test_torchrls_version_counter_agrees_with_the_rows():
    from torchrl.envs.llm.transforms import PolicyVersion

    counter, resumed = PolicyVersion(), PolicyVersion()
    with make(Sync, CountingEnv, steps=1, track_policy_version=counter) as collector:
        collector.update_policy_weights_()
        collector.increment_version()
        assert collector.next()["next", "policy_version"].unique().tolist() == [2]
    with make(Sync, CountingEnv, steps=1, track_policy_version=resumed) as second:
        second.load_state_dict(collector.state_dict())
    assert counter.version == resumed.version == 2
    with pytest.raises(ValueError, match="updates from 0"):
        first(track_policy_version=PolicyVersion("uuid"))


def test_torchrls_trainer_configurations_know_a_collector():
    from torchrl.collectors import BaseCollector

    with make(Sync, CountingEnv, steps=1) as collector:
        assert isinstance(collector, BaseCollector)


def test_waiting_for_the_buffer_ends_when_the_thread_fails():
    options = dict(replay_buffer=Batches(), postproc=lambda batch: 1 / 0)
    with make(Sync, CountingEnv, steps=1, **options) as collector:
        collector.start()
        with pytest.raises(ZeroDivisionError):
            leftovers.wait_until(lambda: not collector.getattr_rb("extend"))


def test_unset_settings_read_as_in_torchrl():
    with make(Sync, CountingEnv, steps=1, init_random_frames=-1) as c:
        assert (c.total_frames, c.init_random_frames, c.replay_buffer) == (math.inf, 0, None)


def test_traj_format_cat_joins_whole_episodes_before_postproc():
    lengths = iter([3, 2])
    shapes = []
    options = dict(trajs_per_batch=2, traj_format="cat", postproc=lambda b: shapes.append(b.shape))
    with make(Sync, lambda: CountingEnv(next(lengths)), steps=2, **options) as collector:
        batch = collector.next()
    assert batch["observation"][:, 0].tolist() == [0, 1, 2, 0, 1]
    assert shapes == [(5,)] and batch.names == ["time"] and ("collector", "mask") not in batch


def test_compact_obs_drops_only_the_next_observation():
    assert_same(first(compact_obs=True), first().exclude(("next", "observation")))


@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_storage_of_two_dimensions_gets_a_row_for_each_env(num_envs):
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    buffer = ReplayBuffer(storage=LazyTensorStorage(64, ndim=2))
    build = partial(Sync, CountingEnv, num_envs=num_envs, frames_per_batch=6, seed=0)
    with build(replay_buffer=buffer) as feeding, build() as plain:
        take(feeding, 2)
        assert_same(buffer[:], torch.cat(take(plain, 2), -1).reshape(num_envs or 1, -1))
    with pytest.raises(ValueError, match="flat storage"):
        build(replay_buffer=buffer, split_trajs=True)
    with build(replay_buffer=buffer, postproc=split_trajectories, frames_per_batch=14) as padding:
        with pytest.raises(ValueError, match="flat storage"):
            padding.next()


class Closing(CountingEnv):
    closed, fails = False, False

    def close(self):
        self.closed = True
        if self.fails:
            raise OSError("stuck")


@pytest.mark.parametrize("verb", ["shutdown", "async_shutdown"])
@pytest.mark.parametrize("close_env", [True, False])
def test_ways_to_end(verb, close_env):
    collector = Collector(Closing, frames_per_batch=2)
    getattr(collector, verb)(timeout=5, close_env=close_env)
    assert collector.env.closed == close_env
    with pytest.raises(RuntimeError, match="shut down"):
        collector.next()


def test_raise_on_error_false_warns():
    collector = Collector(Closing, frames_per_batch=2)
    collector.env.fails = True
    with pytest.warns(RuntimeWarning, match="stuck"):
        collector.shutdown(raise_on_error=False)


def test_a_worker_is_killed_after_the_timeout_and_cannot_leave_its_envs_open():
    class Slow(CountingEnv):
        def close(self):
            threading.Event().wait()

    collector = make(Async, Slow, steps=1)
    (pid,) = collector.worker_pids
    with pytest.raises(ValueError, match="envs end with them"):
        collector.shutdown(close_env=False)
    assert_counting(collector.next())
    with pytest.warns(RuntimeWarning, match="within 0 seconds"):
        collector.shutdown(timeout=0)
    assert not leftovers.is_alive(pid)


class Telling(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, observation):
        facts = [self.weight.item(), self.training, interaction_type() is InteractionType.RANDOM]
        rows = len(observation)
        return {"action": torch.zeros(rows).long(), "facts": torch.tensor([facts] * rows)}


def test_start_in_this_process_shares_only_the_weights_with_the_learner():
    buffer, policy = Batches(), Telling()
    with make(Sync, CountingEnv, policy, steps=3, seed=0, replay_buffer=buffer) as collector:
        collector.next()
        rng_state = torch.get_rng_state()
        collector.start()
        with set_interaction_type("deterministic"), torch.no_grad():
            policy.weight += 7
            while not (buffer[-1]["facts"][..., 0] == 7).all():
                assert policy.training and interaction_type() is InteractionType.DETERMINISTIC
                assert torch.equal(torch.get_rng_state(), rng_state)
        assert collector.policy is policy
    rows = torch.cat([batch.reshape(2, 3) for batch in buffer], 1)
    assert rows["facts"][..., 1:].reshape(-1, 2).unique(dim=0).tolist() == [[0, 1]]
    assert rows["observation"][0, :, 0].tolist() == [t % 5 for t in range(rows.shape[1])]


@over(Sync, Async)
def test_pause_keeps_the_buffer_and_the_state_in_step(kind):
    buffer = Batches()
    with make(kind, CountingEnv, steps=1, replay_buffer=buffer) as collector:
        collector.start()
        count = 0
        for _ in range(3):
            leftovers.wait_until(lambda count=count: len(buffer) > count)
            with collector.pause():
                count = len(buffer)
                collector.state_dict()
                assert collector.stats()["batches"] == count == len(buffer)
        with collector.pause():
            collector.async_shutdown()
    assert "rollstream-collector" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("key", "options"),
    [
        (("run", "traj_ids"), {"prefix": "run"}),
        (("run", "episode"), {"trajectory_key": ("run", "episode")}),
        (("next", "over"), {"done_key": "over", "prefix": "run"}),
    ],
)
def test_split_trajectories_takes_other_keys(key, options):
    marks = torch.tensor([[False], [True], [False]] if key[0] == "next" else [4, 4, 9])
    padded = split_trajectories(TensorDict({key: marks, "x": [1, 2, 3]}, [3]), **options)
    assert padded["x"].tolist() == [[1, 2], [3, 0]]
    assert padded["run", "mask"].tolist() == [[True, True], [True, False]]
    assert_same(split_trajectories(padded, **options), padded)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_split_trajectories_as_nested():
    nested = split_trajectories(first(), as_nested=True)
    steps = [each[:, 0].tolist() for each in nested["next", "observation"].unbind()]
    assert steps == [[1, 2, 3, 4, 5], [1, 2]] * 2
