import copy
import io
import os
import random
import signal
from collections import deque
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from rollstream import WorkerDied
from rollstream.testing import CountingEnv
from tests.support.collectors import (
    ALL,
    Async,
    MultiAsync,
    MultiSync,
    Sync,
    assert_counting,
    assert_same,
    make,
    over,
    take,
)
from tests.support.models import Sampling, Stamped, stamps
from tests.support.scripts import run_python

IDS = ("collector", "traj_ids")
FIXTURES = Path(__file__).parents[1] / "fixtures"
wide = partial(CountingEnv, (3, 1_000_000))


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def ids(batches):
    return {traj_id for batch in batches for traj_id in batch[IDS].unique().tolist()}


@over(*ALL)
@pytest.mark.on_ray("MultiaSyncDataCollector")
def test_counting_goes_on_with_new_ids_and_new_randomness(kind):
    options = dict(steps=4, batches=7, seed=0, max_frames_per_traj=3, track_policy_version=True)
    with make(kind, wide, Stamped(), init_random_frames=1, **options) as collector:
        before = take(collector, 3)
        collector.update_policy_weights_(Stamped().stamp(6))
        state = stored(collector.state_dict())
    entry = state if kind is Sync else state["worker0"]
    Stamped().load_state_dict(entry["policy_state_dict"])
    assert entry["env_state_dict"] == {}

    with make(kind, wide, Stamped(), init_random_frames=1, **options) as collector:
        collector.load_state_dict(state)
        assert len(collector) == 7
        after = list(collector)
        finished = stored(collector.state_dict())
    assert len(after) == 4
    assert not ids(before) & ids(after)
    assert not after[0]["observation"][:, 0, 0].any()
    lengths = [torch.cat(run)["observation"][..., 2] for run in (before, after)]
    assert not torch.isin(*lengths).any()
    assert stamps(torch.cat(after)) == {6}
    assert torch.cat(after)["next", "policy_version"].unique().tolist() == [1]

    with make(kind, wide, Stamped(), **options) as collector:
        collector.load_state_dict(finished)
        assert list(collector) == []


@over(Sync, MultiSync, Async)
def test_a_resume_repeats_and_saving_disturbs_nothing(kind):
    build = partial(make, kind, wide, Sampling(), steps=4)
    with build(seed=0) as collector:
        undisturbed = take(collector, 2)
    with build(seed=0) as collector:
        collector.next()
        early = collector.state_dict()
        assert_same(collector.next(), undisturbed[1])
        late = collector.state_dict()

    def resumed(state):
        with build() as collector:
            collector.load_state_dict(state)
            return collector.next()

    assert_same(resumed(early), resumed(early))
    assert not torch.equal(resumed(early)["observation"], resumed(late)["observation"])


@over(Sync, MultiAsync)
def test_going_back_reuses_no_id(kind):
    with make(kind, partial(CountingEnv, 2), steps=4) as collector:
        state = collector.state_dict()
        before = take(collector, 6)
        collector.load_state_dict(state)
        assert collector.stats()["frames"] == 0
        assert not ids(before) & ids(take(collector, 6))


@over(MultiSync, MultiAsync)
def test_the_state_after_a_fault_is_enough_to_resume(kind):
    collector = make(kind, CountingEnv, Stamped(), steps=4)
    collector.update_policy_weights_(Stamped().stamp(2))
    before = []
    with pytest.raises(WorkerDied):
        for batch in collector:
            before.append(batch)
            if len(before) == 3:
                os.kill(collector.worker_pids[0], signal.SIGKILL)
    with make(kind, CountingEnv, Stamped(), steps=4) as resumed:
        resumed.load_state_dict(stored(collector.state_dict()))
        assert resumed.stats()["frames"] == sum(batch.numel() for batch in before)
        after = take(resumed, 4)
    assert stamps(torch.cat(after)) == {2}
    assert not ids(before) & ids(after)


