import json
import shutil
import sys
import tracemalloc
from functools import partial

import gymnasium
import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils.data import DataLoader

from rollstream import SyncDataCollector
from rollstream.datasets import (
    DatasetReader,
    DatasetWriter,
    d4rl_source,
    minari_source,
    reader,
    summarize,
)
from rollstream.testing import CountingEnv, check_batch
from tests.datasets.envs import Sampled
from tests.datasets.support import assert_whole, load, record, write_with_minari
from tests.support.scripts import ROOT

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def everything(path, **options):
    (batch,) = DatasetReader(path, frames_per_batch=10**6, **options)
    return batch


def column(batch, *key):
    return batch[key].ravel().tolist()


@pytest.mark.parametrize("env", ["CartPole-v1", Sampled])
def test_the_collectors_batches_come_back(tmp_path, env):
    (collected,) = record(tmp_path, env, frames=100, frames_per_batch=100, seed=0)
    source = DatasetReader(tmp_path, frames_per_batch=16, float_dtype=None)
    assert source.frames == 1 + collected["next", "done"].nonzero()[-1, 0]
    for _ in range(2):
        batches = list(source)
        assert len(batches) == len(source) == -(-source.frames // 16)
        for number, batch in enumerate(batches):
            expected = collected[: source.frames][16 * number : 16 * (number + 1)]
            assert (batch.shape, batch.names) == (expected.shape, ["time"])
            torch.testing.assert_close(tensors(batch), tensors(expected), rtol=0, atol=0)
            if env is Sampled:
                assert list(batch["observation", "name"]) == list(expected["observation", "name"])
            check_batch(batch)
            batch["next", "reward"].zero_()


def tensors(batch):
    return {key: value for key, value in batch.items(True, True) if torch.is_tensor(value)}


def test_float64_is_rounded_as_a_collector_does(tmp_path):
    record(tmp_path, Sampled, frames=10)
    assert everything(tmp_path)["next", "observation", "position"].dtype == torch.float32


@pytest.mark.parametrize("window", [2**27, 1000])
def test_shuffling_yields_each_step_once(tmp_path, monkeypatch, window):
    monkeypatch.setattr(reader, "_SHUFFLED_BYTES", window)
    record(tmp_path, "CartPole-v1", frames=200, seed=0)

    def rows(batches):
        keys = "observation", "action", ("next", "observation"), ("next", "done")
        table = torch.cat(list(batches))
        return torch.column_stack([table[key] for key in keys]).tolist()

    shuffled = partial(DatasetReader, tmp_path, frames_per_batch=32, shuffle=True)
    plain, source = rows(DatasetReader(tmp_path)), shuffled(seed=1)
    first, second = rows(source), rows(source)
    assert sorted(first) == sorted(second) == sorted(plain)
    assert first != second and first == rows(shuffled(seed=1)) != rows(shuffled(seed=2))
    places = np.array([plain.index(each) for each in first])
    assert (np.diff(places) == 1).mean() < 0.2


@pytest.mark.parametrize("shuffle", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_memory_is_bounded(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr(reader, "_SHUFFLED_BYTES", 500_000)
    env = partial(Sampled, spaces.Box(0, 1, (10_000,)), spaces.Discrete(2))
    record(tmp_path, env, frames=200)
    source = DatasetReader(tmp_path, frames_per_batch=4, shuffle=shuffle)
    tracemalloc.start()
    assert sum(batch["observation"].nbytes for batch in source) > 7_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


def test_reading_while_a_writer_appends(tmp_path):
    with SyncDataCollector(CountingEnv, frames_per_batch=20) as collector:
        with DatasetWriter(tmp_path, collector) as writer:
            assert list(DatasetReader(tmp_path)) == []
            writer.extend(collector.next())
            writer.flush()
            frames = 0
            for batch in DatasetReader(tmp_path, frames_per_batch=5):
                frames += len(batch)
                writer.extend(collector.next())
                writer.flush()
    assert (frames, DatasetReader(tmp_path).frames) == (20, 100)


def test_the_first_releases_dataset_opens():
    path = ROOT / "tests" / "fixtures" / "dataset-1"
    batch = everything(path)
    assert column(batch, "collector", "traj_ids") == [0] * 3 + [1] * 3 + [2] * 2
    assert batch["next", "observation"][:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert column(batch, "next", "reward") == (batch["action"] + 1).tolist()
    for episode in load(path):
        assert_whole(episode)


def test_the_first_releases_dataset_can_be_appended_to(tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "dataset-1", tmp_path / "moved")
    record(tmp_path / "moved", CountingEnv, frames=10)
    assert list(map(len, load(tmp_path / "moved"))) == [3, 3, 2, 5, 5]


def steps(observations, terminated=True):
    count = len(observations) - 1
    return dict(
        observations=observations,
        actions=np.arange(count) % 2,
        rewards=[0.5] * count,
        terminations=[False] * (count - 1) + [terminated],
        truncations=[False] * count,
    )


def edit_metadata(path, **changes):
    file = path / "data" / "metadata.json"
    edited = {**json.loads(file.read_text()), **changes}
    file.write_text(json.dumps({key: value for key, value in edited.items() if value is not None}))


@pytest.mark.parametrize("jpeg", [True, False])
@pytest.mark.parametrize("shape", [(32, 40, 3), (32, 32)])
def test_others_images(tmp_path, shape, jpeg):
    noise = np.random.default_rng(0).integers(256, size=(4, *shape), dtype=np.uint8)
    episodes = [steps(noise), steps(np.full((3, *shape), 90, np.uint8), terminated=False)]
    space = spaces.Box(0, 255, shape, np.uint8)
    write_with_minari(tmp_path, space, spaces.Discrete(2), episodes, jpeg_encoding=jpeg)
    expected = np.concatenate([episode.observations[1:] for episode in load(tmp_path)])
    edit_metadata(tmp_path, jpeg_encoding=None)  # as older versions leave it
    batch = everything(tmp_path / "data")
    np.testing.assert_array_equal(batch["next", "observation"].numpy(), expected, strict=True)
    assert column(batch, "next", "terminated") == [0, 0, 1, 0, 0]
    assert column(batch, "next", "truncated") == [0, 0, 0, 0, 1]


def test_metadata_is_never_executed(tmp_path, monkeypatch):
    (tmp_path / "named_in_metadata.py").write_text("def make(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    write_with_minari(
        tmp_path, spaces.Box(0, 9, (1,)), spaces.Discrete(2), [steps(np.ones((3, 1)))]
    )
    spec = gymnasium.envs.registration.EnvSpec("Theirs-v0", "named_in_metadata:make").to_json()
    edit_metadata(tmp_path, env_spec=spec, observation_space=None, action_space=None)
    assert column(everything(tmp_path), "action") == [0, 1]
    assert summarize(tmp_path).env_id == "Theirs-v0"
    with pytest.raises(ValueError, match="has the observation_space None"):
        record(tmp_path)
    assert "named_in_metadata" not in sys.modules


def in_part(edit):
    def damage(data):
        with h5py.File(data / "episodes-000000000.hdf5", "r+") as file:
            edit(file["episode_1"])

    return damage


def shorten(group):
    group["observations"] = group.pop("observations")[:-1]


def cut(file):
    file.write_bytes(file.read_bytes()[:200])


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: shutil.rmtree(data.parent), "no dataset at"),
        (lambda data: (data / "metadata.json").unlink(), "metadata.json is missing"),
        (lambda data: cut(data / "metadata.json"), "Cannot read .*metadata.json"),
        (lambda data: edit_metadata(data.parent, total_episodes=None), "'total_episodes'"),
        (lambda data: edit_metadata(data.parent, total_episodes=3), "episode_2 of .*main_data"),
        (lambda data: edit_metadata(data.parent, action_space="{}"), "'action_space' in"),
        (lambda data: edit_metadata(data.parent, data_format="tar"), "'data_format' 'tar'"),
        (lambda data: (data / "main_data.hdf5").unlink(), "main_data.hdf5 is missing"),
        (lambda data: cut(data / "main_data.hdf5"), "main_data.hdf5 as HDF5"),
        (lambda data: (data / "episodes-000000000.hdf5").unlink(), "episodes-0+.hdf5 is missing"),
        (lambda data: cut(data / "episodes-000000000.hdf5"), "episodes-0+.hdf5 as HDF5"),
        (in_part(lambda group: group.pop("actions")), "episode_1 .*'actions' is missing"),
        (in_part(shorten), r"episode_1 .*'observations' has the shape \(5, 3\), not \(6, 3\)"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    record(tmp_path / "d", CountingEnv, frames=10)
    damage(tmp_path / "d" / "data")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        everything(tmp_path / "d")


def test_a_missing_file_is_not_taken_from_the_current_folder(tmp_path, monkeypatch):
    for name in "ab":
        record(tmp_path / name, CountingEnv, frames=10)
    (tmp_path / "a" / "data" / "episodes-000000000.hdf5").unlink()
    monkeypatch.chdir(tmp_path / "b" / "data")
    with pytest.raises(FileNotFoundError, match=r"a/data/episodes-0+\.hdf5 is missing"):
        everything(tmp_path / "a")


def test_a_wrong_count_of_steps_is_reported(tmp_path):
    record(tmp_path, CountingEnv, frames=10)
    edit_metadata(tmp_path, total_steps=7)
    with pytest.warns(RuntimeWarning, match="have 10 steps, .* says 7"):
        source = DatasetReader(tmp_path)
    assert source.frames == sum(map(len, source)) == 10


def test_a_large_datasets_steps_are_counted_only_if_the_claim_is_doubtful(tmp_path, monkeypatch):
    monkeypatch.setattr(minari_source, "_MEASURED_EPISODES", 2)
    record(tmp_path, CountingEnv, frames=30)
    edit_metadata(tmp_path, total_steps=10**12)
    with pytest.warns(RuntimeWarning, match="have 30 steps"):
        assert DatasetReader(tmp_path).frames == 30
    edit_metadata(tmp_path, total_steps=29)
    source = DatasetReader(tmp_path)
    with pytest.warns(RuntimeWarning, match="have 30 steps, .* says 29"):
        list(source)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_data_loaders_workers_share_an_order_that_is_new_in_each_epoch(tmp_path):
    def order(_):
        return torch.cat(list(source))["observation"].tolist()

    record(tmp_path, "CartPole-v1", frames=100, seed=0)
    source = DatasetReader(tmp_path, shuffle=True, seed=0)
    loader = DataLoader(range(2), num_workers=2, collate_fn=order, multiprocessing_context="fork")
    first, second = list(loader), list(loader)
    assert first[0] == first[1] != second[0] == second[1]
    assert sorted(first[0]) == sorted(second[0]) == sorted(order(None))


def test_a_folder_from_before_minari_0_5(tmp_path):
    seen = np.arange(4, dtype=np.float32)[:, None]
    write_with_minari(tmp_path, spaces.Box(0, 9, (1,)), spaces.Discrete(2), [steps(seen)])
    metadata = json.loads((file := tmp_path / "data" / "metadata.json").read_text())
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"metadata\.json is missing"):
        DatasetReader(tmp_path)
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "r+") as index:
        index.attrs.update({k: v for k, v in metadata.items() if k != "data_format"})
    assert column(everything(tmp_path), "next", "observation") == [1, 2, 3]
    assert DatasetReader(tmp_path / "data").action_space == spaces.Discrete(2)
    with pytest.raises(ValueError, match=r"before 0\.5.*Choose another folder"):
        DatasetWriter(tmp_path)


@pytest.mark.parametrize("kind, jpeg", [("arrow", True), ("arrow", False), ("parquet", False)])
def test_arrow_and_parquet(tmp_path, kind, jpeg):
    pytest.importorskip("pyarrow")
    image = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    space = spaces.Dict(image=image, pair=spaces.Tuple([spaces.Discrete(4), spaces.Text(3)]))
    noise = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8)
    seen = dict(image=noise, pair=(np.arange(4), list("abcd")))
    episodes = [{**steps(noise), "observations": seen}] * 2
    options = dict(data_format=kind, jpeg_encoding=jpeg)
    write_with_minari(tmp_path, space, spaces.Discrete(2), episodes, **options)
    expected = np.concatenate([each.observations["image"][1:] for each in load(tmp_path)])
    edit_metadata(tmp_path, jpeg_encoding=None)  # as older versions leave it
    batch = everything(tmp_path)
    np.testing.assert_array_equal(batch["next", "observation", "image"], expected)
    number, text = batch["observation", "pair"].values()
    assert (number.tolist(), text.tolist()) == ([0, 1, 2] * 2, list("abcabc"))
    assert column(batch, "action") == [0, 1, 0] * 2
    assert summarize(tmp_path).returns.tolist() == [1.5, 1.5]
    edit_metadata(tmp_path, total_episodes=10**12)
    with pytest.raises(FileNotFoundError, match="claims 1,000,000,000,000 episodes"):
        DatasetReader(tmp_path)


def test_a_long_arrow_episode_is_read_whole_with_a_warning(tmp_path):
    pytest.importorskip("pyarrow")
    episode = steps(np.ones((40_001, 1), np.float32))
    both = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    write_with_minari(tmp_path, *both, [episode], data_format="arrow")
    with pytest.warns(RuntimeWarning, match="out of order"):
        assert len(everything(tmp_path)) == 40_000


def test_a_format_whose_library_is_absent(tmp_path, monkeypatch):
    record(tmp_path, frames=10)
    edit_metadata(tmp_path, data_format="arrow")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"arrow format.*pyarrow"):
        DatasetReader(tmp_path)


