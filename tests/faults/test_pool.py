"""The pool alone, under Ctrl-C, forks and suspension. Its workers here need no torch."""

import contextlib
import gc
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rollstream.workers import launcher, suspensions
from rollstream.workers.errors import WorkerError, WorkerTimeout
from rollstream.workers.pickling import Pickled
from rollstream.workers.pool import Pool
from rollstream.workers.shared_memory import SharedArrays
from tests.support import leftovers
from tests.support.echo import Echo
from tests.support.scripts import run_python

pytestmark = [
    pytest.mark.process_only,
    pytest.mark.filterwarnings("error", "ignore:.*fork.*:DeprecationWarning"),
]


def whole_life(pools):
    """Every kind of call, with small and large messages and with shared memory."""
    pools.append(pool := Pool(60, 60, ()))
    shared_memory = SharedArrays()
    shared_memory.view(shared_memory.allocate((8,), "uint8"))
    pool.gather([pool.start(index, Echo, shared_memory) for index in (0, 1)])
    for size in [1, 100_000] * 5:
        values = [os.urandom(size) for _ in pool.workers]
        assert pool.gather([pool.submit(w, "echo", v) for w, v in enumerate(values)]) == values
    pool.gather([pool.start(1, Echo)])
    pool.close()


@contextlib.contextmanager
def ctrl_c_at(moment):
    """Raises at the n-th place where Python can run a signal handler: a call's start or end."""
    count = 0

    def profile(frame, event, _):
        nonlocal count
        if event in ("call", "c_return") and frame.f_code.co_name not in ("ctrl_c_at", "__exit__"):
            if event == "call" and frame.f_code.co_flags & 0x20:  # a generator may be closing
                return
            count += 1
            if count == moment:
                raise KeyboardInterrupt

    gc.disable()  # the finalizers of others' garbage would swallow it
    sys.setprofile(profile)
    try:
        yield lambda: count
    finally:
        sys.setprofile(None)
        gc.enable()


def interrupt_often(trials, new_forkserver):
    def prepare():
        if new_forkserver and os.getpid() in launcher._forkservers:
            launcher._forkservers.pop(os.getpid()).stop()

    launcher.warm_up([SharedArrays.__module__, Echo.__module__])
    whole_life([])
    prepare()
    with ctrl_c_at(0) as count:
        launcher.warm_up(()) if new_forkserver else whole_life([])
    kept = []
    for moment in random.Random(0).choices(range(1, count()), k=trials):
        prepare()
        pools = []
        try:
            with ctrl_c_at(moment) as reached:
                whole_life(pools)
        except KeyboardInterrupt as error:
            kept[:] = [error]  # as a notebook does, and with it all that its frames hold
        else:
            assert reached() < moment, "it was swallowed"
        for pool in pools:
            pool.close()
        leftovers.wait_until(lambda: not leftovers.workers())
        with ThreadPoolExecutor(1) as thread:  # which a leaked lock would block
            thread.submit(launcher.warm_up, ()).result()
    whole_life([])
    leftovers.wait_until(lambda: len(leftovers.forkservers()) == 1)


@pytest.mark.parametrize(
    ("trials", "new_forkserver"),
    [
        (25, False),
        pytest.param(600, False, marks=pytest.mark.exhaustive),
        pytest.param(60, True, marks=pytest.mark.exhaustive),
    ],
)
def test_ctrl_c_at_any_moment_comes_out_and_close_ends_everything(trials, new_forkserver, tmp_path):
    """In a process of its own, since a descriptor that Ctrl-C meets at its birth stays open."""
    script = f"from {__name__} import interrupt_often; interrupt_often({trials}, {new_forkserver})"
    assert run_python(script, tmp_path).stderr == ""


def test_a_reply_that_ctrl_c_lost_is_never_taken_for_the_next(monkeypatch):
    def interrupted(channel):
        monkeypatch.undo()
        channel.receive()
        raise KeyboardInterrupt

    with contextlib.closing(Pool(60, 60, ())) as pool:
        pool.gather([pool.start(0, Echo)])
        monkeypatch.setattr(type(pool.workers[0].channel), "receive", interrupted)
        with pytest.raises(KeyboardInterrupt):
            pool.gather([pool.submit(0, "echo", 1)])
        with pytest.raises(WorkerError, match="KeyboardInterrupt cut worker 0 off"):
            pool.gather([pool.submit(0, "echo", 2)])


def test_a_fork_has_workers_of_its_own_even_if_a_thread_was_starting_ours():
    held, finished = threading.Event(), threading.Event()

    def hold():
        with launcher._locks[os.getpid()]:
            held.set()
            finished.wait()

    with contextlib.closing(Pool(60, 60, ())) as pool:
        pool.gather([pool.start(0, Echo)])
        threading.Thread(target=hold).start()
        held.wait()
        if (child := os.fork()) == 0:
            try:
                pool.close()
                whole_life([])
                os._exit(0)
            finally:
                os._exit(1)
        finished.set()
        assert os.waitpid(child, 0)[1] == 0
        assert pool.gather([pool.submit(0, "echo", 1)]) == [1]


def test_a_fork_that_outlives_its_parent_keeps_no_worker_from_closing(tmp_path):
    script = """
        import os, signal
        from rollstream.workers.pool import Pool
        from tests.support.echo import Echo

        pool = Pool(60, 60, ())
        pool.gather([pool.start(0, Echo), pool.submit(0, "touch_on_close", "closed")])
        if (fork := os.fork()) == 0:
            os.closerange(0, 3)
            signal.pause()
        print(fork, pool.workers[0].pid, flush=True)
        os._exit(0)
    """
    fork, worker = map(int, run_python(script, tmp_path).stdout.split())
    try:
        leftovers.wait_until(lambda: not leftovers.is_alive(worker))
    finally:
        os.kill(fork, signal.SIGKILL)
    assert (tmp_path / "closed").exists()


def test_a_suspension_counts_against_no_limit(tmp_path):
    script = """
        import os, time
        from rollstream.workers.pool import Pool
        from tests.support.echo import Echo

        pool = Pool(2, 60, ())
        pool.gather([pool.start(0, Echo)])
        request = pool.submit(0, "suspend_with", os.getpid(), 2.5)
        print(pool.wait(lambda: request.done, time.monotonic() + 2))
        pool.close()
    """
    assert run_python(script, tmp_path).stdout == "True\n"


def test_a_stuck_worker_is_found_at_the_first_look_of_a_caller_who_was_elsewhere():
    with contextlib.closing(Pool(0.6, 60, ())) as pool:
        pool.gather([pool.start(0, Echo)])
        psutil.Process(pool.workers[0].pid).suspend()
        sent = pool.submit(0, "echo", 1).sent_at
        leftovers.wait_until(
            lambda: suspensions._record[0] - sent - suspensions.suspended_since(sent) > 0.6
        )
        with pytest.raises(WorkerTimeout):
            pool.wait(lambda: True)


def test_what_cannot_be_pickled_is_named_past_a_getattr_that_raises():
    class Settings:
        __slots__ = ("lock", "unset")

        def __getattr__(self, name):
            raise KeyError(name)

    settings = Settings()
    settings.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"\.lock"):
        Pickled(settings, "The value", "Pass plain data.")
