import errno
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import threading
import warnings
import zlib
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from tensordict import MemoryMappedTensor, TensorDict
from torch import nn

from rollstream import SyncDataCollector
from rollstream.common.serialization import from_plain, to_plain
from rollstream.testing import CountingEnv
from rollstream.training.checkpoint import file_format, files
from rollstream.training.checkpoint.files import read_checkpoint, write_checkpoint

BACKENDS = ["torch", "memmap"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_change = pytest.mark.parametrize(
    ("old", "new"), [(old, new) for old in [None, *BACKENDS] for new in BACKENDS]
)
LARGE = 1 << 18  # as many floats as are mapped


@pytest.fixture(autouse=True)
def no_backend_variable(monkeypatch):
    monkeypatch.delenv("CKPT_BACKEND", raising=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def numbered(number):
    return {
        "number": number,
        "small": torch.full((3,), number),
        "large": torch.full((LARGE,), number / 1),
    }


def number_in(path):
    state = read_checkpoint(path)
    assert_identical(state, numbered(state["number"]))
    return state["number"]


def assert_identical(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert type(actual) is torch.Tensor and not actual.requires_grad
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert torch.equal(actual, expected)
        return
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert getattr(actual, "_metadata", None) == getattr(expected, "_metadata", None)
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for got, wanted in zip(actual, expected, strict=True):
            assert_identical(got, wanted)
    else:
        assert repr(actual) == repr(expected)


def assert_no_leftovers(path):
    assert os.listdir(path.parent) == [path.name]
    assert path.is_file() or sorted(p.suffix for p in path.iterdir()) == [".index", ".tensors"]


def exit_code(function):
    """Runs it in a fork, which is quick, and may die."""

    def run():
        torch.set_num_threads(1)
        function()

    child = multiprocessing.get_context("fork").Process(target=run)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child.start()
    child.join()
    return child.exitcode


@every_backend
def test_values_come_back_exactly(backend, path):
    floats = torch.arange(2.0 * LARGE)
    state = {
        "plain": [
            None,
            True,
            1,
            -(2**2038),
            0.1,
            -0.0,
            float("nan"),
            1j,
            "",
            "é\ud800",
            b"\xff",
            b"",
        ],
        "torch": (torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")),
        "containers": [(), [], {}, {1}, OrderedDict(b=1, a=2), Counter([3, 3])],
        "keys": dict.fromkeys(
            ["", "a/b", "../x", "\0", "A", "a", "k" * 999, 0, "0", (1, "a"), None], 1
        ),
        "small": [
            torch.tensor(2.5),
            torch.zeros(0, 3),
            torch.zeros(0, 3).long(),
            torch.ones(2, dtype=torch.uint16),
        ],
        "large": [floats.bfloat16(), torch.ones(4 * LARGE + 1, dtype=torch.bool), floats.double()],
        "views": [floats, floats[3:9], floats.view(torch.int32), floats.view(2, -1).T, floats[::2]],
        "wrapped": [nn.Parameter(torch.ones(2)), MemoryMappedTensor.from_tensor(floats)],
        "lazy": [(floats * 1j).conj(), torch.ones(1).expand(5)],
    }
    write_checkpoint(state, path, backend)
    assert_identical(read_checkpoint(path), state)
    assert path.is_dir() == (backend == "memmap")
    assert_no_leftovers(path)


@every_backend
def test_the_states_of_a_real_run(backend, path):
    model = nn.Sequential(nn.Linear(600, 600), nn.BatchNorm1d(600))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    model(torch.randn(4, 600)).square().sum().backward()
    optimizer.step()
    with SyncDataCollector(CountingEnv, frames_per_batch=4, seed=0) as collector:
        collector.next()
        parts = {"model": model, "adam": optimizer, "lr": scheduler, "collector": collector}
        state = {name: part.state_dict() for name, part in parts.items()}
        state["generator"] = torch.get_rng_state()
        write_checkpoint(state, path, backend)
        loaded = read_checkpoint(path)
        assert_identical(loaded, state)
        for name, part in parts.items():
            part.load_state_dict(loaded[name])
    optimizer.step()
    assert torch.equal(
        torch.Generator().set_state(loaded["generator"]).get_state(), state["generator"]
    )


@every_backend
def test_size_follows_what_is_viewed(backend, path):
    large = torch.zeros(10 * LARGE)
    write_checkpoint({"a": large[:LARGE], "again": large[:LARGE]}, path, backend)
    size = sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file())
    assert 4 * LARGE < size < 4.1 * LARGE


def test_an_envs_state_is_encoded_so_that_it_loads_with_weights_only(path):
    state = {"pending": b"", "bytes": b"a", "long": -(2**3000), "short": 2**70, "phase": 1j}
    torch.save(to_plain(state), path)
    assert_identical(from_plain(torch.load(path, weights_only=True)), state)


def test_torch_opens_the_single_file(path):
    write_checkpoint(numbered(1), path)
    assert_identical(torch.load(path, weights_only=True), numbered(1))


def test_the_backend_comes_from_the_argument_then_the_variable(path, monkeypatch):
    for name, is_dir in [("memmap", True), ("torch", False), ("torchsnapshot", True), ("", False)]:
        monkeypatch.setenv("CKPT_BACKEND", name)
        write_checkpoint({}, path)
        assert (path.is_dir(), read_checkpoint(path)) == (is_dir, {})
    monkeypatch.setenv("CKPT_BACKEND", "zip")
    write_checkpoint({}, path, "memmap")
    with pytest.raises(ValueError, match=r"CKPT_BACKEND must be 'torch' or 'memmap'.*'zip'"):
        write_checkpoint({}, path)
    with pytest.raises(ValueError, match=r"backend must be .*'tar'"):
        write_checkpoint({}, path, "tar")


def test_one_file_that_exceeds_the_memory_gets_a_warning(path, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 1000)
    with pytest.warns(UserWarning, match="memmap"):
        write_checkpoint(numbered(1), path)
    assert number_in(path) == 1


@pytest.mark.parametrize(
    "make",
    [
        object,
        lambda: np.float64(1),
        lambda: np.zeros(2),
        lambda: 2**2040,
        lambda: defaultdict(list),
        lambda: TensorDict(),
        lambda: {np.int64(1): 1},
        lambda: {torch.ones(1): 1},
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.ones(2, device="meta"),
        nn.UninitializedParameter,
    ],
)
def test_what_could_not_be_loaded_is_refused_by_its_key(make, path):
    with pytest.raises(TypeError, match=r"state\['hooks'\]\[1\]\[7\]"):
        write_checkpoint({"hooks": [0, {7: make()}]}, path)
    assert not os.listdir(path.parent)


def test_a_state_must_be_a_finite_dict(path):
    endless = {}
    endless["self"] = endless
    for state, message in [(endless, "contains itself"), ([1], "must be a dict")]:
        with pytest.raises(TypeError, match=message):
            write_checkpoint(state, path)


def seal(path, version=1):
    body = path.read_bytes() + b"\nrollstream-state %04d" % version
    path.write_bytes(body + b" %08x\n" % zlib.crc32(body))


def test_the_documented_format_is_read_but_never_as_code(path):
    class MakesADirectory:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("made")),)

    torch.save(numbered(4), path)
    with pytest.raises(ValueError, match="not a rollstream checkpoint"):
        read_checkpoint(path)
    seal(path)
    assert number_in(path) == 4
    torch.save({"a": MakesADirectory()}, path)
    seal(path)
    with pytest.raises(ValueError, match="more than tensors and plain values"):
        read_checkpoint(path)
    assert_no_leftovers(path)


@every_backend
def test_a_newer_format_is_refused(backend, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_format, "FORMAT_VERSION", 2)
        write_checkpoint({}, path, backend)
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        read_checkpoint(path)


@every_backend
def test_damage_is_found_and_named(backend, path):
    write_checkpoint(numbered(1), path, backend)
    for file in [path] if backend == "torch" else list(path.iterdir()):
        whole = file.read_bytes()
        size = len(whole)
        spots = [*range(0, size, size // 20), *range(size - 34, size)]
        flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in spots)
        for damaged in [b"", whole[: size // 2], whole[:-1], whole + b"\0", *flipped, None]:
            if damaged is not None:
                file.write_bytes(damaged)
            elif file != path:
                file.unlink()
            with pytest.raises(ValueError, match="damaged") as caught:
                read_checkpoint(path)
            assert str(file) in str(caught.value)
        file.write_bytes(whole)
    assert number_in(path) == 1
    file.write_bytes(b"")
    write_checkpoint(numbered(2), path, backend)
    assert number_in(path) == 2


def test_what_is_no_checkpoint(path):
    with pytest.raises(FileNotFoundError, match=str(path)):
        read_checkpoint(path)
    write_checkpoint({}, path, "memmap")
    with pytest.raises(ValueError, match="only a part"):
        read_checkpoint(path / "rollstream.index")


@every_backend
def test_loaded_tensors_are_independent_of_the_checkpoint(backend, path):
    write_checkpoint(numbered(1), path, backend)
    kept, changed = read_checkpoint(path), read_checkpoint(path)
    changed["large"].zero_()
    changed["small"].zero_()
    assert number_in(path) == 1
    write_checkpoint(kept, path, backend)
    assert number_in(path) == 1
    for later in [backend, *BACKENDS]:
        write_checkpoint(numbered(2), path, later)
    shutil.rmtree(path)
    assert_identical(kept, numbered(1))


def test_other_peoples_files_are_left_alone(path):
    path.mkdir()
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        write_checkpoint({}, path, "torch")
    (notes := path / "my.tensors").write_text("mine")
    for backend in BACKENDS:
        with pytest.raises(FileExistsError, match="not a checkpoint"):
            write_checkpoint({}, path, backend)
    assert os.listdir(path) == [notes.name]
    notes.unlink()
    write_checkpoint(numbered(1), path, "memmap")
    notes.write_text("mine")
    write_checkpoint(numbered(2), path, "memmap")
    with pytest.raises(FileExistsError, match=r"would delete 'my\.tensors'"):
        write_checkpoint({}, path, "torch")
    assert (number_in(path), notes.read_text()) == (2, "mine")
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(FileExistsError, match="neither"):
        write_checkpoint({}, pipe)


def test_links_are_followed_and_parents_made(path):
    path.symlink_to(target := path.parent / "far" / "away" / "checkpoint")
    for number, backend in enumerate([*BACKENDS, "torch"]):
        write_checkpoint(numbered(number), path, backend)
        assert path.is_symlink() and number_in(target) == number


def write_and_die(path, backend, at_step):
    """Is killed at its nth step that touches the disk, counting each piece of a file."""
    steps = {"write", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir"}

    def watch(frame, event, function):
        nonlocal at_step
        if event == "c_call" and function.__name__ in steps:
            is_piece = function.__name__ == "write"
            if is_piece and len(frame.f_locals.get("view", "")) < LARGE:
                return
            if (at_step := at_step - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    state = numbered(2)
    sys.setprofile(watch)
    write_checkpoint(state, path, backend)
    sys.setprofile(None)


def check_every_kill(path, old, new):
    seen = []
    for step in range(99):
        shutil.rmtree(path.parent)
        path.parent.mkdir()
        if old:
            write_checkpoint(numbered(1), path, old)
        code = exit_code(lambda step=step: write_and_die(path, new, step))
        assert code in (0, -signal.SIGKILL)
        seen.append((number_in(path) if old or path.exists() else 1, path.exists()))
        write_checkpoint(numbered(3), path, BACKENDS[step % 2])
        assert number_in(path) == 3
        assert_no_leftovers(path)
        if code == 0:
            break
    numbers = [number for number, _ in seen]
    assert numbers == sorted(numbers) and numbers.count(1) > 3 and numbers.count(2) > 1
    return all(exists for _, exists in seen)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(old, new, marks=() if old == new == "torch" else pytest.mark.exhaustive)
        for old in [None, *BACKENDS]
        for new in BACKENDS
    ],
)
def test_a_kill_at_any_step_leaves_a_whole_checkpoint(old, new, path):
    is_always_there = check_every_kill(path, old, new)
    if old == new or (old and sys.platform == "linux"):
        assert is_always_there


@pytest.mark.parametrize(
    "order", [BACKENDS, pytest.param(BACKENDS[::-1], marks=pytest.mark.exhaustive)]
)
def test_a_kill_where_names_cannot_be_exchanged(order, path, monkeypatch):
    monkeypatch.setattr(files, "_exchange", lambda *paths: False)
    assert not check_every_kill(path, *order)


@every_change
def test_a_full_disk_leaves_the_previous_one(old, new, path):
    def write():
        for limit in (100, LARGE):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            with pytest.raises(OSError, match=f"Cannot write the checkpoint {path}") as caught:
                write_checkpoint(numbered(2), path, new)
            assert caught.value.errno == errno.EFBIG

    if old:
        write_checkpoint(numbered(1), path, old)
    assert exit_code(write) == 0
    if old:
        assert number_in(path) == 1
        assert_no_leftovers(path)
    else:
        assert not os.listdir(path.parent)


@every_backend
def test_data_is_synced_before_it_is_named_and_the_name_after(backend, path, monkeypatch):
    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, number_in(path)))

    write_checkpoint(numbered(1), path, backend)
    synced = []
    monkeypatch.setattr(os, "fsync", fsync)
    write_checkpoint(numbered(2), path, backend)
    parts = [path] if backend == "torch" else list(path.iterdir())
    assert {(file.stat().st_ino, 1) for file in parts} <= set(synced)
    assert (parts[0].parent.stat().st_ino, 2) in synced


def test_writers_and_a_reader_at_once(path):
    def write(number):
        for turn in range(12):
            write_checkpoint(numbered(number), path, "torch" if turn % 4 == 3 else "memmap")
        finished.append(number)

    finished = []
    write_checkpoint(numbered(0), path)
    writers = [threading.Thread(target=write, args=(number,)) for number in (1, 2)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert number_in(path) in (0, 1, 2)
    assert sorted(finished) == [1, 2]
    assert_no_leftovers(path)
