"""N-step samples, frame stacks and slices, against a naive list of episodes."""

import io
import itertools
import random
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rollstream import split_trajectories
from rollstream.replay import LazyMemmapStorage, LazyTensorStorage, ListStorage
from tests.devices.support import on_each_device, on_host
from tests.fixtures import make_replay_states
from tests.replay.support import contents, prioritized, uniform
from tests.replay.test_state import reloaded, serialized
from tests.support.collectors import assert_same

GAMMA, DEPTH = 0.5, 3
STACKED = {"frame_stack": DEPTH}
LAYOUTS = {"first": (torch.stack, 0), "last": (torch.stack, -1), "joined": (torch.cat, 0)}


class Envs:
    """Steps of several envs, which end, restart and lose rows at random. Frames often repeat."""

    def __init__(self, rng, count, layout="first", glitches=0.05):
        self.rng, self.layout, self.glitches = rng, layout, glitches
        self.steps, self.episodes, self._ids = [], [], itertools.count()
        self._running = [None] * count

    def _frame(self):
        return self.rng.choice([0, 0, 1, self.rng.randrange(200)])

    def step(self, env):
        rng = self.rng
        if self._running[env] is None or rng.random() < 0.03:  # abandoned, if it was running
            self.episodes.append([])
            padding = rng.choice([0, first := self._frame()])
            stack = [padding] * (DEPTH - 1) + [first]
            self._running[env] = next(self._ids), self.episodes[-1], stack
        traj_id, episode, before = self._running[env]
        if episode and rng.random() < 0.03:  # rows were lost, so only the observation tells
            self.episodes.append(episode := [])
            before = [*before[:-1], 255 - (before[-1] == 255)]
        after = [*before[1:], self._frame()]
        if rng.random() < self.glitches:  # it does not slide
            after = [self._frame() for _ in after]
        terminated, truncated = rng.random() < 0.06, rng.random() < 0.06
        self._running[env] = None if terminated or truncated else (traj_id, episode, after)
        episode.append(len(self.steps))
        self.steps.append((traj_id, before, after, rng.randrange(-8, 9), terminated, truncated))
        return episode[-1]

    def rows(self, numbers):
        numbers = torch.as_tensor(numbers)
        columns = zip(*(self.steps[n] for n in numbers.flatten().tolist()), strict=True)
        ids, before, after, reward, terminated, truncated = map(torch.tensor, columns)
        entries = {
            "number": numbers.flatten(),
            "observation": self._pixels(before),
            "collector": {"traj_ids": ids},
            "next": {
                "observation": self._pixels(after),
                "reward": reward[:, None].float(),
                "done": (terminated | truncated)[:, None],
                "terminated": terminated[:, None],
                "truncated": truncated[:, None],
            },
        }
        return TensorDict(entries, len(ids)).reshape(numbers.shape)

    def _pixels(self, stacks):
        join, axis = LAYOUTS[self.layout]
        frames = stacks[:, :, None, None] + torch.arange(10).reshape(2, 5)
        return join(frames.to(torch.uint8).unbind(1), axis + (axis >= 0))

    def batch(self):
        """The next steps of some envs, as one worker's, env by env or step by step."""
        rng = self.rng
        envs = rng.sample(range(len(self._running)), rng.randint(1, len(self._running)))
        steps = rng.choice([1, 2, 5, 12])
        order = envs * steps if rng.random() < 0.3 else sorted(envs * steps)
        return self.rows([self.step(env) for env in order])

    def ahead(self, most):
        """For each step: itself and those after it in its episode, up to `most` in all."""
        return {n: each[i : i + most] for each in self.episodes for i, n in enumerate(each)}

    def transitions(self, numbers, n_step):
        ahead = self.ahead(n_step)
        runs = [ahead[number] for number in numbers]
        expected = self.rows(numbers).set("next", self.rows([run[-1] for run in runs])["next"])
        sums = [[sum(GAMMA**i * self.steps[n][3] for i, n in enumerate(run))] for run in runs]
        steps = torch.tensor([[len(run)] for run in runs])
        expected["next", "reward"], expected["steps_to_next_obs"] = torch.tensor(sums), steps
        return expected.set("discount", GAMMA**steps * ~expected["next", "terminated"])


