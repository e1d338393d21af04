"""Buffers behind real collectors."""

import sys
import threading
import tracemalloc
from collections import defaultdict
from functools import partial

import gymnasium
import pytest
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from rollstream.testing import CountingEnv, FailingEnv
from rollstream.training import ReplayBufferTrainer, Trainer, mask_batch
from tests.replay.support import contents, prioritized, rows, rows_of, uniform
from tests.replay.test_state import serialized
from tests.support.collectors import MultiAsync, MultiSync, Sync, assert_counting, assert_same, make

env = partial(CountingEnv, (2, 9))


@pytest.mark.parametrize(
    "options",
    [
        {"set_truncated": True},
        {"reset_at_each_iter": True},
        {"max_frames_per_traj": 3, "info_keys": ["steps"]},
        {"split_trajs": True},
        {"trajs_per_batch": 2},
    ],
    ids=str,
)
def test_next_is_rebuilt_however_episodes_are_cut(options):
    buffer, seen = uniform(37, compact_keys=["observation"]), []
    options = dict(options, replay_buffer=buffer, postproc=seen.append, seed=0)
    with make(Sync, env, steps=4, num_envs=3, **options) as collector:
        for turn in range(9):
            collector.next()
            if turn % 4 == 1:
                collector.reset()
    flat = [batch.reshape(-1) for batch in seen]
    real = torch.cat([b[b["collector", "mask"]] if "mask" in b["collector"] else b for b in flat])
    assert len(real) == buffer.write_count > 37
    assert_same(buffer[torch.arange(len(real) - 37, len(real)) % 37], real[-37:])


def stacked(env_index, crashes=None, slow=0.0):
    options = dict(length=(2, 9), truncate=env_index % 2 == 1, step_seconds=slow * (env_index > 1))
    if crashes and env_index == 0:
        return FrameStackObservation(FailingEnv("exit", after=10, once=crashes, **options), 3)
    return FrameStackObservation(CountingEnv(**options), 3)


def assert_follows_episodes(buffer, batches, transitions=None, slices=None):
    """Checks samples against the collected rows, grouped by their ids. `gamma` must be 0.5."""
    real = torch.cat([mask_batch(batch).reshape(-1) for batch in batches])
    assert len(real) == buffer.write_count > len(buffer)
    episodes, done = defaultdict(list), real["next", "done"]
    for number, traj_id in enumerate(real["collector", "traj_ids"].tolist()):
        if not episodes[traj_id] or done[episodes[traj_id][-1][-1]]:
            episodes[traj_id].append([])
        episodes[traj_id][-1].append(number)
    runs = [run[i : i + 3] for each in episodes.values() for run in each for i in range(len(run))]
    ahead = {run[0] % len(buffer): run for run in sorted(runs)}

    transitions = buffer.sample(400) if transitions is None else transitions
    runs = [ahead[slot] for slot in transitions["index"].tolist()]
    expected = real[[run[0] for run in runs]].set("next", real[[run[-1] for run in runs]]["next"])
    rewards, steps = real["next", "reward"][:, 0].tolist(), torch.tensor([[len(r)] for r in runs])
    sums = [[sum(0.5**i * rewards[n] for i, n in enumerate(run))] for run in runs]
    expected["next", "reward"], expected["steps_to_next_obs"] = torch.tensor(sums), steps
    expected["discount"] = 0.5**steps * ~expected["next", "terminated"]
    assert_same(contents(transitions), expected)

    slices = buffer.sample_slices(100, 3) if slices is None else slices
    numbers = torch.tensor([ahead[slot] for slot in slices["index"][:, 0].tolist()])
    assert_same(contents(slices), real[numbers])


EPISODIC = dict(n_step=3, gamma=0.5, frame_stack=3)
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Sync, {"set_truncated": True}),
        (Sync, {"max_frames_per_traj": 5, "info_keys": ["steps"]}),
        (Sync, {"split_trajs": True}),
        (Sync, {"trajs_per_batch": 3}),
        (MultiAsync, {"max_restarts": 1}),
        exhaustive(Sync, {"reset_at_each_iter": True}),
        exhaustive(MultiSync, {"max_restarts": 1}),
        exhaustive(MultiSync, {"preemptive_threshold": 0.5}),
        exhaustive(MultiAsync, {"trajs_per_batch": 3}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.filterwarnings("error:.*(do not start from|is not a stack)")
def test_samples_follow_episodes_however_they_are_collected(kind, options, tmp_path):
    crashes = tmp_path / "crashed" if "max_restarts" in options else None
    factory = partial(stacked, crashes=crashes, slow=0.01 * ("preemptive_threshold" in options))
    buffer, seen = prioritized(70, **EPISODIC), []
    options = dict(options, replay_buffer=buffer, postproc=seen.append, seed=0)
    with make(kind, factory, steps=4, num_envs=4, **options) as collector:
        while buffer.write_count < 120 or (crashes and not collector.stats()["restarts"]):
            collector.next()
            buffer.sample(1)  # so that rows are linked batch by batch
            if len(seen) == 6:
                collector.reset()
            if buffer.write_count > 70:
                assert_follows_episodes(buffer, seen)
        for _ in range(4):
            collector.next()
    assert_follows_episodes(buffer, seen)


def test_samples_follow_episodes_across_filler_steps():
    def factory():
        return gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=14)

    buffer, seen = uniform(50, n_step=3, gamma=0.5), []
    options = dict(filler_steps="mask", replay_buffer=buffer, postproc=seen.append, seed=0)
    with Sync(factory, frames_per_batch=12, total_frames=180, **options) as collector:
        list(collector)
    assert not all(batch["collector", "mask"].all() for batch in seen)
    assert_follows_episodes(buffer, seen)


