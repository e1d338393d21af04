import fcntl
import os
import sys
import tracemalloc
import warnings
from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers.vector import ClipReward, RescaleAction

import rollstream
from rollstream import (
    MultiaSyncDataCollector,
    MultiSyncDataCollector,
    SyncDataCollector,
    aSyncDataCollector,
    seed_generator,
)
from rollstream.datasets import DatasetWriter, summarize
from rollstream.datasets import writer as writer_module
from rollstream.testing import CountingEnv, FailingEnv
from tests.datasets.envs import Sampled, counting, vector
from tests.datasets.support import (
    assert_identical,
    assert_whole,
    load,
    metadata,
    record,
    replay,
    row,
    write_with_minari,
)
from tests.support.leftovers import wait_until

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def outline(episodes):
    return sorted((len(episode), float(episode.rewards.sum())) for episode in episodes)


@pytest.mark.parametrize(
    "kind, env, options",
    [
        (SyncDataCollector, counting, {}),
        exhaustive(SyncDataCollector, counting, dict(num_envs=3, split_trajs=True)),
        exhaustive(SyncDataCollector, counting, dict(num_envs=3, set_truncated=True)),
        (SyncDataCollector, counting, dict(num_envs=3, set_truncated=True, split_trajs=True)),
        (SyncDataCollector, counting, dict(num_envs=3, max_frames_per_traj=5)),
        exhaustive(SyncDataCollector, vector, dict(num_envs=2)),
        (MultiSyncDataCollector, vector, dict(num_workers=2)),
        (MultiSyncDataCollector, counting, dict(num_workers=2, cat_results=-1, set_truncated=True)),
        exhaustive(MultiSyncDataCollector, counting, dict(num_workers=2, preemptive_threshold=0.5)),
        (MultiaSyncDataCollector, counting, dict(num_workers=2, num_envs=4)),
    ],
)
def test_every_finished_episode_is_stored_whole(tmp_path, kind, env, options):
    ended = []
    with kind(env, frames_per_batch=12, total_frames=240, seed=0, **options) as collector:
        with DatasetWriter(tmp_path, collector) as writer:
            for batch in collector:
                ended += collector.pop_episodes()
                writer.extend(batch)
                batch.zero_()  # it is ours again
    episodes = load(tmp_path)
    assert outline(episodes) == sorted((each.length, each.episode_return) for each in ended)
    assert (writer.episodes, writer.frames) == (len(ended), sum(each.length for each in ended))
    assert len(episodes) > 30
    for episode in episodes:
        assert_whole(episode, options.get("max_frames_per_traj", np.inf))


@pytest.mark.parametrize("set_truncated", [False, True])
def test_batches_of_whole_episodes(tmp_path, set_truncated):
    batches = record(tmp_path, num_envs=2, trajs_per_batch=3, set_truncated=set_truncated)
    episodes = load(tmp_path)
    lengths = [n for batch in batches for n in batch["collector", "mask"].sum(1).tolist()]
    assert list(map(len, episodes)) == lengths
    for episode in episodes:
        assert_whole(episode)


@pytest.mark.parametrize("length, frames, count", [(10, 30, 3), (20, 50, 2)])
def test_set_truncated_is_told_from_a_real_truncation_on_a_batchs_last_row(
    tmp_path, length, frames, count
):
    record(tmp_path, partial(CountingEnv, length, truncate=True), frames=frames, set_truncated=True)
    episodes = load(tmp_path)
    assert len(episodes) == count
    for episode in episodes:
        assert_whole(episode, truncate=True)


def test_reset_at_each_iter_truncates(tmp_path):
    record(tmp_path, partial(CountingEnv, 50), frames=30, reset_at_each_iter=True)
    episodes = load(tmp_path)
    assert len(episodes) == 3
    for episode in episodes:
        assert_whole(episode, limit=10)


def test_as_a_replay_buffer_in_the_background(tmp_path):
    with DatasetWriter(tmp_path) as writer:
        options = dict(num_envs=2, frames_per_batch=8, total_frames=80, replay_buffer=writer)
        with aSyncDataCollector(CountingEnv, **options) as collector:
            writer.follow(collector)
            collector.start()
            wait_until(lambda: writer.flush() or writer.episodes == 16)
    for episode in load(tmp_path):
        assert_whole(episode)


def test_abandoned_episodes_are_dropped_in_silence(tmp_path):
    with SyncDataCollector(CountingEnv, frames_per_batch=14, num_envs=2) as collector:
        with DatasetWriter(tmp_path, collector) as writer:
            resume = partial(collector.load_state_dict, collector.state_dict())
            for abandon in collector.reset, partial(collector.set_seed, 3), resume, collector.reset:
                writer.extend(collector.next())
                abandon()
    episodes = load(tmp_path)
    assert len(episodes) == 8
    for episode in episodes:
        assert_whole(episode)