@pytest.mark.parametrize(
    "seed", [*range(9), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(9, 120))]
)
def test_samples_and_slices_are_those_of_a_list_of_episodes(seed):
    rng = random.Random(seed)
    envs = Envs(rng, rng.randint(1, 4), list(LAYOUTS)[seed % 3])
    size, n_step = rng.choice([1, 7, 40, 150]), rng.choice([1, 2, 3, 6])
    packings = [STACKED, STACKED, {"compact_keys": ["observation"]} if seed % 2 else {}]
    kind = rng.choice([uniform, prioritized])

    def build():
        storage = rng.choice([LazyTensorStorage, LazyMemmapStorage, ListStorage])
        return kind(size, storage, n_step=n_step, gamma=GAMMA, **rng.choice(packings))

    buffer = build()
    for _ in range(20):
        buffer.extend(envs.batch())
        if rng.random() < 0.3:
            continue
        if rng.random() < 0.2:
            original, buffer = buffer, build()
            buffer.load_state_dict(reloaded(original))
            assert_same(buffer.sample(20), original.sample(20))
        held = range(len(envs.steps))[-size:]
        assert_same(buffer[:], envs.rows(sorted(held, key=lambda number: number % size)))

        sample = buffer.sample(100)
        assert (sample["index"] == sample["number"] % size).all()
        assert_same(contents(sample), envs.transitions(sample["number"].tolist(), n_step))

        count, length = rng.choice([1, 3, 50]), rng.choice([1, 2, 5, 18])
        ahead = envs.ahead(length)
        possible = [ahead[number] for number in held if len(ahead[number]) == length]
        if not possible:
            with pytest.raises(RuntimeError, match=f"no {length} consecutive steps"):
                buffer.sample_slices(count, length)
            continue
        slices = buffer.sample_slices(count, length)
        assert slices.shape == (count, length)
        assert all(numbers in possible for numbers in slices["number"].tolist())
        assert (slices["index"] == slices["number"] % size).all()
        assert_same(contents(slices), envs.rows(slices["number"]))


def episode(length, traj_id=0, end=None):
    """Step `n` sees `n`, and earns `2 ** n`. The last step sets the flag `end`."""
    step = torch.arange(float(length))[:, None]
    flags = {name: (step == length - 1) & (name == end) for name in ("terminated", "truncated")}
    after = {"observation": step + 1, "reward": 2**step, **flags}
    after["done"] = flags["terminated"] | flags["truncated"]
    ids = {"traj_ids": torch.full((length,), traj_id)}
    return TensorDict(observation=step, next=after, collector=ids, batch_size=[length])


def by_slot(buffer):
    """The n-step sample of each slot."""
    sample = buffer.sample(50 * len(buffer))
    slots = sample["index"].tolist()
    return sample[[slots.index(slot) for slot in range(len(buffer))]]


def steps_of(batch, n_step=3):
    buffer = uniform(20, n_step=n_step)
    buffer.extend(batch)
    return by_slot(buffer)["steps_to_next_obs"].flatten().tolist()


@pytest.mark.parametrize(
    ("end", "lacking", "last_discounts"),
    [
        ("terminated", [], [0, 0]),
        ("terminated", ["terminated"], [0, 0]),
        ("terminated", ["terminated", "truncated"], [0, 0]),
        ("truncated", [], [0.25, 0.5]),
        ("truncated", ["terminated"], [0.25, 0.5]),
        (None, [], [0.25, 0.5]),
    ],
)
def test_only_a_termination_has_no_discount(end, lacking, last_discounts):
    buffer = uniform(9, n_step=2, gamma=0.5)
    buffer.extend(episode(3, end=end).exclude(*(("next", name) for name in lacking)))
    sample = by_slot(buffer)
    assert sample["next", "reward"].tolist() == [[2], [4], [4]]
    assert sample["next", "observation"].tolist() == [[2], [3], [3]]
    assert sample["discount"][:, 0].tolist() == [0.25, *last_discounts]


def test_torchrls_value_target_is_the_samples():
    from torchrl.objectives.value import TD0Estimator

    buffer = uniform(9, n_step=3, gamma=0.5)
    buffer.extend(torch.cat([episode(4, 0, "terminated"), episode(4, 1, "truncated")]))
    sample = by_slot(buffer)
    value = 10 * sample["next", "observation"]
    target = TD0Estimator(gamma=0.5, value_network=None).value_estimate(sample, next_value=value)
    assert target.equal(sample["next", "reward"] + sample["discount"] * value)


