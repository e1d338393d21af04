import copy
import pickle
import sys

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack

from rollstream.replay import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    TensorDictReplayBuffer,
)
from tests.replay.support import contents, every_storage, prioritized, rows, rows_of, uniform
from tests.support.collectors import assert_same


@every_storage
@pytest.mark.parametrize("make", [uniform, prioritized])
def test_the_ring_keeps_the_newest_rows(make, storage):
    buffer, slots, written = make(7, storage), {}, 0
    for count in [3, 0, 4, 1, 6, 7, 23, 2]:
        index = buffer.extend(rows(written, written + count))
        assert index.tolist() == [n % 7 for n in range(written, written + count)]
        slots.update({n % 7: n for n in range(written, written + count)})
        written += count
        assert (len(buffer), buffer.write_count) == (len(slots), written)
        assert_same(buffer[:], rows_of([slots[slot] for slot in range(len(slots))]))
        sample = buffer.sample(100)
        assert set(sample["index"].tolist()) == set(slots)
        assert_same(contents(sample), rows_of([slots[slot] for slot in sample["index"].tolist()]))


def test_add_indexing_and_iteration():
    buffer = uniform(5, batch_size=3)
    assert [buffer.add(row) for row in rows(10, 14)] == [0, 1, 2, 3]
    assert_same(buffer[-1], rows_of(13))
    assert_same(buffer[torch.tensor([[0, 2], [1, 1]])], rows_of([[10, 12], [11, 11]]))
    assert buffer[2:2].shape == (0,)
    assert [sample.shape for sample, _ in zip(buffer, range(9), strict=False)] == [(3,)] * 9
    assert buffer.sample(2).device == torch.device("cpu")
    with pytest.raises(IndexError, match="no slot 4"):
        buffer[4]
    with pytest.raises(TypeError, match="whole numbers"):
        buffer[torch.ones(4, dtype=torch.bool)]


def test_a_key_gives_that_entry_of_all_rows():
    buffer = uniform(4, compact_keys=["observation"])
    buffer.extend(rows(0, 6))
    expected = rows_of([4, 5, 2, 3])
    assert buffer["number"].tolist() == [4, 5, 2, 3]
    assert torch.equal(buffer["next", "observation"], expected["next", "observation"])
    assert_same(buffer["next"], expected["next"])
    with pytest.raises(KeyError, match="holds no 'reward'"):
        buffer["reward"]


def test_two_dimensions_are_not_taken_for_two_slots():
    buffer = uniform(4)
    buffer.extend(rows(0, 12).reshape(4, 3))
    assert buffer[1][2]["number"] == 5
    with pytest.raises(TypeError, match=r"buffer\[i\]\[t\]"):
        buffer[1, 2]


def test_info_has_one_value_for_each_row():
    buffer = prioritized(4, alpha=1, beta=1)
    buffer.extend(rows(0, 12).reshape(4, 3))
    buffer.update_priority([0, 1, 2, 3], [1, 2, 3, 4])
    sample, info = buffer.sample(20, return_info=True)
    assert info.keys() == {"index", "priority_weight", "index_generation"}
    assert torch.equal(info["index"] * 3, sample["number"][:, 0])
    torch.testing.assert_close(info["priority_weight"], 1 / (info["index"] + 1))


def test_a_scratch_dir_may_be_under_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert LazyMemmapStorage(4, scratch_dir="~/rows").scratch_dir == tmp_path / "home" / "rows"


def test_samples_are_delivered_to_the_storages_device():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4, device="meta"))
    buffer.extend(rows(0, 3))
    assert {value.device.type for value in buffer.sample(2).values(True, True)} == {"meta"}


def test_rows_of_several_steps_stay_whole():
    buffer = prioritized(4, alpha=1, beta=1)
    buffer.extend(rows(0, 15).reshape(3, 5))
    sample = buffer.sample(40)
    assert len(buffer) == 3 and sample.shape == (40, 5)
    assert_same(contents(sample), rows_of(sample["index"] * 5 + torch.arange(5)))
    buffer.update_tensordict_priority(sample.set("td_error", sample["number"]))
    sample = buffer.sample(40)
    torch.testing.assert_close(sample["priority_weight"], 4 / (sample["index"] * 5 + 4))
    with pytest.raises(ValueError, match=r"reshape\(-1\)"):
        buffer.extend(rows(0, 5))