def test_a_restart_splices_nothing(tmp_path):
    env = partial(FailingEnv, "raise", after=9, once=tmp_path / "failed")
    options = dict(frames_per_batch=4, total_frames=24, max_restarts=1, num_workers=1)
    with MultiSyncDataCollector(env, **options) as collector:
        with DatasetWriter(tmp_path / "d", collector) as writer:
            with pytest.warns(RuntimeWarning, match="Restarting"):
                for batch in collector:
                    writer.extend(batch)
    episodes = load(tmp_path / "d")
    assert len(episodes) == 8 // 5 + 16 // 5
    for episode in episodes:
        assert_whole(episode)


def test_memory_is_bounded(tmp_path, monkeypatch):
    class Large(CountingEnv):
        def __init__(self):
            super().__init__(length=5)
            self.observation_space = spaces.Box(0, 9, (10_000,), np.float32)

        def reset(self, **options):
            return np.resize(super().reset(**options)[0], 10_000), {}

        def step(self, action):
            seen, *rest = super().step(action)
            return np.resize(seen, 10_000), *rest

    monkeypatch.setattr(writer_module, "_MOST_UNSAVED_BYTES", 1_000_000)
    with SyncDataCollector(Large, frames_per_batch=9) as collector:
        with DatasetWriter(tmp_path, collector) as writer:
            tracemalloc.start()
            for _ in range(50):  # 12 MB that are stored, and 10 MB that are abandoned
                writer.extend(collector.next())
                collector.reset()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert writer.episodes >= 45
    assert peak < 5_000_000