def test_a_huge_n_step_gives_whole_returns():
    buffer = uniform(20, n_step=10**12, gamma=0.5)
    buffer.extend(episode(20, end="terminated"))
    assert by_slot(buffer)["next", "reward"][:, 0].tolist() == [(20 - n) * 2**n for n in range(20)]


def test_rewards_are_summed_but_not_those_that_an_observation_or_an_info_shows():
    batch = episode(3).exclude("observation", ("next", "observation"))
    reward, buffer = batch["next", "reward"], uniform(3, n_step=2, gamma=1)
    shown = [("observation", "reward"), ("info", "reward"), ("agents", "info", "reward")]
    for key in [("agents", "reward"), *shown]:
        batch["next", key] = reward
    batch["observation", "reward"] = reward / 2
    buffer.extend(batch)
    after = by_slot(buffer)["next"]
    assert after["reward"].tolist() == after["agents", "reward"].tolist() == [[3], [6], [4]]
    assert all(after[key].tolist() == [[2], [4], [4]] for key in shown)


def test_the_mark_of_a_lost_final_observation_is_the_last_steps():
    buffer, key = uniform(3, n_step=2), ("collector", "missing_final_obs")
    buffer.extend(episode(3, end="truncated").set(key, torch.tensor([False, False, True])))
    assert by_slot(buffer)[key].tolist() == [False, True, True]


@pytest.mark.filterwarnings("error")
def test_padding_is_part_of_no_episode():
    """It has the id 0 here, as the first episode does, and each row of it leads to the next."""
    first, other, buffer = episode(4), episode(6, 1), uniform(20, n_step=3)
    for steps in (torch.cat([first[:2], other]), first[2:]):
        buffer.extend(split_trajectories(steps).reshape(-1))
    steps = by_slot(buffer)["steps_to_next_obs"].flatten().tolist()
    assert steps == [3, 3, 1, 1, 1, 1, 3, 3, 3, 3, 2, 1, 2, 1]
    for length in (1, 2):
        assert buffer.sample_slices(200, length)["collector", "mask"].all()


@pytest.mark.parametrize("key", ["observation", "is_init", "step_count"])
def test_an_episode_that_reuses_an_id_is_not_joined_to_an_abandoned_one(key):
    batch = episode(2, traj_id=-7)
    batch["is_init"], batch["step_count"] = batch["observation"] == 0, batch["observation"]
    batch["next", "is_init"] = torch.zeros(2, 1, dtype=torch.bool)
    batch["next", "step_count"] = batch["step_count"] + 1
    for other in {"observation", "is_init", "step_count"} - {key}:
        batch[other] = batch["next", other] = torch.zeros(2, 1)
    assert steps_of(torch.cat([batch, batch])) == [2, 1, 2, 1]


def test_rows_that_do_not_join_up_give_a_warning_and_shorter_transitions():
    unnamed = episode(2).exclude("collector")
    assert steps_of(unnamed) == [2, 1]
    with pytest.warns(RuntimeWarning, match="1 of 3 rows.*give each episode an id"):
        assert steps_of(torch.cat([unnamed, unnamed])) == [2, 1, 2, 1]
    with pytest.warns(RuntimeWarning, match="19 of 19 rows.*Store every step, in order"):
        assert steps_of(episode(40)[::2]) == [1] * 20