class Curriculum(CountingEnv):
    def __init__(self):
        super().__init__()
        self.state = {"level": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@over(Sync, MultiSync)
@pytest.mark.parametrize("num_envs", [2, 4])
def test_an_envs_own_state_comes_back_as_it_was(kind, num_envs):
    own = {"a": np.arange(6).reshape(2, 3).T, "b": (np.float32(2), [None]), "c": deque([1], 3)}
    with make(kind, Curriculum, steps=1, num_envs=num_envs) as collector:
        collector.set_attr("state", {"bad": {"deep": Curriculum}})
        with pytest.raises(TypeError, match=r"\['bad'\]\['deep'\] is a type"):
            collector.state_dict()
        collector.set_attr("state", own)
        collector.state_dict()
        collector.next()
    with make(kind, Curriculum, steps=1, num_envs=num_envs) as resumed:
        with pytest.warns(RuntimeWarning, match="last that was saved"):
            resumed.load_state_dict(stored(collector.state_dict()))
        assert list(map(repr, resumed.get_attr("state"))) == [repr(own)] * num_envs


@pytest.mark.filterwarnings("ignore:Restarting")
def test_a_replacement_gets_the_loaded_env_state():
    with make(MultiSync, Curriculum, steps=1, max_restarts=1) as collector:
        state = collector.state_dict()
        state["worker0"]["env_state_dict"]["level"] = 9
        collector.load_state_dict(state)
        os.kill(collector.worker_pids[0], signal.SIGKILL)
        assert collector.get_attr("state") == [{"level": 9}, {"level": 0}]


class Numbered(Curriculum):
    def reset(self, *, seed=None, options=None):
        if seed is not None and not self.state["level"]:
            self.state = {"level": seed + 1}
        return super().reset(seed=seed)


def test_the_same_envs_resume_on_any_number_of_workers():
    state, seen, levels = None, set(), None
    layouts = [
        (MultiSync, 2),
        (MultiSync, 3),
        (Sync, 1),
        (MultiSync, 4),
        (MultiAsync, 2),
        (Async, 1),
    ]
    for turn, (kind, workers) in enumerate(layouts):
        options = dict(steps=7, num_envs=4, num_workers=workers, seed=turn)
        with make(
            kind, Numbered, Stamped().stamp(3 if state is None else 0), **options
        ) as collector:
            if state is not None:
                collector.load_state_dict(state)
                assert collector.stats()["frames"] == state["frames"] > 0
            batches = take(collector, 2)
            levels = levels or collector.get_attr("state")
            assert collector.get_attr("state") == levels
            state = stored(collector.state_dict())
        assert stamps(torch.cat(batches)) == {3}
        assert not seen & ids(batches)
        seen |= ids(batches)
    assert len({each["level"] for each in levels}) == 4


class Levels(gymnasium.vector.SyncVectorEnv):
    state_dict, load_state_dict = Curriculum.state_dict, Curriculum.load_state_dict

    def __init__(self, count):
        super().__init__([CountingEnv] * count, autoreset_mode="Disabled")
        self.state = {"level": count}


def test_a_batched_envs_state_moves_whole_or_is_refused():
    with MultiSync([partial(Levels, 2)] * 2, frames_per_batch=4) as collector:
        state = collector.state_dict()
    state["worker1"]["env_state_dict"]["level"] = 9
    with Sync(partial(Levels, 2), num_envs=2, frames_per_batch=4) as collector:
        collector.load_state_dict(state)
        assert [env.state["level"] for env in collector.env] == [2, 9]
    with Sync(partial(Levels, 4), frames_per_batch=4) as collector:
        with pytest.raises(ValueError, match=r"cannot be divided.*batched envs of 4"):
            collector.load_state_dict(state)


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], (dict, list)):
            yield from places(tree[key])


