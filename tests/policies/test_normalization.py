import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from rollstream.policies import ObservationNorm
from rollstream.testing import CountingEnv
from tests.support.collectors import MultiSync, Sync, assert_counting, make, over

VECTOR = Box(-np.inf, np.inf, (3,))
NESTED = Dict(
    position=VECTOR, mask=Box(0, 1, (3,), np.int8), pair=Tuple([Discrete(9), Box(0, 99, ())])
)


def assert_describes(loc, scale, rows):
    rows = rows.double().numpy()
    np.testing.assert_allclose(loc, rows.mean(0), rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(scale, np.sqrt(rows.var(0) + 1e-8), rtol=1e-6)


def nested_env():
    def spread(seen):
        pair = int(seen[0]), np.array(seen[1] * 2)
        return {"position": seen, "mask": np.array([1, 0, 1], np.int8), "pair": pair}

    return gymnasium.wrappers.TransformObservation(CountingEnv((2, 6)), spread, NESTED)


def test_statistics_equal_those_of_all_rows_at_once():
    torch.manual_seed(0)
    norm = ObservationNorm(VECTOR, clip=None)
    shapes = [(3,), (0, 3), (7, 3), (4, 5, 3), (1_500_000, 3)]
    batches = [torch.randn(shape) * (1 + i) + 100 * i for i, shape in enumerate(shapes)]
    assert torch.equal(norm(batches[2]), batches[2])
    for batch in batches:
        norm.update(batch)
    rows = torch.cat([batch.reshape(-1, 3) for batch in batches])
    assert norm.count == len(rows)
    assert_describes(norm.loc, norm.scale, rows)
    assert_close(norm(batches[3]), (batches[3] - rows.mean(0)) / rows.std(0))


def test_small_batches_still_count_after_billions_of_rows_and_a_cast():
    norm = ObservationNorm(Box(-np.inf, np.inf, ()))
    norm.update(torch.tensor([999.0, 1001.0]))
    state = norm.state_dict()
    old = state["statistics.0.count"] = torch.tensor(5_000_000_000)
    norm.load_state_dict(state)
    norm.float()
    for _ in range(1000):  # each moves the mean by a third of float32's resolution
        norm.update(torch.full((1000,), 1100.0))
    share = 1e6 / (int(old) + 1e6)
    assert norm.count == 5_001_000_000
    assert float(norm.loc) == pytest.approx(1000 + 100 * share, abs=1e-4)
    assert float(norm.scale) ** 2 == pytest.approx((1 - share) * (1 + share * 100**2), rel=1e-6)


def test_results_are_clipped_and_pixels_become_floats():
    norm = ObservationNorm(Box(0, 255, (1,), np.uint8), clip=3)
    norm.update(torch.tensor([[100], [104]], dtype=torch.uint8))
    pixels = torch.tensor([[0], [101], [255]], dtype=torch.uint8)
    assert_close(norm(pixels), torch.tensor([[-3], [-0.5], [3]]))


@pytest.mark.parametrize("padding", [{"split_trajs": True}, {"trajs_per_batch": 6}])
def test_padding_rows_are_left_out(padding):
    with make(Sync, lambda: CountingEnv((2, 9)), steps=20, seed=0, **padding) as collector:
        batch = collector.next()
    norm, mask = ObservationNorm(VECTOR), batch["collector", "mask"]
    norm.update(batch)
    assert norm.count == mask.sum() < mask.numel()
    assert_describes(norm.loc, norm.scale, batch["observation"][mask])


def test_absent_agents_are_left_out():
    torch.manual_seed(0)
    seen, present, real = torch.randn(4, 6, 2, 3), torch.rand(4, 6, 2) < 0.5, torch.rand(4, 6) < 0.7
    group = {"observation": seen, "mask": present}
    norm = ObservationNorm(VECTOR, key=("team", "observation"))
    norm.update(TensorDict({"team": group, "collector": {"mask": real}}, [4, 6]))
    assert_describes(norm.loc, norm.scale, seen[present & real[..., None]])


def test_nested_observations_are_normalised_by_entry_and_never_edited():
    with make(Sync, nested_env, steps=20, seed=0) as collector:
        batch = collector.next()
    norm, before = ObservationNorm(NESTED), batch.clone()
    norm.update(batch)
    result = TensorDictModule(norm, ["observation"], ["normal"])(batch.copy())["normal"]
    assert list(norm.loc) == [k for k in norm.scale if k[-1] in ("position", "1")]
    for key in [("position",), ("pair", "1")]:
        raw, full = before["observation"][key], ("observation", *key)
        assert_describes(norm.loc[full], norm.scale[full], raw.flatten(0, 1))
        assert_close(result[key], (raw - norm.loc[full]) / norm.scale[full])
    for key in ["mask", ("pair", "0")]:
        assert_close(result[key], before["observation"][key])
    assert (batch == before).all()

    seen = batch["observation"]
    plain = norm({**seen.to_dict(), "pair": (seen["pair", "0"], seen["pair", "1"])})
    assert_close(plain["pair"], (result["pair", "0"], result["pair", "1"]))

    one = ObservationNorm(VECTOR, key=("observation", "position"))
    one.update(batch)  # the observation's own "mask" says nothing of rows
    assert_close(one.loc, norm.loc["observation", "position"])


class Reporting(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, observation):
        normal = self.norm(observation)
        return {"action": normal.argmax(-1), "normal": normal}


def reporting_sequence(norm):
    return TensorDictSequential(
        TensorDictModule(norm, ["observation"], ["normal"]),
        TensorDictModule(lambda normal: normal.argmax(-1), ["normal"], ["action"]),
    )


@over(Sync, MultiSync)
@pytest.mark.parametrize("build", [Reporting, reporting_sequence])
def test_every_worker_uses_the_learners_statistics(kind, build):
    norm, seen = ObservationNorm(VECTOR, clip=None), []
    loc, scale = 0.0, 1.0
    with make(kind, lambda: CountingEnv((2, 9)), build(norm), steps=30, batches=3, seed=0) as run:
        for batch in run:
            assert_counting(batch)
            assert_close(batch["normal"], (batch["observation"] - loc) / scale)
            norm.update(batch)
            run.update_policy_weights_()
            seen.append(batch["observation"].flatten(0, 1))
            loc, scale = torch.cat(seen).mean(0), torch.cat(seen).std(0, correction=0)
    assert norm.count == 180


def test_a_loaded_state_goes_on_exactly():
    torch.manual_seed(0)
    first, second, (a, b) = ObservationNorm(VECTOR), ObservationNorm(VECTOR), torch.randn(2, 9, 3)
    first.update(a)
    second.load_state_dict(first.state_dict())
    second.update(b)
    assert_describes(second.loc, second.scale, torch.cat([a, b]))
    assert_describes(first.loc, first.scale, a)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_refused_and_changes_nothing(bad):
    norm = ObservationNorm(Dict(a=VECTOR, b=VECTOR))
    before = copy.deepcopy(norm.state_dict())
    seen = {"a": torch.ones(2, 3), "b": torch.full((2, 3), bad)}
    with pytest.raises(ValueError, match=r"\('observation', 'b'\) holds NaN or infinity"):
        norm.update(TensorDict({"observation": seen}, [2]))
    assert_close(norm.state_dict(), before)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: ObservationNorm(3), "takes a Gymnasium space"),
        (lambda: ObservationNorm(Discrete(3)), "nothing to normalise"),
        (lambda: ObservationNorm(VECTOR, eps=0), "eps must be"),
        (lambda: ObservationNorm(VECTOR, clip=-1), "clip must be"),
        (lambda: ObservationNorm(VECTOR)(torch.ones(4, 1)), r"shape \(4, 1\)"),
        (lambda: ObservationNorm(VECTOR)(TensorDict()), "must be a tensor"),
        (lambda: ObservationNorm(VECTOR).update(torch.ones(3, 4)), r"shape \(3, 4\)"),
        (lambda: ObservationNorm(VECTOR).update(TensorDict()), "holds 'observation'"),
        (lambda: ObservationNorm(NESTED).update(torch.ones(3)), "Pass the whole batch"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()
