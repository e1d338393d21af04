"""With `compact_keys`, a buffer must give the very bytes that one without it gives."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict

from rollstream.replay import LazyMemmapStorage, LazyTensorStorage, ListStorage
from tests.replay.support import rows, uniform
from tests.support.collectors import assert_same

COMPACT = dict(compact_keys=["observation"])
# Few values, so that frames match by chance too; and those on which == is no test of identity.
frames = st.sampled_from([0.0, -0.0, float("nan"), 1.0, 2.0])


def pairs(before, after):
    return TensorDict({"observation": before, "next": {"observation": after}}, len(before))


@settings(max_examples=50)
@given(
    st.integers(1, 12),
    st.lists(
        st.tuples(st.lists(st.tuples(frames, frames), min_size=1, max_size=15), st.booleans())
    ),
    st.sampled_from([LazyTensorStorage, LazyMemmapStorage]),
)
def test_any_rows_come_back_bit_for_bit(size, batches, storage):
    buffer, slots, written = uniform(size, storage, **COMPACT), {}, 0
    for batch, resume in batches:
        values = torch.tensor(batch)
        buffer.extend(pairs(*values.T))
        for row in values.view(torch.int32).tolist():
            slots[written % size], written = row, written + 1
        if resume:
            state, buffer = buffer.state_dict(), uniform(size, storage, **COMPACT)
            buffer.load_state_dict(state)
        found = torch.stack([buffer[:]["observation"], buffer[:]["next", "observation"]], 1)
        assert found.view(torch.int32).tolist() == list(slots.values())


def test_equal_checksums_are_not_taken_for_equal_frames(monkeypatch):
    monkeypatch.setattr(
        "rollstream.replay.compact.zlib", type("Colliding", (), {"crc32": lambda data: 7})
    )
    buffer, batch = uniform(9, **COMPACT), rows(0, 18)[::2]
    for part in batch.split(3):
        buffer.extend(part)
    assert_same(buffer[:], batch)


@pytest.mark.parametrize(
    ("steps", "time_first"),
    [pytest.param(1, False, marks=pytest.mark.exhaustive), (20, False), (5, True)],
)
def test_memory_about_halves_however_the_envs_are_interleaved(steps, time_first):
    """Two workers with four envs each, whose episodes last 100 steps."""
    random = np.random.default_rng(0)
    film = torch.from_numpy(random.integers(256, size=(2, 4, 3, 101, 48, 48), dtype=np.uint8))
    before, after = film[..., :-1, :, :].flatten(2, 3), film[..., 1:, :, :].flatten(2, 3)
    streams = TensorDict({"observation": before, "next": {"observation": after}}, [2, 4, 300])
    batches = [list(stream.split(steps, 1)) for stream in streams]
    order = random.permutation([0, 1] * (300 // steps))
    batches = [batches[worker].pop(0) for worker in order]
    batches = [(b.transpose(0, 1) if time_first else b).reshape(-1) for b in batches]
    plain, compact, used = uniform(1003), uniform(1003, **COMPACT), []
    for buffer in (plain, compact):
        tracemalloc.start()
        for batch in batches:
            buffer.extend(batch)
        traces = tracemalloc.take_snapshot().traces
        used.append(sum(t.size for t in traces if t.domain == np.lib.tracemalloc_domain))
        tracemalloc.stop()
    assert 0.5 < used[1] / used[0] < 0.54
    assert_same(compact[:], plain[:])
    assert_same(compact.sample(50), plain.sample(50))


def test_nested_observations_with_text():
    def observation(start):
        pixels = torch.arange(start, start + 4).bfloat16()[:, None]
        entries = {
            "pixels": pixels,
            "none": pixels[:, :0],
            "text": NonTensorStack(*"abcde"[start:][:4]),
        }
        return TensorDict(entries, 4)

    buffer, batch = uniform(4, **COMPACT), pairs(observation(0), observation(1))
    buffer.extend(batch)
    buffer.load_state_dict(buffer.state_dict())
    assert buffer[:]["next", "observation", "text"] == list("bcde")
    texts = [("observation", "text"), ("next", "observation", "text")]
    assert_same(buffer[:].exclude(*texts), batch.exclude(*texts))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (rows(0, 4).exclude("observation"), "tensors under 'observation'"),
        (rows(0, 4).reshape(2, 2), r"reshape\(-1\)"),
        (rows(0, 4).exclude("next"), "missing"),
        (pairs(torch.ones(2), torch.ones(2).double()), r"float32\[\] and float64\[\]"),
    ],
)
def test_what_cannot_be_compacted_is_refused(batch, message):
    buffer = uniform(4, ListStorage, **COMPACT)
    with pytest.raises(ValueError, match=message):
        buffer.extend(batch)
    buffer.extend(rows(0, 4))
    assert_same(buffer[:], rows(0, 4))