@every_storage
def test_every_dtype_text_and_agent_dimensions(storage):
    dtypes = [torch.bool, torch.uint16, torch.bfloat16, torch.half, torch.double, torch.cfloat]
    batch = TensorDict({str(kind): torch.arange(8).reshape(2, 4).T.to(kind) for kind in dtypes}, 4)
    batch["nothing"] = torch.zeros(4, 0)
    batch["learned"] = torch.ones(4, requires_grad=True) * 2
    batch["agents"] = TensorDict({"action": torch.arange(12).reshape(4, 3)}, [4, 3])
    buffer = uniform(4, storage)
    buffer.extend(batch.clone().set("text", NonTensorStack(*"abcd")))
    stored = buffer[[3, 1]]
    assert stored["text"] == ["d", "b"]
    assert stored["agents"].shape == (2, 3) and not stored["learned"].requires_grad
    assert_same(
        stored.exclude("text"),
        batch[3:4].apply(lambda a, b: torch.cat([a, b]), batch[1:2], batch_size=[2]),
    )


@every_storage
def test_nothing_is_shared_with_the_input_or_the_samples(storage):
    buffer, batch = uniform(2, storage), rows(0, 2)
    notes = [{"seen": [0]}, {"seen": [1]}]
    batch.set("note", NonTensorStack(*notes))
    buffer.extend(batch)
    assert "index" not in batch
    for touched in (batch, buffer.sample(9), buffer[:], buffer[:1]):
        touched["observation"].zero_()
        touched["note"][0]["seen"].append(9)
    assert_same(buffer[:].exclude("note"), rows(0, 2))
    assert buffer[:]["note"] == [{"seen": [0]}, {"seen": [1]}]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b.set("more", b["number"]), "batch has the key 'more'"),
        (lambda b: b.exclude("next"), r"buffer has the key \('next', 'observation'\)"),
        (lambda b: b.set("number", b["number"].int()), r"'number' as int32\[\].*int64"),
        (lambda b: b.set("observation", torch.ones(2, 1)), r"float32\[1\].*ListStorage"),
        (lambda b: b.set("number", NonTensorStack("a", "b")), "'number' as non-tensor"),
        (lambda b: b.set("next", TensorDict(b["next"].to_dict(), [2, 3])), "'next'.*dimensions"),
        (lambda b: b.set("index", b["number"]), "exclude"),
        (lambda b: b.set("number", b["number"].to(torch.float8_e5m2)), "'number' cannot be stored"),
        (lambda b: b.select(), "no entries"),
        (lambda b: b[0], "add"),
        (lambda b: b.to_dict(), "takes a TensorDict"),
    ],
)
def test_a_batch_that_does_not_fit_changes_nothing(change, message):
    buffer = uniform(3)
    buffer.extend(rows(0, 3))
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.extend(change(rows(3, 5)))
    assert buffer.write_count == 3
    assert_same(buffer[:], rows(0, 3))


@every_storage
def test_infos_may_come_late_widen_and_go(storage):
    def with_info(start, values):
        info = {"info": {"lives": torch.tensor(values)}, "has_info": {"lives": [True, True]}}
        return rows(start, start + 2).update({"next": info})

    buffer = uniform(7, storage)
    buffer.extend(rows(0, 2))
    buffer.extend(with_info(2, [2**40 + 1, 3]))
    buffer.extend(with_info(4, [0.5, 1.5]))
    assert buffer[:]["next", "info", "lives"].tolist() == [0, 0, 2**40 + 1, 3, 0.5, 1.5]
    buffer.extend(rows(6, 10))
    assert buffer[:]["next", "info", "lives"].tolist() == [0, 0, 0, 3, 0.5, 1.5, 0]
    assert buffer[:]["next", "has_info", "lives"].tolist() == [0, 0, 0, 1, 1, 1, 0]


