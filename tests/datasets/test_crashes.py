"""Whenever a writer is stopped, and however, what it reported is there, and a new one appends."""

import errno
import itertools
import os
import random
import resource
import signal
import sys
import threading
import time
import traceback
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from rollstream import SyncDataCollector
from rollstream.common import files, interrupts
from rollstream.datasets import DatasetWriter, shard, store
from rollstream.testing import CountingEnv
from tests.datasets.envs import Sampled, counting
from tests.datasets.support import assert_whole, load, record

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def fork(work):
    """Runs `work(report)` in a child, which is quick to start. Returns it, and its reports."""
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        return pid, os.fdopen(reading)
    try:
        work(lambda number: os.write(writing, b"%d\n" % number))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def finish(pid, reports):
    with reports:
        numbers = [int(line) for line in reports]
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), numbers


def at_line(number, act):
    """Acts before the writer's file handling runs its `number`th different line."""
    seen = set()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (store.__file__, shard.__file__, files.__file__):
            return None
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_back.f_lineno
        if frame.f_code.co_filename == files.__file__:  # once for each file that is written
            place = tuple(line for _, line in traceback.walk_stack(frame))
        if event == "line" and place not in seen:
            seen.add(place)
            if len(seen) == number:
                act()
        return trace

    sys.settrace(trace)


def assert_sound(path, reported):
    if not (path / "data").exists():
        assert not reported
        return 0
    episodes = load(path)
    assert len(episodes) >= reported
    for episode in episodes:
        assert_whole(episode)
    return len(episodes)


def assert_appends(path, count):
    (batch,) = record(path, frames=10)
    assert assert_sound(path, count) == count + batch["next", "done"].sum()
    assert not [*path.rglob("*.partial")]


def write(path, report, before=lambda: None, batches=1):
    collector = SyncDataCollector(counting, frames_per_batch=10)
    before()
    writer = DatasetWriter(path, collector)
    for batch in itertools.islice(collector, batches):
        writer.extend(batch)
        writer.flush()
        report(writer.episodes)


