import threading

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollstream.replay.priority_tree import PriorityTree
from tests.replay.support import prioritized, rows, uniform


def assert_priorities(buffer, expected):
    """As the weights show them, at alpha = beta = 1."""
    sample = buffer.sample(3000)
    assert len(sample["index"].unique()) == len(expected)
    weights = min(expected) / torch.tensor(expected, dtype=torch.float32)
    torch.testing.assert_close(sample["priority_weight"], weights[sample["index"]])


def filled(count, size=None, **options):
    buffer = prioritized(size or count, alpha=1, beta=1, **options)
    buffer.extend(rows(0, count))
    return buffer


@pytest.mark.parametrize(("size", "alpha"), [(40, 0.7), (40, 0), (5000, 1), (70_001, 2)])
def test_frequencies_and_weights_follow_the_formula(size, alpha):
    count, draws, beta, eps = size - 3, 200_000, 0.4, 0.05
    random = np.random.default_rng(0)
    priorities = random.random(count) * np.linspace(0, 3, count)
    buffer = prioritized(size, alpha=alpha, beta=1, eps=eps)
    buffer.extend(rows(0, count))
    buffer.update_priority(np.arange(count), 50 * random.random(count))
    for part in np.array_split(random.permutation(count), 9):
        buffer.update_priority(part, priorities[part])
    buffer.beta = beta
    sample = buffer.sample(draws)
    index = sample["index"].numpy()

    chance = (priorities + eps) ** alpha / ((priorities + eps) ** alpha).sum()
    for groups in (np.arange(count) * 37 // count, np.arange(count) % 32):
        expected = draws * np.bincount(groups, chance)
        assert (np.abs(np.bincount(groups[index]) - expected) < 4.5 * expected**0.5).all()
    weights = (count * chance) ** -beta
    np.testing.assert_allclose(sample["priority_weight"], weights[index] / weights.max(), 1e-6)
    assert torch.equal(sample["number"], sample["index"])


@pytest.mark.parametrize(("size", "count"), [(1, 1), (4097, 4097), (70_000, 17), (70_000, 66_001)])
def test_the_tree_agrees_with_a_running_total(size, count):
    random = np.random.default_rng(0)
    masses = 10 ** random.uniform(-8, 3, count)
    tree = PriorityTree(size, alpha=1, eps=0)
    tree.set_masses(np.arange(count), masses)
    uniforms = np.append(random.random(5000), 0)
    expected = masses.cumsum().searchsorted(uniforms * masses.sum())
    assert tree.draw(uniforms, count, 1)[0].tolist() == expected.tolist()
    assert tree.draw(uniforms[:9], count, 1)[0].tolist() == expected[:9].tolist()
    assert tree.draw(np.array([1.0]), count, 1)[0] == count - 1  # as if rounded up


def test_weights_follow_the_lowest_priority_as_it_comes_and_goes():
    buffer, random = filled(3000), np.random.default_rng(0)
    priorities = np.ones(3000)
    for _ in range(40):
        index = np.append(random.integers(3000, size=4), priorities.argsort()[:3])
        priorities[index] = values = random.uniform(0.1, 2, 7)
        buffer.update_priority(index, values)
        sample = buffer.sample(5)
        expected = priorities.min() / priorities[sample["index"]]
        np.testing.assert_allclose(sample["priority_weight"], expected, 1e-6)


def test_new_rows_get_the_highest_priority_so_far():
    buffer = filled(2, size=4)
    buffer.update_priority(0, 0.5)
    buffer.extend(rows(2, 3))
    assert_priorities(buffer, [0.5, 1, 1])
    buffer.update_priority(1, 8)
    buffer.update_priority(1, 2)
    buffer.extend(rows(3, 5))
    assert_priorities(buffer, [8, 2, 1, 8])


def test_rows_may_bring_their_priorities():
    buffer = prioritized(3, alpha=1, beta=1, priority_key=("loss", "error"))
    buffer.extend(rows(0, 7).set(("loss", "error"), torch.arange(7.0)[:, None]))
    assert_priorities(buffer, [6, 4, 5])
    with pytest.raises(ValueError, match="one is -1"):
        buffer.extend(rows(7, 8).set(("loss", "error"), -torch.ones(1, 1)))
    assert buffer[:]["number"].tolist() == [6, 4, 5]


def test_the_last_duplicate_counts_and_a_negative_index_is_skipped():
    buffer = filled(3, size=5000)
    errors = torch.tensor([0.25, 9, 3, 2], requires_grad=True).bfloat16()
    buffer.update_priority(torch.tensor([1, -1, 0, 1]), errors)
    buffer.update_priority([], [])
    assert_priorities(buffer, [3, 2, 1])


@pytest.mark.parametrize("reduction", ["max", "min", "mean", "median", "sum"])
def test_several_errors_for_a_row_are_reduced_as_in_torchrl(reduction):
    from torchrl.data.replay_buffers.utils import _reduce

    buffer = filled(2, reduction=reduction)
    errors = torch.tensor([[1.0, 9, 2, 4], [3, 3, 8, 5]])
    sample = TensorDict({"index": torch.arange(2), "td_error": errors.view(2, 2, 2)}, 2)
    buffer.update_tensordict_priority(sample)
    assert_priorities(buffer, _reduce(errors, reduction, dim=1).tolist())
    for wrong in (torch.nan, -0.5):
        errors[0, 0] = wrong
        with pytest.raises(ValueError, match="finite and not negative"):
            buffer.update_tensordict_priority(sample)


@pytest.mark.parametrize("one_a_row", [False, True])
def test_the_index_of_rows_with_several_steps_names_each_row_once(one_a_row):
    buffer = prioritized(3, alpha=1, beta=1)
    buffer.extend(rows(0, 12).reshape(3, 4))
    sample = buffer.sample(50)
    writer = threading.Thread(target=buffer.extend, args=(rows(0, 4).reshape(1, 4),))
    writer.start()
    writer.join()
    errors = 20 - sample["number"]  # highest at a row's first step
    buffer.update_priority(sample["index"], errors[:, 0] if one_a_row else errors)
    assert_priorities(buffer, [1, 16, 12])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [5, np.nan]), "one is nan"),
        (([0, 1], [5, np.inf]), "one is inf"),
        (([0, 1], [5, -2]), "one is -2.*absolute"),
        (([0, 1], [5, 1e300]), "out of range"),
        (([0, 1], [5, 5, 5, 5]), r"2 rows.*shape \[4\]"),
        (([0, 3], [5, 5]), "no slot 3"),
        (([0.0, 1.0], [5, 5]), "whole numbers"),
        (([0, 1], [5, 5], [0]), "1 generations"),
    ],
)
def test_a_bad_update_changes_nothing(arguments, message):
    buffer = filled(3, size=4)
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        buffer.update_priority(*arguments)
    buffer.extend(rows(3, 4))
    assert_priorities(buffer, [1, 1, 1, 1])