@pytest.mark.parametrize("count", [5, 4000], ids=["by rejection", "by search"])
def test_a_slice_is_drawn_and_weighted_by_its_first_steps_priority(count):
    buffer = prioritized(90, alpha=1, beta=1)
    for traj_id in range(30):
        buffer.extend(episode(3, traj_id).set("td_error", torch.tensor([1.0, 4.0, 9.0])))
    slices = torch.cat([buffer.sample_slices(count, 2) for _ in range(max(1, 1000 // count))])
    starts_late = slices["observation"][:, 0, 0] == 1
    assert starts_late.float().mean() == pytest.approx(0.8, abs=0.04)
    expected = torch.where(starts_late, 0.25, 1)[:, None].expand(-1, 2)
    torch.testing.assert_close(slices["priority_weight"], expected)

    slices = buffer.sample_slices(1, 3)
    buffer.update_tensordict_priority(slices.set("td_error", torch.tensor([[2.0, 3.0, 5.0]])))
    masses = buffer.state_dict()["priorities"]["masses"]
    assert masses[slices["index"][0]].tolist() == pytest.approx([2, 3, 5])


def test_slices_and_transitions_keep_text_ragged_entries_and_unlike_agents():
    def row(n, step):
        agents = lazy_stack([TensorDict(wheels=torch.ones(4) * n), TensorDict(legs=torch.ones(2))])
        step["next", "text"] = "x" * n
        return step.update(dict(items=torch.arange(n), agents=agents))

    buffer = uniform(4, ListStorage, n_step=2)
    for n, step in enumerate(episode(3).unbind(0)):
        buffer.add(row(n, step))
    slices = buffer.sample_slices(2, 3)
    assert slices.shape == (2, 3)
    for n, found in enumerate(slices[1].unbind(0)):
        assert (found["items"].tolist(), found["next", "text"]) == (list(range(n)), "x" * n)
        assert found["agents"][0]["wheels"].tolist() == [n] * 4
    for found in buffer.sample(9).unbind(0):
        n = int(found["index"])
        assert (len(found["items"]), found["next", "text"]) == (n, "x" * min(n + 1, 2))


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({"n_step": 2}, episode(4).reshape(2, 2), "flatten_tensordicts=True"),
        ({"gamma": 0.9}, episode(4).exclude(("next", "reward")), r"need \('next', 'reward'\)"),
        ({"n_step": 2}, episode(4).set("discount", torch.ones(4)), "'discount'.*overwrite"),
        ({"n_step": 2}, episode(4).set(("next", "done"), torch.ones(4, 2) < 0), "one flag"),
        ({"frame_stack": 4}, episode(4), "does not stack frames itself"),
    ],
)
def test_rows_that_an_option_cannot_serve_are_refused_in_a_batch_or_a_state(
    options, batch, message
):
    buffer, plain = uniform(9, **options), uniform(9)
    plain.extend(batch)
    with pytest.raises(ValueError, match=message):
        buffer.extend(batch)
    with pytest.raises(ValueError, match=message):
        buffer.load_state_dict(plain.state_dict())
    assert len(buffer) == 0


def test_slices_need_single_steps_and_a_way_to_tell_episodes_apart():
    for batch, message in [
        (episode(4).reshape(2, 2), "single steps"),
        (episode(4).select("observation"), "tell episodes apart"),
    ]:
        (buffer := uniform(9)).extend(batch)
        with pytest.raises(ValueError, match=message):
            buffer.sample_slices(1, 2)


@pytest.mark.parametrize("depth", [1, 2, 6])
def test_a_wrong_frame_stack_costs_only_memory(depth, recwarn):
    envs = Envs(random.Random(0), 1, "joined", glitches=0)
    batch, buffer = envs.rows([envs.step(0) for _ in range(40)]), uniform(40, frame_stack=depth)
    buffer.extend(batch)
    assert_same(buffer[:], batch)
    assert any("saves none" in str(each.message) for each in recwarn) == (depth > 1)


@pytest.mark.parametrize("kind", [uniform, prioritized])
def test_a_released_state_takes_up_frame_stack_and_gives_slices(kind):
    file = Path(make_replay_states.__file__).with_name(f"replay-1-{kind.__name__}.pt")
    buffer = kind(6, frame_stack=2)
    buffer.load_state_dict(torch.load(file, weights_only=True))
    assert_same(buffer[:], make_replay_states.rows([6, 7, 2, 3, 4, 5]))
    assert buffer.sample_slices(2, 4)["observation"][..., 0].tolist() == [[4, 5, 6, 7]] * 2


@on_each_device
@pytest.mark.parametrize("kind", [uniform, prioritized])
def test_a_buffer_for_a_device_gives_what_one_for_the_cpu_gives(kind, device):
    def build(device):
        return kind(40, partial(LazyTensorStorage, device=device), n_step=3, **STACKED)

    envs, ours, expected = Envs(random.Random(0), 3), build(device), build("cpu")
    for _ in range(8):
        ours.extend((batch := envs.batch()).to(device))
        expected.extend(batch)
    state = torch.load(io.BytesIO(serialized(ours.state_dict())), device, weights_only=True)
    (ours := build(device)).load_state_dict(state)
    for draw in [lambda buffer: buffer.sample(30), lambda buffer: buffer.sample_slices(5, 2)] * 2:
        sample, twin = draw(ours), draw(expected)
        assert {sample.device, *(value.device for value in sample.values(True, True))} == {device}
        assert_same(on_host(sample), twin)
        for buffer, rows in ((ours, sample), (expected, twin)):
            buffer.update_tensordict_priority(rows.set("td_error", rows["next", "reward"].abs()))