def test_episodes_are_saved_as_time_passes(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(writer_module, "monotonic", lambda: clock[0])
    with SyncDataCollector(CountingEnv, frames_per_batch=5) as collector:
        with DatasetWriter(tmp_path, collector) as writer:
            for clock[0], saved in [(0.5, 0), (1.1, 2), (1.2, 2), (9000, 4), (9059, 4), (9061, 6)]:
                writer.extend(collector.next())
                assert writer.episodes == len(load(tmp_path)) == saved


class Blind(CountingEnv):
    """Its observations cannot show a gap."""

    def reset(self, **options):
        return 0 * super().reset(**options)[0], {}

    def step(self, action):
        seen, *rest = super().step(action)
        return 0 * seen, *rest


@pytest.mark.parametrize("set_truncated", [False, True])
@pytest.mark.parametrize(
    "env, order, whole",
    [
        (Blind, [1, 2, 3, 4, 5, 6, 7, 8], [1, 2]),
        (Blind, [0, 1, 2, 3, 5, 6, 7, 8], [0, 2]),
        (Blind, [0, 1, 4, 5, 6, 7, 8], [2]),
        (CountingEnv, [0, 1, 1, 2, 3, 4, 5], [1]),
        (CountingEnv, [1, 0, 2, 3, 4, 5], [1]),
        (CountingEnv, [0, 0, 2, 3, 4, 5], [1]),
    ],
)
def test_a_missing_repeated_or_misplaced_batch(tmp_path, env, order, whole, set_truncated):
    options = dict(frames_per_batch=4, total_frames=36, seed=0, set_truncated=set_truncated)
    with SyncDataCollector(partial(env, 12), **options) as collector:
        batches = list(collector)
        with DatasetWriter(tmp_path, collector) as writer:
            with pytest.warns(RuntimeWarning, match="left out of the dataset"):
                for number in order:
                    writer.extend(batches[number].clone())
    actions = torch.cat(batches)["action"].reshape(3, 12)
    assert [episode.actions.tolist() for episode in load(tmp_path)] == actions[whole].tolist()


def test_the_same_batch_twice_is_refused(tmp_path):
    options = dict(frames_per_batch=4, total_frames=12, set_truncated=True)
    with SyncDataCollector(partial(Blind, 12), **options) as collector:
        batches = list(collector)
        with DatasetWriter(tmp_path, collector) as writer:
            writer.extend(batches[0])
            writer.extend(batches[1])
            with pytest.raises(ValueError, match="already has this batch"):
                writer.extend(batches[1])
            writer.extend(batches[2])
    assert [each.actions.tolist() for each in load(tmp_path)] == [
        torch.cat(batches)["action"].tolist()
    ]


def test_nested_spaces_are_lossless(tmp_path):
    log = []
    record(tmp_path, partial(Sampled, log=log), seed=0)
    for episode, (seen, actions, rewards) in zip(load(tmp_path), log, strict=True):
        assert_identical([row(episode.observations, i) for i in range(len(seen))], seen)
        assert_identical([row(episode.actions, i) for i in range(len(episode))], actions)
        assert episode.rewards.tolist() == rewards


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize("float_dtype", [torch.float32, None])
def test_actions_are_those_that_the_env_received(tmp_path, clip, float_dtype):
    log = []
    both = spaces.Box(-1, 1, (1,)), spaces.Box(-0.1, 0.7, (3,), np.float64)

    def policy(given):
        return given.set("action", 2 * torch.randn(1, 3, dtype=torch.float64))

    env = partial(Sampled, *both, log=log)
    record(tmp_path, env, policy, clip_actions=clip, float_dtype=float_dtype, seed=0)
    episodes = load(tmp_path)
    assert_identical([episode.actions for episode in episodes], [np.array(x[1]) for x in log])
    assert (max(episode.actions.max() for episode in episodes) == 0.7) == clip


def test_replaying_each_envs_episodes_in_order(tmp_path):
    record(tmp_path, "CartPole-v1", frames=300, num_envs=2, seed=7)
    dataset = minari.MinariDataset(tmp_path / "data")
    assert dataset.spec.env_spec.id == "CartPole-v1"
    envs, seeds = [dataset.recover_environment() for _ in range(2)], {0: 7, 1: seed_generator(7)}
    for episode, about in zip(dataset, metadata(tmp_path), strict=True):
        replay(envs[about["env_index"]], episode, seeds.pop(about["env_index"], None))
    assert len(dataset) > 4 and not seeds


def test_a_torchrl_env_needs_spaces_and_is_not_clipped(tmp_path):
    from torchrl.envs import GymEnv

    def push(given):
        return given.set("action", torch.full((1,), 5.0))

    env = partial(GymEnv, "Pendulum-v1")
    with SyncDataCollector(env, push, frames_per_batch=8, max_frames_per_traj=4) as collector:
        with pytest.raises(ValueError, match=r"spaces=rollstream\.envs\.spaces"):
            DatasetWriter(tmp_path, collector)
        with DatasetWriter(tmp_path, collector, spaces=rollstream.envs.spaces(env)) as writer:
            writer.extend(collector.next())
    assert [episode.actions.tolist() for episode in load(tmp_path)] == [[[5.0]] * 4] * 2


def test_torchrls_one_hot_values_are_stored_as_numbers(tmp_path):
    from torchrl.envs import GymEnv

    env = partial(GymEnv, "FrozenLake-v1", is_slippery=False)
    with SyncDataCollector(env, frames_per_batch=40, seed=0) as collector:
        with DatasetWriter(tmp_path, collector, spaces=rollstream.envs.spaces(env)) as writer:
            writer.extend(collector.next())
    assert writer.episodes > 1
    for episode in load(tmp_path):
        plain = gymnasium.make("FrozenLake-v1", is_slippery=False)
        seen = [plain.reset()[0], *(plain.step(action)[0] for action in episode.actions)]
        assert episode.observations.tolist() == seen


def test_rounded_observations_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'position'.*float64.*float32.*float_dtype=None"):
        record(tmp_path, Sampled, float_dtype=torch.float32)
    assert not (tmp_path / "data").exists()
    with pytest.raises(ValueError, match=r"float32.*float16.*float_dtype=None"):
        record(tmp_path, postproc=lambda b: b.set("observation", b["observation"].half()))


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda batch: batch[::2], "not the next observation"),
        (lambda batch: batch.exclude("action"), "has no 'action'"),
        (lambda batch: batch.set("observation", batch["observation"][:, :2]), "does not fit"),
    ],
)
def test_changed_batches_are_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        record(tmp_path, CountingEnv, postproc=change)


def test_rewards_that_are_not_the_envs_get_one_warning(tmp_path):
    def halve(batch):
        return batch.set(("next", "reward"), batch["next", "reward"] / 2)

    with pytest.warns(RuntimeWarning, match="to 1.5 in the batches, but to 3 in the env") as caught:
        record(tmp_path, "CartPole-v1", postproc=halve, max_frames_per_traj=3)
    assert len(caught) == 1


