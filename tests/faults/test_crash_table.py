"""Every way to fail, at every place: the right error, naming the worker, and nothing left."""

import contextlib
import os
import signal
import sys
import threading
from functools import partial

import pytest
import torch

from rollstream import WorkerDied, WorkerError, WorkerTimeout
from rollstream.testing import CountingEnv, FailingEnv
from tests.support import leftovers
from tests.support.collectors import MultiAsync, MultiSync, Sync, make, over, take
from tests.support.models import Rule

OUTCOMES = {
    "raise": (WorkerError, "(?s)RuntimeError: FailingEnv failed on cue.*Traceback.*in fail"),
    "exit": (WorkerDied, "exit code 3"),
    "segfault": (WorkerDied, "(?s)SIGSEGV.*in fail"),
    "kill": (WorkerDied, "SIGKILL"),
    "freeze": (WorkerTimeout, "(?s) seconds.*in fail"),
    "freeze_in_c": (WorkerTimeout, "(?s) seconds.*in fail"),
}
PLACES = ["init", "reset", "step", "policy", "close", "idle"]
FREEZES = {("freeze", "init", MultiSync), ("freeze_in_c", "reset", MultiAsync)}
MARKED_LENGTH = 7


def cells():
    """A freeze takes seconds, so by default only those in FREEZES run."""
    for how in OUTCOMES:
        for place in PLACES:
            for kind in (MultiSync, MultiAsync):
                slow = how.startswith("freeze") and (how, place, kind) not in FREEZES
                marks = [pytest.mark.exhaustive] * slow
                name = f"{how}-{place}-{kind.__name__}"
                yield pytest.param(how, place, kind, "workers", marks=marks, id=name)
                quick = not how.startswith("freeze") and place in ("step", "policy")
                marks = [pytest.mark.process_only] + [pytest.mark.exhaustive] * (not quick)
                yield pytest.param(how, place, kind, "central", marks=marks, id=f"{name}-central")


def culprit(how, place):
    if place not in ("policy", "idle"):
        return FailingEnv(how, place, after={"reset": 1, "step": 7}.get(place, 0))
    env = FailingEnv(how, "cue", length=MARKED_LENGTH)
    signal.signal(signal.SIGUSR1, lambda *_: env.fail())
    return env


def policy_that_fails_on_the_marked_env(how):
    def policy(batch):
        if (batch["observation"][:, 2] == MARKED_LENGTH).any() and batch["observation"][
            :, 0
        ].max() > 1:
            FailingEnv(how, "cue").fail()
        return batch.set("action", torch.zeros(len(batch), dtype=torch.long))

    return policy


@pytest.mark.parametrize(("how", "place", "kind", "inference"), list(cells()))
@pytest.mark.on_ray(
    "raise-init-MultiSyncDataCollector",
    "raise-step-MultiaSyncDataCollector",
    "segfault-policy-MultiSyncDataCollector",
    "exit-idle-MultiaSyncDataCollector",
    "raise-close-MultiSyncDataCollector",
    "freeze_in_c-reset-MultiaSyncDataCollector",
)
def test_crash_table(how, place, kind, inference):
    error_type, text = OUTCOMES[how]
    limit = "startup_timeout" if place == "init" else "step_timeout"
    options = {limit: 2} if error_type is WorkerTimeout else {}
    policy = policy_that_fails_on_the_marked_env(how) if place == "policy" else None
    if inference == "central":
        policy, options = policy or Rule(), {**options, "inference": inference}
    in_server = inference == "central" and place == "policy"
    held = leftovers.holdings()
    collector = None
    with pytest.raises(WorkerError, match=text) as caught:
        collector = make(
            kind, [CountingEnv, partial(culprit, how, place)], policy, steps=3, **options
        )
        collector.next()
        if place == "close":
            collector.shutdown()
        if place == "idle":
            collector.get_attr("length")  # returns once the workers have nothing left to do
            os.kill(collector.worker_pids[1], signal.SIGUSR1)
            leftovers.wait_until(lambda: is_handled(collector.worker_pids[1]))
        for _ in collector:
            pass
    assert type(caught.value) is error_type
    assert caught.value.worker == (2 if in_server else 1)
    assert ("The policy server" if in_server else "Worker 1") in str(caught.value)
    if error_type is WorkerTimeout and place != "close":
        assert limit in str(caught.value)
    # While the error, its traceback and the collector are all still referred to:
    assert not leftovers.workers()
    assert all(now <= held[name] for name, now in leftovers.holdings().items())
    if collector is not None:
        for method in (collector.next, collector.reset, collector.update_policy_weights_):
            with pytest.raises(RuntimeError, match="has been shut down"):
                method()
        collector.shutdown()


