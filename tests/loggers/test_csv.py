"""CSV files, read back with the standard library."""

import csv
import math
import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from rollstream.loggers import (
    AveragingLogger,
    CSVLogger,
    Histogram,
    Hyperparameters,
    Scalars,
    ThrottledLogger,
    Video,
)
from tests.loggers.support import film


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, strict=True))
    assert not any(None in row or None in row.values() for row in rows)
    return [{name: cell for name, cell in row.items() if cell} for row in rows]


def test_late_names_and_a_resume_lose_nothing_even_without_close(tmp_path):
    path = tmp_path / "new" / "log.csv"
    first = CSVLogger(path)
    path.chmod(0o640)
    first.log({"a": 0.1 + 0.2}, iteration=1, env_step=2**60 + 1)
    first.log({"g": Scalars({"x": math.nan, "é": -math.inf})}, iteration=2)
    with CSVLogger(path) as resumed:
        resumed.log({"h": Histogram([1, 3]), "v": Video(film()), "a": -1e-9}, iteration=2)
    summary = {"h.count": "2", "h.mean": "2.0", "h.std": "1.0", "h.min": "1.0", "h.max": "3.0"}
    assert read(path) == [
        {"iteration": "1", "env_step": str(2**60 + 1), "a": "0.30000000000000004"},
        {"iteration": "2", "g/x": "nan", "g/é": "-inf"},
        {"iteration": "2", "a": "-1e-09", "v": "Video(3 frames of 5x4)", **summary},
    ]
    del first
    assert os.listdir(path.parent) == ["log.csv"]
    assert path.stat().st_mode & 0o777 == 0o640


def test_formulas_stay_text_and_numbers_stay_numbers(path):
    risky = ["=1+1", "+1", "-A1", "@SUM(1)", "\t=1", " =1", "'=1"]
    harmless = ['a,"b"\r=1\nc', -3, -0.5, None, True]
    settings = Hyperparameters({str(i): value for i, value in enumerate(risky + harmless)})
    for iteration in range(2):
        with CSVLogger(path) as logger:
            logger.log({"run": settings, "=A1": -1, "'=A1": -2}, iteration=iteration)
            logger.log({"long": Hyperparameters({str(iteration): "x" * 200_000})}, iteration=0)
    rows = read(path)
    for row in rows[::2]:
        assert list(row.values())[1:-2] == ["'" + text for text in risky] + list(map(str, harmless))
        assert list(row.items())[-2:] == [("'=A1", "-1"), ("''=A1", "-2")]
    assert rows[3]["long.1"] == "x" * 32_767


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "iteration,env_step,a\n2,,0.25\n"),
        ("iteration,env_step,a\n1,8,0.5", "iteration,env_step,a\n1,8,0.5\n2,,0.25\n"),
        (
            "\ufeffiteration,env_step\r\n1,8\r\n",
            "\ufeffiteration,env_step,a\r\n1,8,\r\n2,,0.25\r\n",
        ),
        ("iteration;env_step;a\n1;8;0,5\n", "iteration;env_step;a\n1;8;0,5\n2;;0,25\n"),
        ("iteration\tenv_step\ta\n1\t1,000\t\n", "iteration\tenv_step\ta\n1\t1,000\t\n2\t\t0.25\n"),
        ('"a", env_step, iteration\n5,8,1\n', '"a", env_step, iteration\n5,8,1\n0.25,,2\n'),
        (
            "My run\n\niteration,env_step\n1,8,a note\n",
            "My run\n\niteration,env_step,,a\n1,8,a note,\n2,,,0.25\n",
        ),
    ],
)
def test_a_file_that_was_saved_again_keeps_its_style(path, before, after):
    path.write_bytes(before.encode())
    CSVLogger(path).log({"a": 0.25}, iteration=2)
    assert path.read_bytes().decode() == after


def test_the_file_is_saved_or_removed_during_the_run(path):
    logger = CSVLogger(path)
    logger.log({"a": 1, "-b": 2}, iteration=0)
    path.write_text("iteration,env_step,-b,a\n0,,2,1\n")
    logger.log({"a": 3, "-b": 4}, iteration=1)
    assert path.read_text() == "iteration,env_step,-b,a\n0,,2,1\n1,,4,3\n"
    path.unlink()
    logger.log({"a": 5}, iteration=2)
    assert read(path) == [{"iteration": "2", "a": "5"}]


