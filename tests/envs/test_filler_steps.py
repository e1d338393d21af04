"""Vector envs that cannot reset one sub-env, under filler_steps="mask"."""

from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rollstream import evaluate, split_trajectories
from rollstream.datasets import DatasetWriter
from rollstream.envs import SerialEnv
from rollstream.replay import LazyTensorStorage, TensorDictReplayBuffer
from rollstream.testing import CountingEnv, check_batch
from rollstream.training import PPOTrainer, SACTrainer, gae
from tests.support.collectors import Async, MultiSync, Sync, assert_counting, take

exhaustive = pytest.mark.exhaustive
MASK, IDS = ("collector", "mask"), ("collector", "traj_ids")
MASKED = {"filler_steps": "mask", "seed": 4}


def cartpole(count=4):
    return gymnasium.make_vec("CartPole-v1", count, max_episode_steps=25)


class Native(VectorEnv):
    """Sub-env i counts to i + 2. Its reset knows no mask."""

    def __init__(self, resets_at_once=False):
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs, self.resets_at_once = 2, resets_at_once
        self.single_observation_space = gymnasium.spaces.Box(0, 9, (1,))
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.counts, self.ended = np.zeros(2), np.zeros(2, bool)
        return self.counts[:, None], {"count": self.counts}

    def step(self, actions):
        self.counts = np.where(self.ended, 0, self.counts + 1)
        self.ended = (self.counts == [2, 3]) | (self.resets_at_once & self.ended)
        info = {"count": self.counts}
        return self.counts[:, None], np.ones(2), self.ended, np.zeros(2, bool), info


def adds_up(td):
    td["next", "total"] = td["total"] + td["observation"][:, 0]
    return td.set("action", torch.zeros(len(td), 1))


@pytest.mark.parametrize(
    "kind, options",
    [
        (Sync, {}),
        pytest.param(MultiSync, {"num_workers": 1, "num_envs": 1}, marks=exhaustive),
        pytest.param(Async, {}, marks=exhaustive),
    ],
)
def test_the_real_rows_are_a_hand_loops(kind, options):
    with kind(cartpole, frames_per_batch=28, **MASKED, **options) as collector:
        batches, episodes = take(collector, 12), collector.pop_episodes()
        frames = collector.stats()["frames"]
    batch, env = torch.cat(batches, 1), cartpole()
    for each in (*batches, batch):
        check_batch(each)
    seen, ended, filler = env.reset(seed=4)[0], np.zeros(4, bool), np.zeros(4, bool)
    for rows in batch.unbind(1):
        if (ended | filler).all():  # all are reset at once, with no filler step
            seen, ended = env.reset()[0], np.zeros(4, bool)
        filler = ended
        after, reward, terminated, truncated, _ = env.step(rows["action"].numpy())
        assert rows[MASK].tolist() == (~filler).tolist() == (rows[IDS] >= 0).tolist()
        expected = {"observation": after, "terminated": terminated, "truncated": truncated}
        for key, value in {**expected, "reward": reward}.items():
            assert np.array_equal(rows["next", key].squeeze(-1)[~filler], value[~filler])
            assert not rows["next", key][filler].any()
        assert np.array_equal(rows["observation"][~filler], seen[~filler])
        seen, ended = after, terminated | truncated
    assert frames == batch[MASK].sum() < batch.numel()
    assert len(episodes) == batch["next", "done"].sum()
    for episode in episodes:
        assert episode.episode_return == episode.length == (batch[IDS] == episode.traj_id).sum()


@pytest.mark.parametrize(
    "kind, env, options",
    [
        (Sync, Native, {"num_envs": 2}),
        pytest.param(
            MultiSync,
            Native,
            {"num_envs": 2, "num_workers": 2, "inference": "central"},
            marks=exhaustive,
        ),
    ],
)
def test_state_ids_and_infos_skip_the_filler_steps(kind, env, options):
    options = {"initial_state": {"total": 5.0}, "set_truncated": True, **options}
    options.update(info_keys=["count"], policy_info_keys=["count"])
    with kind(env, adds_up, frames_per_batch=12, **MASKED, **options) as collector:
        batch = torch.cat(take(collector, 2), 1)[2:]
    assert batch[IDS].tolist() == [[2, 2, -1, 6, 6, -1], [3, 3, 3, 7, 7, 7]]
    assert batch["total"].tolist() == [[5, 5, 0, 5, 5, 0], [5, 5, 6, 5, 5, 6]]
    assert batch["count"].tolist() == [[0, 1, 0, 0, 1, 0], [0, 1, 2, 0, 1, 2]]
    assert torch.equal(batch["next", "has_info", "count"], batch[MASK])
    assert batch["next", "truncated"][..., 0].tolist() == [[0] * 6, [0, 0, 1, 0, 0, 1]]


