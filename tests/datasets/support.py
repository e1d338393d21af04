"""Recording in a line, and reading back with Minari."""

import minari
import numpy as np

from rollstream import SyncDataCollector
from rollstream.datasets import DatasetWriter
from tests.datasets.envs import counting


def row(value, index):
    """One step of an episode's nested arrays."""
    if isinstance(value, dict):
        return {name: row(member, index) for name, member in value.items()}
    if isinstance(value, tuple):
        return tuple(row(member, index) for member in value)
    return value[index]


def assert_identical(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[name] for name in expected], list(expected.values())
    if isinstance(expected, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def load(path):
    """The episodes, as Minari reads them."""
    dataset = minari.MinariDataset(path / "data")
    episodes = list(dataset)
    assert dataset.total_steps == sum(map(len, episodes))
    return episodes


def metadata(path):
    dataset = minari.MinariDataset(path / "data")
    return list(dataset.storage.get_episode_metadata(range(len(dataset))))


def assert_whole(episode, limit=np.inf, truncate=False):
    """Of a `CountingEnv`."""
    steps, total, length = episode.observations.T
    count = int(min(length[0], limit))
    assert steps.tolist() == list(range(count + 1))
    assert total.tolist() == [0, *np.cumsum(episode.actions)]
    assert episode.rewards.tolist() == (episode.actions + 1).tolist()
    early = [False] * (count - 1)
    assert episode.terminations.tolist() == [*early, count == length[0] and not truncate]
    assert episode.truncations.tolist() == [*early, count == limit or truncate]


def record(path, env=counting, policy=None, frames=60, **options):
    """Returns the batches."""
    options = {"frames_per_batch": 10, "float_dtype": None, **options}
    with SyncDataCollector(env, policy, total_frames=frames, **options) as collector:
        with DatasetWriter(path, collector) as writer:
            batches = list(collector)
            for batch in batches:
                writer.extend(batch)
    return batches


def replay(env, episode, seed=None):
    assert_identical(row(episode.observations, 0), env.reset(seed=seed)[0])
    for step in range(len(episode)):
        seen, reward, terminated, truncated, _ = env.step(row(episode.actions, step))
        assert_identical(row(episode.observations, step + 1), seen)
        assert episode.rewards[step] == np.float32(reward)
        assert (episode.terminations[step], episode.truncations[step]) == (terminated, truncated)


def write_with_minari(path, observation_space, action_space, episodes, **options):
    """Another's dataset, from `EpisodeBuffer` fields."""
    path.mkdir(exist_ok=True)
    storage = minari.dataset.minari_storage.MinariStorage.new(
        path / "data", observation_space, action_space, **options
    )
    storage.update_metadata({"dataset_id": "theirs-v0", "minari_version": minari.__version__})
    storage.update_episodes([minari.data_collector.EpisodeBuffer(**each) for each in episodes])
