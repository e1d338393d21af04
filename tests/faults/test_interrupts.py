"""Ctrl-C at any moment of any call, and calls from a forked child."""

import contextlib
import os
import random
import signal
import sys
import time
from functools import partial

import pytest
import torch

from rollstream.replay import LazyTensorStorage, TensorDictReplayBuffer
from rollstream.testing import CountingEnv
from tests.support.collectors import ALL, MultiAsync, MultiSync, Sync, assert_counting, make, over
from tests.support.models import Stamped, stamps

# Python prints a Ctrl-C that strikes while it finalizes a generator. It must come out all the same.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def pythons_own_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


class CtrlC:
    """Sends SIGINT at the n-th place where Python looks for signals: a call, or a builtin's end."""

    def __init__(self, at=-1):
        self.at, self.seen = at, 0

    def run(self, call):
        sys.setprofile(self._count)
        try:
            call()
        finally:
            sys.setprofile(None)

    def _count(self, frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.seen += 1
            if self.seen == self.at:
                signal.raise_signal(signal.SIGINT)


def calls(collector, policy, batches):
    state = collector.state_dict()
    return [
        lambda: batches.append(collector.next()),
        lambda: batches.append(collector.next()),
        lambda: collector.update_policy_weights_(policy),
        collector.stats,
        collector.pop_episodes,
        collector.state_dict,
        collector.reset,
        lambda: collector.get_attr("step_seconds"),
        lambda: collector.load_state_dict({**state, "frames": collector.stats()["frames"]}),
        collector.shutdown,
    ]


def interrupt_at_random(kind, generator, **options):
    policy, batches = Stamped().stamp(1), []
    users_rng = torch.get_rng_state()
    with make(kind, CountingEnv, policy, steps=3, seed=0, **options) as collector:
        call = generator.choice(calls(collector, policy, batches))
        counter = CtrlC()
        counter.run(collector.state_dict if call == collector.shutdown else call)
        ctrl_c = CtrlC(generator.randint(1, counter.seen))
        try:
            ctrl_c.run(call)
        except KeyboardInterrupt as error:
            kept = error  # with its frames, as a notebook keeps it
        else:
            assert ctrl_c.seen < ctrl_c.at, "Ctrl-C was swallowed"
            kept = None
        assert torch.is_grad_enabled() and policy.training
        assert torch.equal(torch.get_rng_state(), users_rng)
        try:
            batches.append(collector.next())
        except RuntimeError as error:
            assert "has been shut down" in str(error)
            collector.state_dict()
        else:
            assert collector.stats()["frames"] == sum(batch.numel() for batch in batches)
            assert_counting(batches[-1])
    return kept is not None


@over(*ALL)
@pytest.mark.parametrize("scale", [1, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_ctrl_c_comes_out_and_nothing_is_lost_unless_the_collector_says_so(kind, scale):
    generator, left = random.Random(scale), scale * (150 if kind is Sync else 6)
    while left:  # a call that waits less the second time may end before its Ctrl-C
        left -= interrupt_at_random(kind, generator, postproc=torch.clone)


def test_ctrl_c_at_each_point_of_an_update_leaves_gradients_on():
    weights, ctrl_c = Stamped().stamp(2).state_dict(), CtrlC(0)
    while ctrl_c.seen >= ctrl_c.at:
        ctrl_c = CtrlC(ctrl_c.at + 1)
        with make(Sync, CountingEnv, Stamped(), steps=1) as collector:
            with contextlib.suppress(KeyboardInterrupt):
                ctrl_c.run(partial(collector.update_policy_weights_, weights))
        assert torch.is_grad_enabled()


@over(Sync, MultiSync)
def test_ctrl_c_in_the_constructor_leaves_nothing(kind):
    build = partial(make, kind, CountingEnv, Stamped(), steps=2, seed=0)
    generator, counter, made = random.Random(0), CtrlC(), []
    counter.run(lambda: made.append(build()))
    for _ in range(40 if kind is Sync else 10):
        ctrl_c = CtrlC(generator.randint(1, counter.seen))
        with contextlib.suppress(KeyboardInterrupt):
            ctrl_c.run(lambda: made.append(build()))
            assert ctrl_c.seen < ctrl_c.at, "Ctrl-C was swallowed"
    for collector in made:
        collector.shutdown()


@pytest.mark.parametrize("reaction", [None, ValueError("something else")])
def test_ctrl_c_comes_out_of_code_that_catches_it(reaction):
    def postproc(batch):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        if reaction:
            raise reaction

    collector = make(Sync, CountingEnv, steps=2, postproc=postproc)
    with pytest.raises(KeyboardInterrupt):
        collector.next()
    with pytest.raises(RuntimeError, match="shut down after a KeyboardInterrupt"):
        collector.next()


def test_an_error_in_the_users_own_handling_of_ctrl_c_stays_that_error():
    with make(Sync, CountingEnv, steps=2) as collector:
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            with pytest.raises(AttributeError):
                collector.get_attr("absent")
        assert_counting(collector.next())


def in_a_fork(check):
    if (pid := os.fork()) == 0:
        code = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            check()
            code = 0
        finally:
            os._exit(code)
    assert os.waitpid(pid, 0)[1] == 0


@over(Sync, MultiSync, MultiAsync)
@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
def test_a_forked_child_may_read_counters_and_is_refused_the_rest(kind):
    def check():
        assert collector.stats()["frames"] > 0
        for call in [
            collector.next,
            collector.reset,
            collector.state_dict,
            lambda: collector.update_policy_weights_(other),
            lambda: collector.set_attr("length", 2),
            lambda: collector.load_state_dict(state),
        ]:
            with pytest.raises(RuntimeError, match="forked child"):
                call()
        collector.shutdown()

    other = Stamped().stamp(9)
    with make(kind, CountingEnv, Stamped().stamp(1), steps=3) as collector:
        collector.next()
        state = collector.state_dict()
        in_a_fork(check)
        assert stamps(collector.next()) == {1}


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
def test_a_child_that_is_forked_during_background_collection_does_not_hang():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    with make(MultiAsync, CountingEnv, steps=1, replay_buffer=buffer) as collector:
        collector.start()
        while not len(buffer):
            time.sleep(0.01)
        for _ in range(5):
            in_a_fork(lambda: (collector.stats(), collector.pop_episodes(), collector.shutdown()))