def test_what_uses_batches_leaves_the_filler_steps_out():
    options = {"frames_per_batch": 200, **MASKED}
    with Sync(cartpole, **options) as collector:
        batch = collector.next()
        with pytest.raises(TypeError, match="differ in size"):
            len(Sync(cartpole, total_frames=400, **options))
    real, padded = batch[batch[MASK]], split_trajectories(batch)
    assert len(real) < 200 and torch.equal(padded[padded[MASK]]["observation"], real["observation"])
    found, expected = (
        gae(each, each["observation"][..., :1], each["next", "observation"][..., :1])[each[MASK]]
        for each in (batch, padded)
    )
    assert torch.equal(found, expected)

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(200))
    with Sync(cartpole, replay_buffer=buffer, **options) as collector:
        collector.next()
    assert torch.equal(buffer[:]["observation"], real["observation"])

    with Sync(cartpole, trajs_per_batch=6, **options) as collector:
        episodes = collector.next()
    assert (episodes["next", "done"].sum((1, 2)) == 1).all()
    for episode in episodes:
        own = real[real[IDS] == episode[IDS][0]]
        assert torch.equal(episode[episode[MASK]]["observation"], own["observation"])


def test_a_dataset_gets_whole_episodes_without_filler_steps(tmp_path):
    with Sync(Native, frames_per_batch=10, **MASKED) as collector:
        with DatasetWriter(tmp_path / "counts-v0", collector) as writer:
            for batch in take(collector, 3):
                writer.extend(batch)
        lengths = sorted(episode.length for episode in collector.pop_episodes())
    stored = list(minari.MinariDataset(tmp_path / "counts-v0/data"))
    assert sorted(map(len, stored)) == lengths
    for episode in stored:
        assert episode.observations[:, 0].tolist() == list(range(len(episode) + 1))


def test_evaluation_counts_no_filler_step():
    result = evaluate(Native, episodes=6, filler_steps="mask")
    assert result.returns.tolist() == result.lengths.tolist() == [2, 3] * 3


@exhaustive
@pytest.mark.parametrize(
    "kind, env, options",
    [(PPOTrainer, cartpole, {"batch_size": 32}), (SACTrainer, Native, {"init_random_frames": 64})],
)
def test_the_trainers_count_only_real_frames(kind, env, options):
    collecting = {"filler_steps": "mask", "num_workers": 1}
    options = {"total_frames": 256, "frames_per_batch": 64, "num_envs": 1, **options}
    trainer = kind(env, seed=0, eval_episodes=2, collector_options=collecting, **options)
    trainer.train()
    stats = trainer.collector.stats()
    assert 256 <= trainer.collected_frames == stats["frames"] < 64 * stats["batches"]
    assert all(each.isfinite().all() for each in trainer.policy.parameters())


@pytest.mark.parametrize(
    ("lengths", "options"), [((2, 2), {}), ((2, 3), {"reset_at_each_iter": True})]
)
def test_an_async_vector_envs_filler_step_is_masked_after_a_reset_too(lengths, options):
    members = [partial(CountingEnv, length) for length in lengths]
    env = partial(AsyncVectorEnv, members, shared_memory=False, context="fork")
    with Sync(env, frames_per_batch=4, **MASKED, **options) as collector:
        batch = torch.cat(take(collector, 4), 1)
    assert batch[MASK][0, :4].tolist() == [True, True, False, True]
    rows = batch[batch[MASK]]
    assert torch.equal(rows["next", "observation"][:, 0], rows["observation"][:, 0] + 1)


def test_so_is_one_that_an_earlier_evaluation_has_left_due():
    members = [partial(CountingEnv, length) for length in (1, 2, 3, 4)]
    env = AsyncVectorEnv(members, shared_memory=False, context="fork")
    lengths = [evaluate(env, episodes=4, filler_steps="mask").lengths.tolist() for _ in range(3)]
    env.close()
    assert lengths == [[1, 2, 3, 4]] * 3


@exhaustive
def test_an_async_vector_env_without_shared_memory_is_taken_too():
    env = partial(AsyncVectorEnv, [lambda: CountingEnv((1, 5))] * 3, shared_memory=False)
    with Sync(env, frames_per_batch=60, **MASKED) as collector:
        batch = collector.next()
    assert_counting(batch)
    assert not batch[MASK].all()


def test_an_env_that_needs_no_filler_steps_takes_none():
    with Sync(lambda: SyncVectorEnv([CountingEnv] * 2), frames_per_batch=60, **MASKED) as c:
        assert c.next()[MASK].all()


@pytest.mark.parametrize(
    "env, options, remedy",
    [
        (cartpole, {"filler_steps": "refuse"}, "filler_steps='mask'"),
        (cartpole, {"max_frames_per_traj": 24}, "max_episode_steps"),
        (cartpole, {"reset_options": {"low": -0.1}}, "by itself"),
        (partial(Native, resets_at_once=True), {}, "autoreset_mode"),
        (lambda: SerialEnv(1, cartpole), {}, "straight to a collector"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(env, options, remedy):
    with pytest.raises(ValueError, match=remedy):
        with Sync(env, frames_per_batch=800, **{**MASKED, **options}) as collector:
            collector.next()
