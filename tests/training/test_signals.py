import csv
import gc
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from rollstream import MultiSyncDataCollector, SyncDataCollector, aSyncDataCollector
from rollstream.loggers import CSVLogger
from rollstream.replay import LazyTensorStorage, TensorDictReplayBuffer
from rollstream.testing import CountingEnv
from rollstream.training import LogValidationReward, ReplayBufferTrainer
from tests.support.scripts import run_python
from tests.training.support import (
    Memory,
    assert_same_weights,
    at_step,
    counting,
    dataset,
    fail,
    make,
    saved_steps,
)


class Handled(Exception):
    pass


def handler(number, frame):
    raise Handled


@pytest.fixture(autouse=True)
def own_handlers(monkeypatch):
    monkeypatch.setattr("rollstream.training.signals.PATIENCE", 0.05)
    term = signal.signal(signal.SIGTERM, handler)
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGTERM, term) is handler
    assert signal.signal(signal.SIGINT, interrupt) is signal.default_int_handler


class Stalling(CountingEnv):
    """Sends the trainer's process SIGTERM in the third batch, and then takes its time."""

    def __init__(self, pid, seconds):
        super().__init__()
        self.pid, self.seconds, self.calls = pid, seconds, 0

    def step(self, action):
        self.calls += 1
        if self.calls == 25:
            os.kill(self.pid, signal.SIGTERM)
            time.sleep(self.seconds)
        return super().step(action)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, Handled), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_in_mid_step_waits_for_its_end(tmp_path, number, error):
    trainer = make(save_trainer_file=tmp_path / "x", optim_steps_per_batch=2, logger=Memory())

    def send():
        signal.raise_signal(number)
        time.sleep(0.1)  # past the patience, which must not cut a step

    trainer.register_op(
        "optimizer", lambda *_: send() if trainer.optim_count == 2 else None, priority=-1
    )
    with pytest.raises(error):
        trainer.train()
    expected = make(optim_steps_per_batch=2)
    at_step(expected, 3, expected.stop)
    expected.train()
    assert_same_weights(make().load_from_file(tmp_path / "x").loss_module, expected.loss_module)
    assert (trainer.logger.closed, trainer.finished) == (1, False)


def test_a_second_ctrl_c_does_not_wait(tmp_path, monkeypatch):
    monkeypatch.setattr("rollstream.training.signals.PATIENCE", 1000)
    trainer = make(save_trainer_file=tmp_path / "x", save_trainer_interval=16)
    at_step(trainer, 3, lambda: [signal.raise_signal(signal.SIGINT) for _ in "12"], "optimizer")
    with pytest.warns(RuntimeWarning, match="cut short"), pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert saved_steps(trainer) == 2


def test_a_second_ctrl_c_at_the_end_of_no_grad_leaves_gradients_on():
    class Interrupted(torch.no_grad):
        def __exit__(self, *error):
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)

    def hook():
        with Interrupted():
            pass

    at_step(trainer := make(), 1, hook)
    with torch.enable_grad():  # for the other tests, should this one fail
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        assert torch.is_grad_enabled()


@pytest.mark.filterwarnings("ignore:At shutdown")
@pytest.mark.parametrize(
    "kind",
    [
        SyncDataCollector,
        pytest.param(partial(MultiSyncDataCollector, num_workers=1), marks=pytest.mark.exhaustive),
    ],
)
def test_a_stuck_collector_is_not_waited_for(tmp_path, kind):
    pid = os.getpid()
    trainer = make(
        counting(None, kind, lambda: Stalling(pid, 3600)), save_trainer_file=tmp_path / "x"
    )
    with pytest.raises(Handled):
        trainer.train()
    assert saved_steps(trainer) == 2


@pytest.mark.filterwarnings("ignore:At shutdown", "ignore:The collector had failed")
@pytest.mark.parametrize("started", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_worker_that_is_stuck_ahead_does_not_hold_the_save_up(tmp_path, started):
    class Stuck(CountingEnv):
        calls = 0

        def step(self, action):
            self.calls += 1
            if self.calls == 15:
                (tmp_path / "stuck").touch()
                time.sleep(3600)
            return super().step(action)

    def send():
        while not (tmp_path / "stuck").exists():
            time.sleep(0.01)
        signal.raise_signal(signal.SIGTERM)

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50), batch_size=4)
    collector = counting(None, aSyncDataCollector, Stuck, replay_buffer=buffer)
    trainer = make(collector, save_trainer_file=tmp_path / "x", async_collection=started)
    ReplayBufferTrainer(buffer).register(trainer)
    at_step(trainer, 1, send)
    with pytest.raises(Handled):
        trainer.train()
    assert saved_steps(trainer) == 1


def test_a_batch_that_is_nearly_done_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("rollstream.training.signals.PATIENCE", 1000)
    trainer = make(counting(env=lambda: Stalling(os.getpid(), 0)), save_trainer_file=tmp_path / "x")
    with pytest.raises(Handled):
        trainer.train()
    resumed = make(counting()).load_from_file(tmp_path / "x")
    assert resumed.collected_frames == resumed.collector.stats()["frames"] == 30


