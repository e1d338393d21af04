"""N-step samples, frame stacks and slices, against a naive list of episodes."""

import itertools
import random

import pytest
import torch
from tensordict import TensorDict

from rollstream.replay import LazyMemmapStorage, LazyTensorStorage, ListStorage
from tests.replay.support import contents, prioritized, uniform
from tests.replay.test_state import reloaded
from tests.support.collectors import assert_same

GAMMA, DEPTH = 0.5, 3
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
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(12, 120))]
)
def test_samples_and_slices_are_those_of_a_list_of_episodes(seed):
    rng = random.Random(seed)
    envs = Envs(rng, rng.randint(1, 4), list(LAYOUTS)[seed % 3])
    size, n_step = rng.choice([1, 7, 40, 150]), rng.choice([1, 2, 3, 6])
    options = [
        {"frame_stack": DEPTH},
        {},
        {"frame_stack": DEPTH},
        {"compact_keys": ["observation"]},
    ]
    kind = rng.choice([uniform, prioritized])

    def build():
        storage = rng.choice([LazyTensorStorage, LazyMemmapStorage, ListStorage])
        return kind(size, storage, n_step=n_step, gamma=GAMMA, **options[seed % 4])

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
