import errno
import io
import os
import resource
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack

from rollstream.replay import LazyMemmapStorage, LazyTensorStorage, ListStorage
from rollstream.training.checkpoint.files import read_checkpoint, write_checkpoint
from tests.replay.support import every_storage, prioritized, rows, uniform
from tests.support.collectors import assert_same

COMPACT = dict(compact_keys=["observation"])


def serialized(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def reloaded(buffer):
    return torch.load(io.BytesIO(serialized(buffer.state_dict())), weights_only=True)


@contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@every_storage
@pytest.mark.parametrize("make", [uniform, partial(prioritized, **COMPACT)])
@pytest.mark.parametrize("written", [0, pytest.param(5, marks=pytest.mark.exhaustive), 19])
def test_a_resumed_buffer_goes_on_as_the_original(make, storage, written):
    original, resumed = make(8, storage), make(8, generator=torch.Generator())
    original.update_priority(original.extend(rows(0, written)), torch.arange(written) + 0.5)
    original.beta = 0.9
    resumed.extend(TensorDict(rows(0, 3).to_dict(), 3).set("other", torch.ones(3)))
    resumed.load_state_dict(reloaded(original))
    assert (len(resumed), resumed.write_count) == (min(written, 8), written)
    for start in range(written, written + 9, 3):
        for buffer in (original, resumed):
            buffer.extend(rows(start, start + 3))
        assert_same(resumed.sample(40), original.sample(40))


def test_text_ragged_entries_and_unlike_agents_are_kept():
    def row(n):
        agents = lazy_stack([TensorDict(wheels=torch.ones(4) * n), TensorDict(legs=torch.ones(2))])
        return TensorDict(items=torch.arange(n), agents=agents, text="x" * n)

    original, resumed = uniform(4, ListStorage), uniform(4, ListStorage)
    original.extend(lazy_stack([row(1), row(2)]))
    resumed.load_state_dict(reloaded(original))
    resumed.add(row(3))
    for n, found in zip((1, 2, 3), resumed[:], strict=True):
        assert (found["items"].tolist(), found["text"]) == (list(range(n)), "x" * n)
        for agent in (0, 1):
            assert_same(found["agents"][agent], row(n)["agents"][agent])
    with pytest.raises(ValueError, match="use ListStorage"):
        uniform(4).load_state_dict(original.state_dict())


def test_objects_that_need_unpickling_are_refused_by_key():
    buffer = uniform(2)
    buffer.extend(rows(0, 2).set("span", NonTensorStack(slice(1), slice(2))))
    with pytest.raises(TypeError, match="'span'"):
        buffer.state_dict()


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_a_state_is_a_copy_of_only_the_filled_part(storage):
    buffer = prioritized(100_000, storage, **COMPACT)
    buffer.extend(rows(0, 100))
    state = buffer.state_dict()
    before = serialized(state)
    assert len(before) < 16_000
    for _ in range(2):
        buffer.extend(rows(100, 100_100))
        buffer.update_priority(0, 9)
        assert serialized(state) == before
        buffer.load_state_dict(state)
        assert_same(buffer[:], rows(0, 100))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("format_version"), "not a rollstream replay buffer"),
        (lambda s: s.update(format_version=2), "Upgrade"),
        (lambda s: s.update(prioritized(9, **COMPACT).state_dict()), "max_size=9"),
        (lambda s: s.update(uniform(8, **COMPACT).state_dict()), "prioritized=False"),
        (lambda s: s.update(prioritized(8).state_dict()), r"compact_keys=\[\]"),
        (lambda s: s.update(write_count=4), "damaged"),
        (lambda s: s.update(generator=torch.zeros(3, dtype=torch.uint8)), "damaged"),
        (lambda s: s.pop("beta"), "damaged"),
        (lambda s: s["priorities"]["masses"].fill_(torch.nan), "damaged"),
        (lambda s: s["columns"][0].update(values=[1] * 5), "damaged"),
        (lambda s: s["columns"].pop(1), "damaged"),
        (lambda s: s["columns"][2]["links"][0].fill_(6), "damaged"),
    ],
)
def test_a_refused_load_changes_nothing(change, message):
    source, buffer, twin = (prioritized(8, **COMPACT) for _ in range(3))
    source.extend(rows(20, 25))
    source.sample(1)
    for each in (buffer, twin):
        each.extend(rows(0, 3))
    change(state := source.state_dict())
    with pytest.raises(ValueError, match=message):
        buffer.load_state_dict(state)
    assert_same(buffer.sample(30), twin.sample(30))


def test_a_full_disk_is_an_error_that_changes_nothing(tmp_path):
    buffer = uniform(10_000, partial(LazyMemmapStorage, scratch_dir=tmp_path), **COMPACT)

    def refused(function, *arguments):
        with pytest.raises(OSError, match=f"cannot reserve .* in {tmp_path}") as caught:
            with limit(resource.RLIMIT_FSIZE, 100):
                function(*arguments)
        return caught.value.errno == errno.EFBIG

    assert refused(buffer.extend, rows(0, 50)) and len(buffer) == 0
    buffer.extend(rows(0, 50))
    assert refused(buffer.extend, rows(50, 150)[::2])  # needs more spare frames
    assert refused(buffer.state_dict)
    assert refused(buffer.load_state_dict, buffer.state_dict())
    assert_same(buffer[:], rows(0, 50))


@pytest.mark.parametrize("has_fallocate", [True, False])
def test_scratch_files_are_nameless_have_no_holes_and_go(has_fallocate, tmp_path, monkeypatch):
    def scratch_files():
        links = [f"/dev/fd/{name}" for name in os.listdir("/dev/fd")]
        return [os.stat(link) for link in links if str(tmp_path) in os.path.realpath(link)]

    if not has_fallocate:
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    buffer = uniform(100_000, partial(LazyMemmapStorage, scratch_dir=tmp_path / "made"))
    buffer.extend(rows(0, 5))
    assert_same(buffer[:], rows(0, 5))
    assert not os.listdir(tmp_path / "made")
    if sys.platform == "linux":
        assert sum(file.st_blocks * 512 for file in scratch_files()) >= 100_000 * (8 + 12 + 12)
    del buffer
    assert not scratch_files()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings in RLIMIT_DATA")
@pytest.mark.exhaustive
def test_a_memmap_buffer_is_saved_and_loaded_without_the_memory_for_it(tmp_path):
    size = 96 << 20

    def spare_memory(amount):
        status = psutil.Process().memory_info()
        return limit(resource.RLIMIT_DATA, status.data + amount)

    def batch(number):  # from numpy, since the stacks of torch's threads would count as memory
        return TensorDict({"frame": np.full((4, 1 << 18), number, np.uint8)}, 4)

    storage = partial(LazyMemmapStorage, scratch_dir=tmp_path)
    original, resumed = uniform(size >> 18, storage), uniform(size >> 18, storage)
    with spare_memory(size // 2):
        for number in range(size >> 20):
            original.extend(batch(number))
        write_checkpoint(original.state_dict(), tmp_path / "saved", "memmap")
    with spare_memory(size + size // 2):  # the limit counts a private mapping, though it is unused
        resumed.load_state_dict(read_checkpoint(tmp_path / "saved"))
    for number in (0, 41, 95):
        assert_same(resumed[4 * number : 4 * number + 4], batch(number))