@pytest.mark.parametrize(("interval", "steps"), [(16, 2), (1000, 4)], ids=["periodic", "last"])
def test_a_long_evaluation_is_given_up(tmp_path, interval, steps):
    trainer = make(save_trainer_file=tmp_path / "x")
    LogValidationReward(
        environment=lambda: Stalling(os.getpid(), 3600),
        policy_exploration=None,
        record_interval=interval,
        interval_unit="frames",
    ).register(trainer)
    with pytest.raises(Handled):
        trainer.train()
    assert saved_steps(trainer) == steps


def test_an_error_does_not_swallow_the_signal():
    trainer = make()
    at_step(trainer, 1, lambda: (signal.raise_signal(signal.SIGTERM), fail()))
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"), pytest.raises(Handled):
        trainer.train()


def test_a_signal_that_is_ignored_stays_so():
    trainer = make()
    at_step(trainer, 1, lambda: signal.raise_signal(signal.SIGTERM))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    trainer.train()
    assert signal.signal(signal.SIGTERM, handler) == signal.SIG_IGN
    assert trainer.optim_count == 4


def test_it_trains_and_saves_outside_the_main_thread(tmp_path):
    trainer, threads = make(save_trainer_file=tmp_path / "x"), []
    trainer.register_op("setup", lambda: threads.append(threading.current_thread()))
    at_step(trainer, 3, fail)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError):
        pool.submit(trainer.train).result()
    assert threads != [threading.main_thread()]
    assert saved_steps(trainer) == 3


def test_by_default_sigterm_ends_the_process_after_the_save_and_a_fork_at_once(tmp_path):
    script = """
        import os, signal
        from tests.training.support import at_step, make

        def fork():
            if not (pid := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)

        trainer = make(save_trainer_file="x")
        at_step(trainer, 1, fork)
        at_step(trainer, 2, lambda: os.kill(os.getpid(), signal.SIGTERM))
        trainer.train()
        print("went on")
    """
    result = run_python(script, tmp_path, check=False)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "-15\n"), result.stderr
    assert make().load_from_file(tmp_path / "x").optim_count == 2


def test_a_fork_that_exits_from_a_hook_saves_and_logs_nothing(tmp_path):
    def fork():
        if not (pid := os.fork()):
            raise SystemExit
        os.waitpid(pid, 0)
        assert not trainer.checkpoint_path().exists()
        with pytest.raises(ValueError, match="Another trainer"):
            make(save_trainer_file=tmp_path / "x").train()

    class Lines(Memory):
        def log(self, values, *, iteration, env_step=None):
            with (tmp_path / "log").open("a") as file:
                print(iteration, file=file)

    trainer, parent = make(save_trainer_file=tmp_path / "x", logger=Lines()), os.getpid()
    at_step(trainer, 3, fork)
    try:
        trainer.train()
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert (tmp_path / "log").read_text() == "1\n4\n"


def interrupted(call, at=()):
    """Sends Ctrl-C as those of its function calls begin. Gives how many it made."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        # Python swallows an error in a finalizer, or in a generator that is being dropped.
        if frame.f_code.co_name not in ("__del__", "_remove", "remove", "<genexpr>"):
            count += 1
            if count in at:
                signal.raise_signal(signal.SIGINT)

    gc.disable()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
        gc.enable()
    return count


@pytest.mark.filterwarnings("ignore:While the run was ending", "ignore:.*cut short")
@pytest.mark.parametrize("trials", [6, pytest.param(150, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("action", ["train", "save", "load"])
def test_ctrl_c_at_a_random_moment(tmp_path, action, presses, trials):
    def build(backend):
        options = {"checkpoint_backend": backend, "save_trainer_interval": 8, "log_interval": 0}
        trainer = make(dataset(2), save_trainer_file=file, logger=CSVLogger(log), **options)
        if action == "save":
            trainer.load_state_dict(trained.state_dict())
        return trainer, {
            "train": trainer.train,
            "save": lambda: trainer.save_trainer(force_save=True),
            "load": lambda: trainer.load_from_file(tmp_path / "trained"),
        }[action]

    def assert_whole(trainer):
        assert_same_weights(trainer.loss_module, after[trainer.optim_count].loss_module)

    after = [make(dataset(steps), save_trainer_file=tmp_path / "trained") for steps in range(3)]
    for trained in after:
        trained.train()
    file, log, chance = tmp_path / "x", tmp_path / "log.csv", random.Random(0)
    calls = min(interrupted(build(backend)[1]) for backend in ("torch", "memmap", "torch"))
    for trial in range(trials):
        trainer, call = build(("torch", "memmap")[trial % 2])
        first = chance.randrange(1, calls - 30)
        with pytest.raises(KeyboardInterrupt):
            interrupted(call, (first, first + chance.randrange(1, 300))[:presses])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGTERM) is handler
        assert torch.is_grad_enabled()
        assert not any(isinstance(each, threading.Timer) for each in threading.enumerate())
        if presses == 1:
            assert_whole(trainer)
        if action != "load":
            assert_whole(saved := make().load_from_file(file))
            assert saved.optim_count == trainer.optim_count or presses == 2 or not trainer.batches
        trainer.logger.close()
        with log.open() as lines:
            assert len({len(row) for row in csv.reader(lines)}) == 1
