"""Sizes that a dataset only claims, missing files, and seeded random damage."""

import json
import random
import shutil

import h5py
import numpy as np
import pytest

from rollstream import SyncDataCollector
from rollstream.datasets import DatasetReader, DatasetWriter
from rollstream.testing import CountingEnv
from tests.datasets.support import record

JUNK = [None, True, -1, 0, 1, 10**30, 1.5, "", "x", "{}", '{"type": "Box"}', [], ["x"], {"a": 1}]
many = pytest.mark.parametrize("rounds", [10, pytest.param(400, marks=pytest.mark.exhaustive)])


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Six episodes, in three files."""
    path = tmp_path_factory.mktemp("sound")
    for seed in range(3):
        record(path, CountingEnv, frames=10, seed=seed)
    return path


@pytest.fixture
def data(sound, tmp_path):
    return shutil.copytree(sound / "data", tmp_path / "data")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def claim(data, **changes):
    file = data / "metadata.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


@pytest.mark.parametrize("opening", [DatasetReader, DatasetWriter])
@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: claim(data, total_episodes=10**12), "claims 1,000,000,000,000 episodes"),
        (lambda data: (data / "episodes-000000000.hdf5").unlink(), "0.hdf5 is missing"),
        (lambda data: (data / "episodes-000000002.hdf5").unlink(), "2.hdf5 is missing"),
        (lambda data: (data / "episodes-000000002.hdf5").write_bytes(b""), "2.hdf5 as HDF5"),
    ],
)
def test_what_is_not_there_is_found_on_opening(data, opening, damage, message):
    damage(data)
    before = contents(data)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        opening(data.parent)
    assert contents(data) == before


@pytest.mark.parametrize("total", [0, 2, 5])
def test_too_low_a_count_does_not_let_a_writer_replace_episodes(data, total):
    claim(data, total_episodes=total)
    with pytest.raises(ValueError, match=f"counts {total} episodes, but main_data.hdf5 has 6"):
        DatasetWriter(data.parent)


@pytest.mark.parametrize("key", ["rewards", "observations"])
def test_an_episode_whose_length_is_only_claimed(data, key):
    with h5py.File(data / "episodes-000000000.hdf5", "r+") as file:
        del file["episode_0"][key]
        file["episode_0"].create_dataset(key, (10**12,), "f4", chunks=True)
    with pytest.raises(ValueError, match=rf"episodes-0+\.hdf5: .*{key}' claims the shape"):
        DatasetReader(data)


@pytest.mark.parametrize("rows, chunks", [(10**12, (4,)), (8, (4,)), (8, None)])
def test_d4rl_rows_that_were_never_written(tmp_path, rows, chunks):
    with h5py.File(path := tmp_path / "flat.hdf5", "w") as file:
        for key in "observations", "actions", "rewards", "timeouts":
            array = file.create_dataset(key, (rows,), "f4", chunks=chunks)
            if chunks:
                array[:4] = 1
    with pytest.raises(ValueError, match=r"flat\.hdf5: '/observations' claims the shape"):
        DatasetReader(path)


def test_d4rl_flags_and_rewards_may_be_written_only_where_they_are_set(tmp_path):
    with h5py.File(path := tmp_path / "flat.hdf5", "w") as file:
        file.create_dataset("observations", data=np.arange(8.0), chunks=(3,), compression="gzip")
        file["actions"] = np.zeros(8)
        for key in "rewards", "timeouts":
            file.create_dataset(key, (8,), "f4", chunks=(2,))[3] = 1
    assert DatasetReader(path).episodes == 2
    with h5py.File(path, "r+") as file:
        del file["rewards"], file["timeouts"]
        file.create_dataset("rewards", (10**12,), "f4", chunks=True)
    with pytest.raises(ValueError, match="it has 8 rows, but 'rewards' has 1000000000000"):
        DatasetReader(path)


def mangled(content, choose):
    start = choose.randrange(len(content))
    if choose.random() < 0.15:
        return content[:start]
    patch = choose.choice([choose.randbytes(1), choose.randbytes(8), bytes(64)])
    return content[:start] + patch + content[start + len(patch) :]


def is_refused(work, path):
    try:
        work(path)
    except (ValueError, FileNotFoundError, MemoryError) as error:
        assert str(path) in str(error)
        return True
    return False


def read(path):
    return list(DatasetReader(path))


@many
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_metadata_is_named(data, rounds):
    def append(path):
        with DatasetWriter(path, collector) as writer:
            collector.reset()
            writer.extend(collector.next())

    choose, files, refused = random.Random(0), contents(data), 0
    with SyncDataCollector(CountingEnv, frames_per_batch=5, seed=9) as collector:
        for _ in range(rounds):
            if choose.random() < 0.3:
                (data / "metadata.json").write_bytes(mangled(files["metadata.json"], choose))
            else:
                key = choose.choice(list(json.loads(files["metadata.json"])))
                claim(data, **{key: choose.choice(JUNK)})
            before = contents(data)
            refused += is_refused(read, data.parent)
            if is_refused(append, data.parent):
                assert contents(data) == before
            for name, content in files.items():
                (data / name).write_bytes(content)
    assert refused > rounds / 3


@many
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["main_data.hdf5", "episodes-000000002.hdf5", "flat.hdf5"])
def test_a_damaged_hdf5_file_is_named(data, name, rounds):
    file, choose, refused = data / name, random.Random(0), 0
    if is_flat := name == "flat.hdf5":
        with h5py.File(file, "w") as flat:
            for key in "observations", "actions", "rewards", "terminals", "next_observations":
                flat.create_dataset(key, data=np.arange(12.0) % 4, compression="gzip")
    content = file.read_bytes()
    for _ in range(rounds):
        file.unlink()  # HDF5 knows an open file by its inode
        file.write_bytes(mangled(content, choose))
        refused += is_refused(read, file if is_flat else data)
    assert refused > rounds / 10
