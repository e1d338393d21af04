"""Buffers behind real collectors."""

import sys
import threading
from functools import partial

import pytest
import torch

from rollstream.testing import CountingEnv
from tests.replay.support import contents, prioritized, rows, rows_of, uniform
from tests.support.collectors import MultiAsync, Sync, assert_counting, assert_same, make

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