def is_handled(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as status:
        return all(not int(line.split()[1], 16) for line in status if "Pnd:" in line)
    return True


class Picky(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}: {detail}")
        self.lock = threading.Lock()


class Mute(Exception):
    def __str__(self):
        raise ValueError


def raising(make_error):
    class Raises(CountingEnv):
        def step(self, action):
            raise make_error()

    return Raises


@pytest.mark.parametrize(
    ("make_error", "text"),
    [
        (partial(Picky, 7, detail="no luck"), "Picky: code 7: no luck"),
        (Mute, "raised Mute"),
        (partial(SystemExit, 0), "SystemExit: 0"),
        (KeyboardInterrupt, "KeyboardInterrupt"),
        (EOFError, "EOFError"),
        (BrokenPipeError, "BrokenPipeError"),
        (lambda: ValueError("x" * 1_000_000), "ValueError: xxx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_exception_arrives(make_error, text):
    with pytest.raises(WorkerError, match=f"(?s){text}.*in step"):
        make(MultiSync, raising(make_error), steps=1).next()


def test_in_sync_the_users_exception_passes_through():
    error = Picky(1, detail="mine")
    collector = make(Sync, raising(lambda: error), steps=1)
    with pytest.raises(Picky) as caught:
        collector.next()
    assert caught.value is error
    with pytest.raises(RuntimeError, match="shut down after a Picky"):
        collector.next()


def test_stop_iteration_from_an_env_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(make(Sync, raising(StopIteration), steps=1))


@over(Sync, MultiSync, MultiAsync)
@pytest.mark.parametrize("place", ["init", "step", "close"])
def test_every_env_is_closed_once_the_failing_one_included(kind, place, tmp_path):
    class Logged(CountingEnv):
        def __init__(self):
            super().__init__()
            self.name = f"{os.getpid()}-{len(list(tmp_path.glob(f'{os.getpid()}-*')))}"
            self.reach("init")
            (tmp_path / self.name).touch()

        def reach(self, where):
            if where == place and self.name.endswith("-1"):
                raise ZeroDivisionError

        def step(self, action):
            self.reach("step")
            return super().step(action)

        def close(self):
            with open(tmp_path / self.name, "a") as file:
                file.write("closed")
            self.reach("close")

    with pytest.raises(ZeroDivisionError if kind is Sync else WorkerError):
        with make(kind, Logged, steps=2, num_envs=6) as collector:
            collector.next()
    assert {path.read_text() for path in tmp_path.iterdir()} == {"closed"}


@over(Sync, MultiSync)
def test_a_failure_to_close_does_not_hide_the_users_error(kind):
    with pytest.raises(ZeroDivisionError), pytest.warns(RuntimeWarning, match="cue in close"):
        with make(kind, partial(FailingEnv, "raise", "close"), steps=1):
            raise ZeroDivisionError


@pytest.mark.parametrize(
    "call", ["next", "update_policy_weights_", "stats", "pop_episodes", "reset"]
)
@pytest.mark.on_ray("stats")
def test_a_fault_is_raised_by_the_next_call_ahead_of_waiting_batches(call):
    collector = make(MultiAsync, CountingEnv, steps=2)
    collector.next()
    collector.get_attr("length")
    os.kill(collector.worker_pids[1], signal.SIGKILL)
    leftovers.wait_until(lambda: leftovers.is_reported(collector, 1))
    with pytest.raises(WorkerDied, match="Worker 1"):
        getattr(collector, call)()


@pytest.mark.parametrize("call", ["next", "shutdown"])
def test_state_dict_survives_a_fault_and_leaves_it_to_the_next_call(call):
    collector = make(MultiSync, CountingEnv, steps=2)
    collector.next()
    os.kill(collector.worker_pids[1], signal.SIGKILL)
    assert collector.state_dict()["frames"] == 4
    with pytest.raises(WorkerDied, match="Worker 1"):
        getattr(collector, call)()


def test_a_fault_that_nobody_asked_about_is_a_warning_at_shutdown():
    with pytest.warns(RuntimeWarning, match="Worker 0 .*SIGKILL"):
        with make(MultiSync, CountingEnv, steps=2) as collector:
            os.kill(collector.worker_pids[0], signal.SIGKILL)


@pytest.mark.on_ray
def test_shutdown_stops_a_long_rollout_at_its_next_step(recwarn):
    envs = [CountingEnv, partial(CountingEnv, step_seconds=0.05)]
    with MultiAsync(envs, frames_per_batch=2000) as collector:
        collector.next()
    assert not [warning for warning in recwarn if "killed" in str(warning.message)]


@pytest.mark.on_ray
def test_shutdown_from_another_thread_ends_a_wait():
    collector = make(MultiSync, partial(CountingEnv, step_seconds=0.05), steps=10_000)
    timer = threading.Timer(0.3, collector.shutdown)
    timer.start()
    with pytest.raises(RuntimeError, match="shut down"):
        collector.next()
    timer.join()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.on_ray("False")
def test_a_signal_handler_can_save_and_shut_down(background):
    env = partial(CountingEnv, step_seconds=0.05)
    collector = make(MultiSync, env, steps=10_000, replay_buffer=[])
    states = []

    def handler(*_):
        states.append(collector.state_dict())
        collector.shutdown()
        sys.exit(0)

    previous = signal.signal(signal.SIGUSR1, handler)
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        with pytest.raises(SystemExit):
            timer.start()
            if background:
                collector.start()
            while background:
                collector.get_attr("length")
            collector.next()
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
    assert states[0]["frames"] == 0


@pytest.mark.process_only
@pytest.mark.exhaustive
def test_a_killed_fork_server_is_reported_and_replaced():
    collector = make(MultiSync, CountingEnv, steps=2)
    pids = collector.worker_pids
    (forkserver,) = leftovers.forkservers()
    forkserver.kill()
    leftovers.wait_until(lambda: not any(map(leftovers.is_alive, [forkserver.pid, *pids])))
    with pytest.raises(WorkerDied, match="fork server"):
        collector.next()
    with make(MultiSync, CountingEnv, steps=2) as collector:
        assert [batch.numel() for batch in take(collector, 2)] == [4, 4]
