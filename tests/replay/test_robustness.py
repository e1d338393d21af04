"""Forks, Ctrl-C, impossible sizes and damaged states."""

import copy
import itertools
import os
import pickle
import random
import signal
import sys
import threading
from functools import partial

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.utils.data import DataLoader

from rollstream.replay import LazyMemmapStorage, LazyTensorStorage, ListStorage, storages
from tests.replay.support import contents, every_storage, prioritized, rows, rows_of, uniform
from tests.support.collectors import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

compact = partial(prioritized, compact_keys=["observation"])
every_kind = pytest.mark.parametrize("make", [uniform, compact])


def forked(work):
    """Forks now. What it returns lets the child work, and gives its result or its error."""
    (wait, go), (answer, reply) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
            os.read(wait, 1)
            try:
                result = work()
            except Exception as error:
                result = error
            os.write(reply, pickle.dumps(result))
        finally:
            os._exit(0)
    os.close(wait), os.close(reply)

    def finish():
        os.write(go, b"!"), os.close(go)
        with os.fdopen(answer, "rb") as file:
            result = file.read()
        os.waitpid(pid, 0)
        return pickle.loads(result)

    return finish


def numbers(buffer):
    """Of the rows that are sampled, each of which must be whole."""
    sample = buffer.sample(200)
    assert_same(contents(sample), rows_of(sample["number"]))
    return sorted(set(sample["number"].tolist()))


@every_kind
@every_storage
def test_a_fork_has_the_rows_of_that_moment_or_refuses(make, storage):
    buffer = make(4, storage)
    buffer.extend(rows(0, 4))
    assert forked(partial(numbers, buffer))() == [0, 1, 2, 3]
    reads = partial(numbers, buffer), lambda: buffer.state_dict()["write_count"]
    children = [forked(read) for read in reads]
    buffer.extend(rows(10, 12))
    found = [finish() for finish in children]
    if storage is LazyMemmapStorage:
        assert all("the parent has since written" in str(error) for error in found)
    else:
        assert found == [[0, 1, 2, 3], 4]


@every_kind
@every_storage
def test_a_fork_never_changes_its_parents_rows(make, storage):
    def write():
        buffer.update_priority(buffer.extend(rows(20, 24)), 1.5)
        return numbers(buffer)

    buffer = make(4, storage)
    while_empty = forked(write)
    buffer.extend(rows(0, 4))
    assert while_empty() == [20, 21, 22, 23]
    if storage is LazyMemmapStorage:
        assert "A forked process cannot extend" in str(forked(write)())
    else:
        assert forked(write)() == [20, 21, 22, 23]
    assert numbers(buffer) == [0, 1, 2, 3]


def at_line(number, act):
    """Acts before this thread's `number`th line in the package."""
    lines = itertools.count()

    def trace(frame, event, _):
        if "/rollstream/replay/" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == number:
            act()
        return trace

    sys.settrace(trace)


@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_a_fork_while_another_thread_writes(storage, stride):
    def write(line):
        at_line(line, lambda: (paused.append(True), turn.wait(), turn.wait()))
        buffer.extend(rows(3, 6))
        sys.settrace(None)
        if not paused:
            turn.wait(), turn.wait()

    outcomes = set()
    for line in itertools.count(0, stride):
        buffer, turn, paused = compact(4, storage), threading.Barrier(2), []
        buffer.extend(rows(0, 3))
        (thread := threading.Thread(target=write, args=[line])).start()
        turn.wait()
        found = forked(partial(numbers, buffer))()
        turn.wait(), thread.join()
        outcomes.add("refused" if "since written" in str(found) else str(found))
        assert numbers(buffer) == [2, 3, 4, 5]
        if not paused:
            break
    refusals = {"refused"} if storage is LazyMemmapStorage else set()
    assert outcomes == {"[0, 1, 2]", "[2, 3, 4, 5]", *refusals}


@pytest.mark.parametrize("make", [compact, pytest.param(uniform, marks=pytest.mark.exhaustive)])
def test_each_worker_and_epoch_draws_other_rows_and_a_seed_repeats_them(make):
    def draws():
        buffer = make(1000)
        buffer.extend(rows(0, 1000))

        def draw(_):
            return tuple(buffer.sample(8)["index"].tolist())

        loader = DataLoader(
            range(2), num_workers=2, collate_fn=draw, multiprocessing_context="fork"
        )
        return [*loader, *loader, draw(None)]

    first = draws()
    assert len(set(first)) == 5 and draws() == first


