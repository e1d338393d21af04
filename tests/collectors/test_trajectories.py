"""split_trajs, split_trajectories and trajs_per_batch."""

from functools import partial

import pytest
import torch
from tensordict import NonTensorStack, TensorDict

from rollstream import split_trajectories
from rollstream.testing import CountingEnv, check_batch
from tests.support.collectors import (
    ALL,
    MultiAsync,
    MultiSync,
    Sync,
    assert_counting,
    assert_same,
    make,
    over,
    take,
)
from tests.support.models import Rule
from tests.support.reference import reference

IDS, MASK = ("collector", "traj_ids"), ("collector", "mask")
varied = partial(CountingEnv, (1, 9))


def assert_padded(padded, pieces):
    assert padded.shape == (len(pieces), max(map(len, pieces)))
    assert padded.names == [None, "time"]
    for row, piece in zip(padded, pieces, strict=True):
        assert row[MASK].tolist() == [step < len(piece) for step in range(len(row))]
        assert_same(row[: len(piece)].exclude(MASK), piece)
        assert not any(value.any() for value in row[len(piece) :].values(True, True))


@over(Sync, MultiSync)
def test_split_trajs(kind):
    expected, _ = reference(varied, Rule(), num_envs=3, steps=11, batches=2, set_truncated=True)
    options = dict(num_envs=3, steps=11, batches=2, seed=0, split_trajs=True, set_truncated=True)
    with make(kind, varied, Rule(), **options) as collector:
        for padded, rows in zip(collector, expected.split(11, 1), strict=True):
            check_batch(padded)
            assert_padded(padded, [row[row[IDS] == i] for row in rows for i in row[IDS].unique()])
            assert_same(split_trajectories(padded), padded)


def test_split_trajectories_by_done_with_text_and_unsigned_values():
    done = torch.tensor([0, 1, 0, 0, 1, 0]).bool()[:, None]
    batch = TensorDict({"next": {"done": done}, "x": torch.arange(1, 7).to(torch.uint16)}, [6])
    batch["text"] = NonTensorStack(*"abcdef")
    padded = split_trajectories(batch)
    assert padded["x"].tolist() == [[1, 2, 0], [3, 4, 5], [6, 0, 0]]
    assert padded.get("text").tolist() == [["a", "b", ""], ["c", "d", "e"], ["f", "", ""]]
    assert batch["x"].tolist() == [1, 2, 3, 4, 5, 6]
    with pytest.raises(KeyError, match="traj_ids"):
        split_trajectories(batch.select("x"))


@over(Sync, MultiSync)
@pytest.mark.parametrize("steps", [1, 4, 50])
def test_trajs_per_batch_gives_episodes_in_the_order_they_began(kind, steps):
    rows, _ = reference(varied, Rule(), num_envs=3, steps=80)
    began = sorted((t, env) for env, t in (rows["observation"][..., 0] == 0).nonzero().tolist())
    episodes = [rows[env][rows[env][IDS] == rows[env, t][IDS]] for t, env in began]
    with make(
        kind, varied, Rule(), num_envs=3, steps=steps, seed=0, trajs_per_batch=4
    ) as collector:
        for number, padded in enumerate(take(collector, 5)):
            assert_padded(padded, episodes[4 * number : 4 * number + 4])


@over(*ALL)
def test_trajs_per_batch_discards_abandoned_episodes_and_counts_real_frames(kind):
    options = dict(steps=3, trajs_per_batch=2, total_frames=200, set_truncated=True)
    with make(kind, varied, **options) as collector:
        with pytest.raises(TypeError, match="trajs_per_batch"):
            len(collector)
        frames = []
        for padded in collector:
            check_batch(padded)
            assert_counting(padded)
            assert torch.equal(padded[MASK].sum(1).float(), padded["observation"][:, 0, 2])
            assert torch.equal(padded["next", "truncated"], padded["next", "terminated"])
            frames.append(int(padded[MASK].sum()))
            collector.reset()
    assert sum(frames[:-1]) < 200 <= sum(frames) == collector.stats()["frames"]


def test_an_update_warns_of_a_backlog_of_old_episodes():
    with make(Sync, partial(CountingEnv, 2), Rule(), steps=20, trajs_per_batch=1) as collector:
        collector.next()
        with pytest.warns(UserWarning, match="older weights"):
            collector.update_policy_weights_()


def test_a_long_episode_is_not_overtaken():
    envs = [partial(CountingEnv, 30), partial(CountingEnv, 1)]
    with MultiSync(envs, frames_per_batch=4, trajs_per_batch=3) as collector:
        assert collector.next()[MASK].sum(1).tolist() == [30, 1, 1]
    with MultiAsync(envs[:1], frames_per_batch=4, trajs_per_batch=2) as collector:
        assert collector.next()[MASK].sum(1).tolist() == [30, 30]