def test_a_sample_without_errors_is_refused_unless_sampling_is_uniform():
    buffer, plain = filled(3), uniform(3)
    with pytest.raises(KeyError, match="td_error"):
        buffer.update_tensordict_priority(buffer.sample(2))
    plain.extend(rows(0, 3))
    plain.update_tensordict_priority(plain.sample(2))
    assert "priority_weight" not in plain.sample(2)


@pytest.mark.parametrize("how", ["sample", "generation", "index"])
def test_a_slot_that_was_overwritten_keeps_its_new_rows_priority(how):
    buffer = filled(4)
    sample = buffer.sample(100).set("td_error", torch.full((100,), 0.25))
    writer = threading.Thread(target=buffer.extend, args=(rows(4, 6),))
    writer.start()
    writer.join()
    if how == "index":
        buffer.update_priority(sample["index"].clone(), sample["td_error"])
    elif how == "generation":
        buffer.sample(1)
        buffer.update_priority(sample["index"], sample["td_error"], sample["index_generation"])
    else:
        buffer.sample(1)
        buffer.update_tensordict_priority(sample)
    assert_priorities(buffer, [1, 1, 0.25, 0.25])


def test_the_slots_from_extend_are_never_taken_for_an_old_sample():
    buffer = filled(2)
    while buffer.sample(1)["index"] != 0:
        pass
    buffer.update_priority(buffer.extend(rows(2, 3)), 4)
    assert_priorities(buffer, [4, 1])


def test_torchrls_loss_uses_the_weights_and_gives_the_priorities():
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss

    torch.manual_seed(0)
    actor = QValueActor(torch.nn.Linear(3, 2), action_space="categorical")
    loss = DQNLoss(actor, action_space="categorical", delay_value=False)
    flags = torch.zeros(3, 1, dtype=torch.bool)
    more = {"reward": torch.ones(3, 1), "done": flags, "terminated": flags}
    buffer = prioritized(3, alpha=1, beta=1)
    buffer.extend(rows(0, 3).update({"action": torch.tensor([0, 1, 1]), "next": more}))
    buffer.update_priority([0, 1, 2], [1, 2, 4])
    sample = buffer.sample(99)
    value = loss(sample)["loss"]
    errors, weights = sample["td_error"][:, 0], sample["priority_weight"]
    torch.testing.assert_close(value.detach(), (errors * weights).sum() / weights.sum())
    buffer.update_tensordict_priority(sample)
    by_slot = dict(zip(sample["index"].tolist(), errors.tolist(), strict=True))
    assert_priorities(buffer, [by_slot[slot] for slot in range(3)])