def test_envs_that_cannot_be_stored(tmp_path):
    with pytest.raises(ValueError, match="HDF5 cannot store the key"):
        record(tmp_path, partial(Sampled, spaces.Dict({"a/b": spaces.Discrete(2)})))
    with pytest.raises(ValueError, match="HDF5 cannot store the key"):
        record(tmp_path, partial(Sampled, spaces.Dict({"a\0b": spaces.Discrete(2)})))
    with pytest.raises(ValueError, match="holds an empty Dict or Tuple"):
        record(tmp_path, partial(Sampled, spaces.Tuple([spaces.Dict(), spaces.Discrete(2)])))
    bounds = iter([1, 2])
    with pytest.raises(ValueError, match="one action_space"):
        record(tmp_path, lambda: Sampled(action_space=spaces.Box(0, next(bounds))), num_envs=2)
    with SyncDataCollector("Pendulum-v1", frames_per_batch=1) as collector:
        narrower = collector.env.observation_space, spaces.Box(-1, 1)
        with pytest.raises(ValueError, match="one action_space"):
            DatasetWriter(tmp_path, collector, spaces=narrower)


def test_misuse(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="rollstream's collectors"):
        DatasetWriter(tmp_path, "CartPole-v1")
    with SyncDataCollector(counting, frames_per_batch=5) as collector:
        with DatasetWriter(tmp_path) as writer:
            with pytest.raises(RuntimeError, match=r"writer\.follow\(collector\)"):
                writer.extend(collector.next())
            writer.follow(collector)
            with pytest.raises(TypeError, match="not NoneType"):
                writer.extend(None)
        with pytest.raises(RuntimeError, match="closed"):
            writer.extend(collector.next())
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="'datasets' extra"):
        DatasetWriter(tmp_path)


def test_a_second_run_appends_and_warns_of_a_repeated_seed(tmp_path):
    record(tmp_path, seed=0)
    first = outline(load(tmp_path))
    record(tmp_path, seed=1)
    both = load(tmp_path)
    assert outline(both[: len(first)]) == first and len(both) > len(first)
    with pytest.warns(RuntimeWarning, match="already has episodes .* seed=0"):
        record(tmp_path, seed=0)
    assert [about["id"] for about in metadata(tmp_path)] == list(range(len(both) + len(first)))


def test_a_resumed_collector_repeats_nothing_and_is_not_warned(tmp_path):
    state = None
    for _ in range(2):
        with SyncDataCollector(counting, frames_per_batch=40, seed=0) as collector:
            with DatasetWriter(tmp_path, collector) as writer:
                if state:
                    collector.load_state_dict(state)
                writer.extend(collector.next())
            state = collector.state_dict()
    assert writer.frames > 60


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_another_kind_of_dataset_is_left_alone(tmp_path):
    record(tmp_path, "CartPole-v1")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="has the observation_space Box"):
        record(tmp_path)
    with warnings.catch_warnings(), pytest.raises(ValueError, match="v1, not CartPole-v0"):
        warnings.simplefilter("ignore", DeprecationWarning)
        record(tmp_path, "CartPole-v0")
    with pytest.raises(ValueError, match="Name its parent"):
        record(tmp_path / "data")
    assert contents(tmp_path) == before
    with pytest.warns(RuntimeWarning, match="other arguments or wrappers"):
        record(tmp_path, "CartPole-v1", create_env_kwargs={"max_episode_steps": 3})
    (tmp_path / "data" / "metadata.json").unlink()
    with pytest.raises(ValueError, match=r"holds files, but no metadata\.json"):
        record(tmp_path, "CartPole-v1")


def test_minari_and_we_append_in_turn(tmp_path):
    env = counting()
    theirs = dict(
        observations=np.array([[0, 0, 1], [1, 2, 1]], np.float32),
        actions=np.array([2]),
        rewards=[3.0],
        terminations=[True],
        truncations=[False],
    )
    write_with_minari(tmp_path, env.observation_space, env.action_space, [theirs])
    original = (tmp_path / "data" / "main_data.hdf5").read_bytes()
    record(tmp_path, CountingEnv, frames=10)
    buffer = minari.data_collector.EpisodeBuffer(**theirs)
    minari.MinariDataset(tmp_path / "data").update_dataset_from_buffer([buffer])
    record(tmp_path, CountingEnv, frames=10)
    episodes = load(tmp_path)
    assert list(map(len, episodes)) == [1, 5, 5, 1, 5, 5]
    for episode in episodes:
        assert_whole(episode)
    assert original in contents(tmp_path).values()


def test_minari_loads_it_by_name_from_inside_another_dataset(tmp_path, monkeypatch):
    """Both have files of the same names, and HDF5 also looks for those in the current folder."""
    record(tmp_path / "fives-v0", CountingEnv, frames=10)
    record(tmp_path / "twos", partial(CountingEnv, 2), frames=10)
    monkeypatch.chdir(tmp_path / "twos" / "data")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset("fives-v0", download=False)
    assert dataset.id == "fives-v0" and list(map(len, dataset)) == [5, 5]