def test_only_list_storage_takes_ragged_rows():
    def row(length):
        return TensorDict({"length": length, "items": torch.arange(length)})

    buffer, ragged = uniform(5, ListStorage), lazy_stack([row(1), row(3)])
    with pytest.raises(ValueError, match=r"'items' differs in shape.*ListStorage"):
        uniform(5).extend(ragged)
    buffer.extend(torch.stack([row(2), row(2)]))
    buffer.extend(ragged)
    buffer.add(row(4))
    ragged[0]["items"].fill_(9)
    buffer[:][2]["items"].fill_(9)
    assert [each["items"].tolist() for each in buffer[:]] == [[*range(n)] for n in (2, 2, 1, 3, 4)]
    for each in buffer.sample(9):
        assert_same(contents(each), row([2, 2, 1, 3, 4][each["index"]]))
    with pytest.raises(ValueError, match="Convert"):
        buffer.add(row(2).set("items", torch.ones(2)))


def test_uniform_frequencies():
    buffer = uniform(50)
    buffer.extend(rows(0, 20))
    counts = np.bincount(buffer.sample(100_000)["index"])
    assert len(counts) == 20 and np.abs(counts - 5000).max() < 4.5 * 5000**0.5


@pytest.mark.parametrize("make", [uniform, prioritized])
def test_the_generator_is_the_buffers_own(make):
    def draws(seed):
        torch.manual_seed(seed)
        buffer = make(100, generator=None)
        buffer.extend(rows(0, 100))
        before = torch.get_rng_state()
        index = buffer.sample(20)["index"].tolist()
        assert torch.equal(torch.get_rng_state(), before)
        return index

    assert draws(1) == draws(1) != draws(2)


def test_an_interrupt_at_any_line_leaves_whole_rows():
    def interrupt(frame, event, _):
        nonlocal countdown
        if "/rollstream/replay/" not in frame.f_code.co_filename:
            return None
        # Python never runs a signal handler between the end of a with block and its exit.
        if (
            event == "line"
            and frame.f_code.co_name != "extend"
            and (countdown := countdown - 1) < 0
        ):
            raise KeyboardInterrupt
        return interrupt

    outcomes, previous = set(), sys.gettrace()
    for line in range(1000):
        buffer, countdown, batch = prioritized(4, compact_keys=["observation"]), line, rows(3, 6)
        buffer.extend(rows(0, 3))
        sys.settrace(interrupt)
        try:
            buffer.extend(batch)
            break
        except KeyboardInterrupt:
            outcomes.add(buffer.write_count)
        finally:
            sys.settrace(previous)
        assert_same(buffer[:], rows_of([0, 1, 2] if len(buffer) == 3 else [4, 5, 2, 3]))
        assert len(buffer.sample(100)["index"].unique()) == len(buffer)
    assert outcomes == {3, 6}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LazyTensorStorage(0), "max_size"),
        (lambda: LazyTensorStorage(2, device="cuda:99"), "present: cpu"),
        (lambda: uniform(2).extend(rows(0, 2).set(("index", "env"), torch.ones(2))), "overwrite"),
        (lambda: pickle.dumps(uniform(2)), "state_dict"),
        (lambda: copy.copy(uniform(2)), "state_dict"),
        (lambda: TensorDictReplayBuffer(storage=100), "LazyTensorStorage"),
        (lambda: TensorDictReplayBuffer(storage=uniform(2).storage), "another buffer"),
        (lambda: uniform(2, batch_size=0), "batch_size"),
        (lambda: uniform(2, generator=3), "torch.Generator"),
        (lambda: uniform(2, compact_keys="observation"), "list of keys"),
        (lambda: uniform(2).sample(), "Give batch_size"),
        (lambda: uniform(2).sample(1), "empty buffer"),
        (lambda: prioritized(2, alpha=-1), "alpha"),
        (lambda: prioritized(2, beta=float("nan")), "beta"),
        (lambda: prioritized(2, eps=0), "eps"),
        (lambda: prioritized(2, reduction="first"), "reduction"),
    ],
)
def test_misuse_is_named(build, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        build()