@pytest.mark.parametrize("stride", [53, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.timeout(600)  # the exhaustive cells fork once for each of several hundred lines
def test_a_kill_at_each_line(tmp_path, is_new, stride):
    record(tmp_path / "imports", frames=10)
    for line in itertools.count(1, stride):
        path = tmp_path / str(line)
        if not is_new:
            record(path, frames=10)
        earlier = assert_sound(path, 0)
        trap = partial(at_line, line, lambda: os.kill(os.getpid(), signal.SIGKILL))
        code, reports = finish(*fork(partial(write, path, before=trap)))
        assert_appends(path, assert_sound(path, max([earlier, *reports])))
        if code != -signal.SIGKILL:
            break
    assert code == 0 and line > 100


@pytest.mark.parametrize("kills", [2, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_kills_from_outside_on_one_growing_dataset(tmp_path, kills):
    record(tmp_path, frames=10)
    for delay in np.random.default_rng(0).uniform(0, 0.02, kills):
        pid, reports = fork(partial(write, tmp_path, batches=10))
        first = int(reports.readline())
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)
        count = assert_sound(tmp_path, max([first, *finish(pid, reports)[1]]))
    assert_appends(tmp_path, count)


def test_a_writer_in_another_process_holds_the_folder_until_it_is_killed(tmp_path):
    def hold(report):
        with DatasetWriter(tmp_path):
            report(0)
            signal.pause()

    pid, reports = fork(hold)
    try:
        reports.readline()
        with pytest.raises(ValueError, match="Another writer"):
            DatasetWriter(tmp_path)
    finally:
        os.kill(pid, signal.SIGKILL)
        finish(pid, reports)
    assert_appends(tmp_path, 0)


@pytest.mark.filterwarnings("ignore:Episode .* is left out")
@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_ctrl_c_at_each_line_leaves_a_writer_that_goes_on(tmp_path, stride):
    def interrupt():
        raise KeyboardInterrupt

    for line in itertools.count(1, stride):
        path = tmp_path / str(line)
        with SyncDataCollector(counting, frames_per_batch=10) as collector:
            with DatasetWriter(path, collector) as writer:
                try:
                    at_line(line, interrupt)
                    writer.extend(collector.next())
                    writer.flush()
                    break
                except KeyboardInterrupt:
                    pass
                finally:
                    sys.settrace(None)
                writer.extend(collector.next())
        assert assert_sound(path, 0) == writer.episodes
    assert line > 50


def at_any_line(number, act):
    """Acts before the `number`th line that the package runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        is_shield = file == interrupts.__file__
        if not is_shield and os.path.dirname(file) != os.path.dirname(store.__file__):
            return None
        if event == "line" and next(lines) == number:
            act()
        return trace

    sys.settrace(trace)


@pytest.mark.filterwarnings("ignore:Episode .* is left out")
@pytest.mark.parametrize("rounds", [3, pytest.param(60, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("is_signal", [True, False])
def test_ctrl_c_in_extend_or_close(tmp_path, is_signal, rounds):
    """A signal loses nothing. An exception from elsewhere may lose episodes, but tears none."""

    def interrupt():
        pressed.append(True)
        if not is_signal:
            raise KeyboardInterrupt
        signal.raise_signal(signal.SIGINT)

    def press_during(call, *arguments):
        pressed.clear()
        try:
            at_any_line(lines.randrange(15, 330), interrupt)
            call(*arguments)
            assert not pressed
        except KeyboardInterrupt:
            sys.settrace(None)
            signal.signal(signal.SIGINT, signal.default_int_handler)
        finally:
            sys.settrace(None)

    lines, pressed = random.Random(0), []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with SyncDataCollector(partial(CountingEnv, 4), frames_per_batch=6) as collector:
            for number in range(rounds):
                collector.reset()
                writer = DatasetWriter(path := tmp_path / str(number), collector)
                for _ in range(4):
                    press_during(writer.extend, batch := collector.next())
                    batch.zero_()
                press_during(writer.close)
                DatasetWriter(path).close()  # the folder is free
                assert assert_sound(path, 6 if is_signal else 0) == writer.episodes
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_fork_is_refused_and_leaves_the_files_alone(tmp_path):
    def work(report):
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
        for call in partial(writer.extend, second), writer.flush, partial(writer.follow, collector):
            with pytest.raises(RuntimeError, match="only in the process that made it"):
                call()
        writer.close()

    def write_and_pause():
        at_any_line(20, lambda: (turn.wait(), turn.wait()))
        writer.extend(first)

    with SyncDataCollector(CountingEnv, frames_per_batch=10) as collector:
        with DatasetWriter(tmp_path, collector) as writer:
            first, second, turn = collector.next(), collector.next(), threading.Barrier(2)
            (thread := threading.Thread(target=write_and_pause)).start()
            turn.wait()
            code, _ = finish(*fork(work))
            stored = len(load(tmp_path))
            turn.wait(), thread.join()
            assert (code, stored) == (0, 0)
            with pytest.raises(ValueError, match="Another writer"):
                DatasetWriter(tmp_path)
            writer.extend(second)
    assert assert_sound(tmp_path, 4) == 4


@pytest.mark.parametrize("failing", ["episodes-", "main_data.hdf5", "metadata.json"])
def test_a_full_disk(tmp_path, failing):
    """A limit on the size of files fails a write part of the way, as a full disk does."""
    wide = spaces.Box(-1 / 3, 1 / 3, (2000,) if failing == "metadata.json" else (1,), np.float32)
    env = partial(Sampled, wide, spaces.Discrete(2))
    record(tmp_path, env, frames=250 if failing == "main_data.hdf5" else 10, seed=0)
    before = len(load(tmp_path))
    limit = 500 if failing == "episodes-" else (tmp_path / "data" / failing).stat().st_size - 100

    def work(report):
        options = dict(frames_per_batch=1, max_frames_per_traj=1)
        collector = SyncDataCollector(env, **options)
        writer = DatasetWriter(tmp_path, collector)
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most))
        with pytest.raises(OSError, match=f"{failing}.*saved before are safe") as caught:
            writer.extend(collector.next())
            writer.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        assert caught.value.errno == errno.EFBIG
        report(writer.episodes), report(len(load(tmp_path)))
        writer.extend(collector.next())
        writer.close()

    assert finish(*fork(work)) == (0, [before, before])
    assert list(map(len, load(tmp_path)[before:])) == [1, 1]