@pytest.fixture(params=[4096, 3, 1])
def d4rl(request, tmp_path, monkeypatch):
    """Episodes of 3 (terminated), 4 (timed out), 1 (terminated) and 2 (cut by the file's end)."""
    monkeypatch.setattr(d4rl_source, "_BLOCK_ROWS", request.param)
    seen = np.array([0, 1, 2, 10, 11, 12, 13, 20, 30, 31], np.float64)[:, None]

    def write(**changes):
        arrays = dict(
            observations=seen,
            next_observations=seen + 1,
            actions=-seen.astype(np.float32),
            rewards=np.arange(10.0),
            terminals=np.isin(seen[:, 0], [2, 20]),
            timeouts=(seen == 13).astype(np.float32),
        )
        for old, new in changes.pop("rename", {}).items():
            arrays[new] = arrays.pop(old)
        with h5py.File(tmp_path / "flat.hdf5", "w") as file:
            file.update({k: v for k, v in {**arrays, **changes}.items() if v is not None})
        return tmp_path / "flat.hdf5"

    return write


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict(rename=dict(observations="obs", next_observations="next_obs")),
        dict(timeouts=None, rename=dict(actions="action", rewards="reward")),
    ],
)
def test_d4rl_with_next_observations(d4rl, changes):
    batch = everything(d4rl(**changes))
    check_batch(batch)
    assert column(batch, "observation") == [0, 1, 2, 10, 11, 12, 13, 20, 30, 31]
    assert (batch["next", "observation"] == batch["observation"] + 1).all()
    assert (batch["action"] == -batch["observation"]).all()
    assert column(batch, "next", "reward") == list(range(10))
    assert column(batch, "collector", "traj_ids") == [0, 0, 0, 1, 1, 1, 1, 2, 3, 3]
    assert column(batch, "next", "terminated") == [0, 0, 1, 0, 0, 0, 0, 1, 0, 0]
    assert column(batch, "next", "truncated") == [0, 0, 0, 0, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("limit", [None, 4])
def test_d4rl_without_next_observations_keeps_only_terminal_last_steps(d4rl, limit):
    """In a sparse task such as AntMaze, those have all the rewards."""
    path = d4rl(next_observations=None, **({"timeouts": None} if limit else {}))
    with pytest.warns(RuntimeWarning, match="its 2 terminal steps have their own observation"):
        source = DatasetReader(path, max_episode_steps=limit)
    (batch,) = source
    check_batch(batch)
    assert column(batch, "observation") == [0, 1, 2, 10, 11, 12, 20, 30] and source.frames == 8
    assert column(batch, "next", "observation") == [1, 2, 2, 11, 12, 13, 20, 31]
    assert column(batch, "next", "reward") == [0, 1, 2, 3, 4, 5, 7, 8]
    assert column(batch, "next", "terminated") == [0, 0, 1, 0, 0, 0, 1, 0]
    assert column(batch, "next", "truncated") == [0, 0, 0, 0, 0, 1, 0, 1]
    summary = summarize(path, max_episode_steps=limit)
    assert summary.returns.tolist() == [3, 18, 7, 17] and summary.lengths.tolist() == [3, 4, 1, 2]
    assert summary.terminated.tolist() == [True, False, True, False]


def test_d4rl_with_two_precisions(d4rl):
    seen = np.array([0, 1, 2, 10, 11, 12, 13, 20, 30, 31])[:, None] + 0.1
    path = d4rl(observations=seen, next_observations=np.float32(seen + 1), timeouts=None)
    assert summarize(path).lengths.tolist() == [3, 4, 1, 2]


def test_d4rl_with_terminals_under_another_name(d4rl):
    with pytest.warns(RuntimeWarning, match="no step is terminal. If its 'dones'"):
        DatasetReader(d4rl(rename=dict(terminals="dones")))


def test_d4rl_without_steps(tmp_path):
    with h5py.File(tmp_path / "flat.hdf5", "w") as file:
        file.update(obs=np.zeros((0, 2)), action=np.zeros(0), reward=np.zeros(0), timeouts=[])
    assert list(DatasetReader(tmp_path / "flat.hdf5")) == []


def test_d4rl_that_cannot_show_time_limits(d4rl):
    with pytest.warns(RuntimeWarning, match="give max_episode_steps"):
        DatasetReader(d4rl(next_observations=None, timeouts=None, terminals=None))


@pytest.mark.parametrize("d4rl", [4096], indirect=True)
@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(actions=None), "flat.hdf5 has no key 'actions' or 'action'"),
        (dict(actions=np.zeros((9, 1))), "'actions' in .*flat.hdf5: it has 9 rows"),
        (dict(terminals=np.zeros(11)), "'terminals' in .*: it has 11 rows"),
        (dict(next_observations=np.zeros((10, 2))), "'next_observations' in .* shape"),
        (dict(rewards=[b"x"] * 10), "'rewards' in .* numbers"),
        (dict(rewards=np.zeros(0)), "it has 10 rows, but 'rewards' has 0"),
        (dict(terminals=np.full(10, np.nan)), "'terminals' in .* NaN"),
        (
            dict(observations=np.arange(10), next_observations=np.arange(10) / 2),
            "'next_obs.* holds",
        ),
        (dict(rewards=1.0), "'rewards' in"),
        (dict(observations=[b"x"] * 10), "observations' is not an array of numbers"),
    ],
)
def test_d4rl_damage_is_named(d4rl, changes, message):
    with pytest.raises(ValueError, match=message):
        DatasetReader(d4rl(**changes))


@pytest.mark.parametrize(
    "options",
    [dict(frames_per_batch=0), dict(seed=0), dict(max_episode_steps=5), dict(float_dtype=int)],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DatasetReader(ROOT / "tests" / "fixtures" / "dataset-1", **options)