def test_a_game_with_a_reward_for_each_agent_gives_slices_but_no_n_step_samples():
    tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe_v3")
    with Sync(tictactoe.env, frames_per_batch=40, seed=0) as collector:
        batch = collector.next().reshape(-1)
    with pytest.raises(ValueError, match="use sample_slices"):
        uniform(40, n_step=2).extend(batch)
    (buffer := uniform(40)).extend(batch)
    slices = buffer.sample_slices(50, 5)
    assert_same(contents(slices), batch[slices["index"][:, :1] + torch.arange(5)])
    assert not slices["next", "done"][:, :-1].any()


@pytest.mark.parametrize("draws", ["transitions", "slices"])
def test_a_trainer_learns_from_whole_episodes_before_and_after_resuming(draws, tmp_path):
    class Slices(ReplayBufferTrainer):
        def sample(self, batch=None):
            return self.replay_buffer.sample_slices(8, 3)

    def train(frames):
        def loss(sample):
            if buffer.write_count > 30:
                assert_follows_episodes(buffer, seen, **{draws: sample})
                checked.append(buffer.write_count)
            sample["td_error"] = sample["next", "reward"] + 1
            return {"loss": weight.square()}

        weight, buffer = torch.ones((), requires_grad=True), prioritized(30, **EPISODIC)
        collector = make(Sync, stacked, steps=4, num_envs=3, postproc=seen.append, seed=0)
        trainer = Trainer(
            collector=collector,
            total_frames=frames,
            optim_steps_per_batch=1,
            loss_module=loss,
            optimizer=torch.optim.SGD([weight], 0.1),
            save_trainer_file=(file := tmp_path / "run.pt"),
            progress_bar=False,
        )
        hook = Slices if draws == "slices" else ReplayBufferTrainer
        hook(buffer, 20, flatten_tensordicts=True).register(trainer)
        (trainer.load_from_file(file) if file.exists() else trainer).train()
        assert buffer.state_dict()["priorities"]["highest"] > 1

    seen, checked = [], []
    train(48)
    train(72)
    assert checked == [36, 48, 60, 72]


@pytest.mark.exhaustive
@pytest.mark.parametrize("native", [False, True])
def test_a_row_of_pong_takes_under_9_kb(native):
    ale = pytest.importorskip("ale_py.vector_env")

    def pong():
        if native:
            return ale.AtariVectorEnv("pong", num_envs=1, autoreset_mode="SameStep")
        game = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
        return FrameStackObservation(AtariPreprocessing(game), 4)

    with make(Sync, pong, steps=20, batches=15, max_frames_per_traj=100, seed=0) as collector:
        batches = [batch.reshape(-1) for batch in collector]
    tracemalloc.start()
    buffer = prioritized(500, n_step=3, gamma=0.5, frame_stack=4)
    for batch in batches:
        buffer.extend(batch)
    buffer.sample(1)
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert max(allocated, len(serialized(buffer.state_dict()))) / 500 < 9000
    assert_follows_episodes(buffer, batches)


def test_learning_while_async_workers_fill_the_buffer():
    buffer = prioritized(50, compact_keys=["observation"], batch_size=64)
    written = threading.Semaphore(0)
    options = dict(replay_buffer=buffer, postproc=lambda batch: written.release())
    with make(MultiAsync, env, steps=3, num_envs=4, **options) as collector:
        collector.start()
        while not len(buffer) and written.acquire():
            pass
        while buffer.write_count < 600:
            sample = buffer.sample()
            assert_counting(sample)
            buffer.update_tensordict_priority(sample.set("td_error", sample["next", "reward"]))
    assert_counting(buffer[:])


@pytest.mark.exhaustive
def test_samples_follow_episodes_while_async_workers_fill_the_buffer():
    """An observation is `[steps taken, sum of the actions, length]`, and a reward `action + 1`."""
    buffer = prioritized(80, n_step=3, gamma=1, frame_stack=3)
    written = threading.Semaphore(0)
    options = dict(replay_buffer=buffer, postproc=lambda batch: written.release(), seed=0)
    with make(MultiAsync, stacked, steps=3, num_envs=4, **options) as collector:
        collector.start()
        while len(buffer) < 80 and written.acquire():
            pass
        while buffer.write_count < 2000:
            sample, slices = buffer.sample(64), buffer.sample_slices(8, 3)
            change = (sample["next", "observation"] - sample["observation"])[:, -1]
            assert (change[:, :1] == sample["steps_to_next_obs"]).all()
            assert (change.sum(1, keepdim=True) == sample["next", "reward"]).all()
            assert slices["observation"][:, 1:].equal(slices["next", "observation"][:, :-1])
            assert not slices["collector", "traj_ids"].diff().any()
            buffer.update_tensordict_priority(sample.set("td_error", sample["next", "reward"]))


def test_samples_and_states_are_consistent_beside_a_writer():
    def write():
        while not stop.is_set():
            buffer.extend(rows(buffer.write_count, buffer.write_count + 7))

    buffer, copy = (prioritized(20, compact_keys=["observation"]) for _ in range(2))
    buffer.extend(rows(0, 20))
    stop, writer, interval = (
        threading.Event(),
        threading.Thread(target=write),
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-5)
    writer.start()
    try:
        while buffer.write_count < 2000:
            assert writer.is_alive()
            sample = buffer.sample(30)
            assert_same(
                contents(sample), rows_of(sample["index_generation"] * 20 + sample["index"])
            )
            copy.load_state_dict(buffer.state_dict())
            newest = torch.arange(copy.write_count - 20, copy.write_count)
            assert_same(copy[newest % 20], rows_of(newest))
    finally:
        stop.set()
        writer.join()
        sys.setswitchinterval(interval)