def test_a_line_that_was_cut_short_spoils_no_other(path):
    path.write_text('iteration,env_step,text,a\n1,8,"x, ')
    with pytest.warns(RuntimeWarning, match="cut short"):
        CSVLogger(path).log({"a": 1}, iteration=2)
    assert read(path) == [
        {"iteration": "1", "env_step": "8", "text": "x, "},
        {"iteration": "2", "a": "1"},
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"name,age\nAda,36\n", "is not a log"),
        ("iteration,env_step\n".encode("utf-16"), "not UTF-8"),
        (b'iteration,env_step\n1,"8\n2,16\n', "line 2, is not CSV"),
    ],
)
def test_other_files_are_refused_and_left_alone(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        CSVLogger(path)
    assert path.read_bytes() == data


def test_bad_paths_are_named(tmp_path):
    with pytest.raises(ValueError, match="is not a file"):
        CSVLogger(tmp_path)
    with pytest.raises(ValueError, match="must be a local path"):
        CSVLogger("file:///log.csv")
    with pytest.raises(TypeError, match="must be a path"):
        CSVLogger(None)


@contextmanager
def files_end_at(size):
    """As on a full disk, a write stops part of the way."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_warns_once_and_leaves_whole_rows(path):
    logger = CSVLogger(path)
    logger.log({"a": 1}, iteration=0)
    with pytest.warns(RuntimeWarning, match="CSVLogger failed with OSError") as caught:
        with files_end_at(path.stat().st_size + 5):
            logger.log({"a": 0.123456}, iteration=1)
            logger.log({"a long new name": 1}, iteration=2)
    logger.log({"a": 4}, iteration=3)
    logger.close()
    assert len(caught) == 1
    assert path.read_text() == "iteration,env_step,a\n0,,1\n3,,4\n"
    assert os.listdir(path.parent) == ["log.csv"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_in_the_middle_of_a_rewrite(path):
    logger = CSVLogger(path)
    if (pid := os.fork()) == 0:
        try:
            logger.log({"a": 1}, iteration=0)
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            logger.log({"b": 2}, iteration=1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    CSVLogger(path).log({"b": 3}, iteration=1)
    assert read(path) == [{"iteration": "0", "a": "1"}, {"iteration": "1", "b": "3"}]


def test_threads_lose_no_row(path):
    def write(thread):
        for i in range(30):
            logger.log({f"{thread}/{i // 10}": i}, iteration=i)

    with CSVLogger(path) as logger, ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    with path.open(newline="") as file:
        cells = [cell for row in csv.DictReader(file) for cell in row.items() if "/" in cell[0]]
    expected = [(f"{thread}/{i // 10}", str(i)) for thread in "abc" for i in range(30)]
    assert sorted(cell for cell in cells if cell[1]) == sorted(expected)


def test_a_second_logger_is_refused_until_the_first_is_closed(path):
    path.with_name("link.csv").symlink_to(path)
    with CSVLogger(path) as first:
        first.log({"a": 1}, iteration=0)
        with pytest.raises(ValueError, match=r"Another logger is writing to .*log\.csv"):
            CSVLogger(path.with_name("link.csv"))
        first.log({"b": 2}, iteration=1)
    with CSVLogger(path) as second:
        second.log({"a": 3}, iteration=2)
    assert path.read_text() == "iteration,env_step,a,b\n0,,1,\n1,,,2\n2,,3,\n"


def test_loggers_that_one_process_leaves_open_lose_no_row(path):
    def write(name):
        for i in range(20):
            loggers[name].log({f"{name}{i}": i}, iteration=i)

    loggers = {name: CSVLogger(path) for name in "ab"}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, "ab"))
    cells = [cell for row in read(path) for cell in row.items() if cell[0] != "iteration"]
    assert sorted(cells) == sorted((f"{name}{i}", str(i)) for name in "ab" for i in range(20))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_process_leaves_no_lock_though_its_fork_lives(path):
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            ours.close()
            with CSVLogger(path):
                if os.fork() == 0:
                    theirs.send(b"forked")
                theirs.recv(1)
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        assert ours.recv(6) == b"forked"
        with pytest.raises(ValueError, match="Another logger"):
            CSVLogger(path)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        CSVLogger(path).close()
    assert os.listdir(path.parent) == ["log.csv"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("wrapper", [AveragingLogger, ThrottledLogger])
@pytest.mark.parametrize("child_logs", [False, True])
def test_a_fork_writes_none_of_its_parents_rows(path, wrapper, child_logs):
    with wrapper(CSVLogger(path), iterations=100) as logger:
        for iteration in range(3):
            logger.log({"a": 1}, iteration=iteration)
        if (pid := os.fork()) == 0:
            try:
                if child_logs:
                    logger.log({"b": 2}, iteration=2)
                logger.close()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
    rows = read(path)
    assert rows.count({"iteration": "2", "a": "1"}) == 1
    assert rows.count({"iteration": "2", "b": "2"}) == child_logs