def test_a_damaged_state_is_named_or_loads():
    junk = [None, -1, 2**70, 1.5, "x", "-3", [], [[]], {}, {1: 2}, torch.zeros(3, 2), b"", ...]
    generator, refused = random.Random(0), 0
    with make(MultiSync, CountingEnv, Sampling(), steps=2, num_envs=4) as collector:
        good = collector.state_dict()
    with make(Sync, CountingEnv, Sampling(), steps=2, num_envs=4) as collector:
        for _ in range(400):
            state = copy.deepcopy(good)
            holder, key = generator.choice(list(places(state)))
            holder[key] = generator.choice(junk)
            if holder[key] is ...:
                del holder[key]
            try:
                collector.load_state_dict(state)
            except ValueError as error:
                refused += 1
                assert "state" in str(error)
            assert_counting(collector.next())
    assert refused > 300


def edited(state, **changes):
    return {**copy.deepcopy(state), **changes}


@over(Sync, MultiSync)
def test_a_state_that_does_not_fit_is_refused_by_name_and_changes_nothing(kind):
    def saved(kind=kind, env=CountingEnv, policy=None, **options):
        with make(kind, env, policy, steps=2, **options) as collector:
            collector.next()
            return collector.state_dict()

    good = saved(policy=Stamped().stamp(1))
    bad = [
        (edited(good, format_version=2), "format_version 2.*Upgrade"),
        ({"frames": 3}, "format_version"),
        ({key: value for key, value in good.items() if key != "generator"}, "damaged.*generator"),
        (edited(good, frames="x"), "damaged"),
        (edited(good, episode_counts=[[1]]), "damaged.*episode_counts"),
        (saved(num_envs=4), "num_envs is 4"),
        (saved(env="CartPole-v1"), "spaces"),
        (saved(policy=Stamped(3)), "'weight' has shape"),
        (saved(), "'kept' is missing"),
        (saved(env=Curriculum), "load_state_dict"),
    ]
    with make(kind, wide, Stamped(), steps=2, seed=0) as collector:
        expected = take(collector, len(bad))
    with make(kind, wide, Stamped(), steps=2, seed=0) as collector:
        for (state, message), batch in zip(bad, expected, strict=True):
            with pytest.raises(ValueError, match=message):
                collector.load_state_dict(state)
            assert_same(collector.next(), batch)


@over(Sync, MultiSync)
def test_format_1_still_loads(kind):
    """Saved after 3 of 5 batches and one update, to 7. Never regenerate these files."""
    state = torch.load(FIXTURES / f"state-1-{kind.__name__}.pt", weights_only=True)
    with make(kind, Curriculum, Stamped(), steps=4, num_envs=4, batches=5) as collector:
        collector.load_state_dict(state)
        assert [env["level"].tolist() for env in collector.get_attr("state")] == [[1, 2]] * 4
        batches = list(collector)
        assert collector.stats()["policy_version"] == 1
    assert len(batches) == 2
    assert batches[0][IDS][:, 0].tolist() == [12, 13, 14, 15]
    assert stamps(batches[0]) == {7}


@pytest.mark.exhaustive
def test_resuming_in_a_new_process(tmp_path):
    first_ids = {}
    for kind in ALL:
        with make(kind, CountingEnv, Stamped().stamp(4), steps=6, batches=5) as collector:
            first_ids[kind.__name__] = ids(take(collector, 2))
            torch.save(collector.state_dict(), tmp_path / kind.__name__)
    script = f"""
        import torch
        from rollstream.testing import CountingEnv
        from tests.support.collectors import ALL, make
        from tests.support.models import Stamped, stamps

        for kind in ALL:
            with make(kind, CountingEnv, Stamped(), steps=6, batches=5) as collector:
                collector.load_state_dict(torch.load(kind.__name__, weights_only=True))
                batches = list(collector)
            rows = torch.cat(batches)
            new_ids = set(rows["collector", "traj_ids"].flatten().tolist())
            reused = {first_ids!r}[kind.__name__] & new_ids
            print(len(batches), stamps(rows), reused)
    """
    assert run_python(script, tmp_path).stdout == "3 {4.0} set()\n" * 4