@pytest.mark.parametrize("folder", ["fives-v1", "toys/fives-v1"])
def test_minari_lists_and_prints_what_is_under_its_root(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    record(tmp_path / folder, CountingEnv, frames=10)
    record(tmp_path / ".hidden", CountingEnv, frames=10)
    assert list(minari.list_local_datasets()) == [folder]
    episode = minari.load_dataset(folder)[0]
    assert episode.infos == {} and "total_steps=5" in str(episode)


@pytest.mark.parametrize(
    "folder, name",
    [
        ("fives", "fives-v0"),
        ("toys/fives", "toys/fives-v0"),
        ("t/fives", "fives-v0"),
        ("data", "data-v0"),
        ("data/fives-v1", "fives-v1"),
        ("fives.2-v1", "fives_2-v1"),
    ],
)
def test_a_name_that_breaks_minaris_listing_gets_a_remedy(tmp_path, monkeypatch, folder, name):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    with pytest.warns(RuntimeWarning, match=f"move the dataset to {tmp_path / name}"):
        record(tmp_path / folder, CountingEnv, frames=10)
    os.renames(tmp_path / folder, tmp_path / name)
    record(tmp_path / name, CountingEnv, frames=10)
    assert list(minari.list_local_datasets()) == [name] and len(minari.load_dataset(name)) == 4


def pendulums():
    return gymnasium.make_vec("Pendulum-v1", 2, vectorization_mode="sync", max_episode_steps=3)


@pytest.mark.parametrize(
    "env, is_recovered",
    [
        (pendulums, True),
        (
            lambda: RescaleAction(pendulums(), -np.ones(1, np.float32), np.ones(1, np.float32)),
            False,
        ),
        (lambda: ClipReward(pendulums(), -0.1, 0.1), False),
    ],
)
def test_a_vector_envs_spec_is_right_or_left_out(tmp_path, env, is_recovered):
    record(tmp_path, env, seed=0)
    dataset = minari.MinariDataset(tmp_path / "data")
    if is_recovered:
        replay(dataset.recover_environment(), dataset[0], seed=0)
    else:
        assert dataset.env_spec is None
    record(tmp_path, env)
    assert summarize(tmp_path).env_id == "Pendulum-v1"


def test_a_native_vector_envs_spec_is_left_out(tmp_path):
    pytest.importorskip("ale_py")
    record(tmp_path, partial(gymnasium.make_vec, "ALE/Breakout-v5", 1), frames=10)
    assert minari.MinariDataset(tmp_path / "data").env_spec is None
    assert summarize(tmp_path).env_id == "ALE/Breakout-v5"


def test_what_minari_does_while_a_writer_is_open_is_not_undone(tmp_path):
    record(tmp_path / "twos", partial(CountingEnv, 2), frames=10)
    with SyncDataCollector(CountingEnv, frames_per_batch=5) as collector:
        writer = DatasetWriter(tmp_path, collector)
        storage = minari.MinariDataset(tmp_path / "data").storage
        storage.update_metadata({"algorithm_name": "uniform"})
        writer.extend(collector.next())
        writer.flush()
        assert storage.metadata["algorithm_name"] == "uniform"
        storage.update_from_storage(minari.MinariDataset(tmp_path / "twos" / "data").storage)
        with pytest.raises(ValueError, match="Something else changed the episodes"), writer:
            writer.extend(collector.next())
    assert list(map(len, load(tmp_path))) == [5, 2, 2, 2, 2, 2]


def test_a_jpeg_dataset_is_not_appended_to(tmp_path):
    both = spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(2)
    write_with_minari(tmp_path, *both, [])
    with pytest.raises(ValueError, match="JPEG"):
        record(tmp_path, partial(Sampled, *both))


def test_a_second_writer_is_refused_until_the_first_is_gone(tmp_path):
    with SyncDataCollector(CountingEnv, frames_per_batch=10) as collector:
        first = DatasetWriter(tmp_path, collector)
        first.extend(collector.next())
        with pytest.raises(ValueError, match="Another writer"):
            DatasetWriter(tmp_path)
        del first
        with DatasetWriter(tmp_path) as second:
            assert second.episodes == 2


def test_writers_of_this_and_the_first_release_exclude_each_other(tmp_path):
    def lock_as_released():
        with (tmp_path / ".lock").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with pytest.raises(ValueError, match="Another writer"):
                DatasetWriter(tmp_path)

    lock_as_released()
    with DatasetWriter(tmp_path), pytest.raises(BlockingIOError):
        lock_as_released()
    lock_as_released()