def summary(buffer):
    state = buffer.state_dict()
    drawn = bytes(state["generator"].tolist())
    return numbers(buffer), state["priorities"]["masses"].tolist(), buffer.write_count, drawn


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("call", ["extend", "sample", "update_priority", "load_state_dict"])
def test_ctrl_c_at_any_line_does_all_or_nothing(call, stride):
    def interrupt():
        raise KeyboardInterrupt

    def filled():
        buffer = compact(4)
        buffer.extend(rows(0, 3))
        return buffer

    other = compact(4, generator=torch.Generator().manual_seed(5))
    other.extend(rows(10, 16))
    arguments = dict(
        extend=[rows(3, 6)],
        sample=[5],
        update_priority=[[0, 2], [2.0, 3.0]],
        load_state_dict=[other.state_dict()],
    )[call]
    getattr(done := filled(), call)(*arguments)
    allowed = summary(filled()), summary(done)
    for line in itertools.count(0, stride):
        buffer = filled()
        try:
            at_line(line, interrupt)
            getattr(buffer, call)(*arguments)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert summary(buffer) in allowed
    assert line > 20


@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_real_signals_leave_whole_rows_and_a_free_lock(storage):
    buffer, delays = compact(16, storage), random.Random(0)
    buffer.extend(rows(0, 16))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(40):
            batch = rows(buffer.write_count, buffer.write_count + 5)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3), 0.2)
                try:
                    buffer.extend(batch)
                    while True:
                        buffer.update_priority(buffer.sample(4)["index"], 2.0)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, 0)
            found = []
            thread = threading.Thread(target=lambda: found.extend(buffer[:]["number"].tolist()))  # noqa: B023
            thread.daemon = True
            thread.start(), thread.join(60)
            assert sorted(found) == list(range(buffer.write_count - 16, buffer.write_count))
            assert set(numbers(buffer)) <= set(found)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@every_storage
@pytest.mark.parametrize("size", [10**18, 10**30])
def test_an_impossible_number_of_rows_is_refused_at_once(storage, size):
    with pytest.raises((MemoryError, OSError), match=rf"{size:,} bytes.*ower max_size"):
        storage(size)


@every_storage
def test_impossibly_large_rows_and_samples_are_refused(storage):
    buffer = uniform(10**8, storage)
    with pytest.raises(
        (MemoryError, OSError), match=r"10,000,000,000,000,000 bytes.*max_size"
    ) as e:
        buffer.extend(TensorDict(frame=torch.zeros(1, 1).byte().expand(1, 10**8), batch_size=[1]))
    assert "LazyMemmapStorage" in str(e.value)
    assert len(buffer) == 0
    buffer = prioritized(4, storage)
    buffer.extend(rows(0, 2))
    with pytest.raises(MemoryError, match=r"1,000,000,000,000,000 rows.*Lower batch_size"):
        buffer.sample(10**15)


def test_a_buffer_that_will_outgrow_memory_warns(monkeypatch):
    monkeypatch.setattr(storages, "available_memory", lambda: 32 * 10**6)
    with pytest.warns(
        RuntimeWarning, match="takes 0.3 GB.* about 1,000,000 rows.*LazyMemmapStorage"
    ):
        uniform(10**7).extend(rows(0, 2))


JUNK = [None, -1, 0, 3, 2**70, float("nan"), "x", (), [(1, 2)], {}, torch.zeros(()), torch.ones(2)]


def places(value):
    """Each container in a state, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("rounds", [80, pytest.param(5000, marks=pytest.mark.exhaustive)])
def test_a_damaged_state_is_named_or_gives_a_working_buffer(rounds):
    def row(n):
        agents = lazy_stack([TensorDict(wheels=torch.ones(4)), TensorDict(legs=torch.ones(2))])
        branch = TensorDict(x=torch.ones(2), batch_size=[2])
        return rows_of(n).update(dict(items=torch.arange(n), agents=agents, text="x", pair=branch))

    source, buffer, choose = compact(4, ListStorage), compact(4, ListStorage), random.Random(0)
    source.extend(lazy_stack([row(n) for n in range(6)]))
    buffer.extend(rows(10, 13))
    sound, own, refused = source.state_dict(), buffer.state_dict(), 0
    for _ in range(rounds):
        state = copy.deepcopy(sound)
        holder, key = choose.choice(list(places(state)))
        if choose.random() < 0.2:
            del holder[key]
        elif torch.is_tensor(holder[key]) and choose.random() < 0.5:
            holder[key] = choose.choice([holder[key][1:], holder[key][None], holder[key].half()])
        else:
            holder[key] = choose.choice(JUNK)
        try:
            buffer.load_state_dict(state)
        except ValueError as error:
            assert "state" in str(error)
            assert_same(buffer[:], rows(10, 13))
            assert torch.equal(buffer.state_dict()["generator"], own["generator"])
            refused += 1
        else:
            assert buffer.sample(8)["priority_weight"].isfinite().all()
            buffer.load_state_dict(own)
    assert refused > rounds / 2
