"""An env whose observations, infos and episode ends are random, and depend on its actions."""

import zlib

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

SPACES = {
    "box": spaces.Box(-1, 1, (3,)),
    "scalar": spaces.Box(0, 9, (), np.float64),
    "pixels": spaces.Box(0, 255, (4, 5, 3), np.uint8),
    "discrete": spaces.Discrete(5, start=-2),
    "multi": spaces.MultiDiscrete([[2, 3], [4, 5]], np.int16),
    "binary": spaces.MultiBinary(4),
    "dict": spaces.Dict([("b", spaces.Discrete(3)), ("a", spaces.Box(-1, 1, (2,)))]),
    "nested": spaces.Tuple([spaces.Discrete(2), spaces.Dict(x=spaces.MultiBinary(2))]),
    "text": spaces.Text(5),
    "sequence": spaces.Sequence(spaces.Discrete(3)),
}
VALUES = [
    lambda rng: float(rng.random()),
    lambda rng: int(rng.integers(9)),
    lambda rng: bool(rng.integers(2)),
    lambda rng: np.float32(rng.random()),
    lambda rng: rng.random(1)[0],
    lambda rng: rng.integers(9),
    lambda rng: np.bool_(rng.integers(2)),
    lambda rng: np.int16(rng.integers(9)),
    lambda rng: rng.random(2),
    lambda rng: str(rng.integers(9)),
    lambda rng: {"r": float(rng.random())} if rng.random() < 0.7 else {},
]


def random_info(rng):
    """Mostly the same few numbers, as MuJoCo's are. One key's type differs from env to env."""
    if (style := rng.random()) < 0.2:
        return {}
    info = {"x": VALUES[4](rng), "lives": VALUES[1](rng)}
    if style > 0.6:
        info["mixed"] = VALUES[rng.integers(6)](rng)
    if style > 0.8:
        info.update({f"k{i}": VALUES[i](rng) for i in rng.choice(len(VALUES), 3)})
    return info


class Arbitrary(gymnasium.Env):
    level = 0

    def __init__(self, observed="box", acted="discrete"):
        self.observation_space, self.action_space = SPACES[observed], SPACES[acted]

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {**random_info(self.np_random), **(options or {})}

    def step(self, action):
        rng = self.np_random
        reward = zlib.crc32(repr(action).encode()) / 7 + self.level  # which shows its dtype too
        return self.observe(), reward, rng.random() < 0.15, rng.random() < 0.15, random_info(rng)

    def add(self, number, times=1):
        return self.level + number * times


def assert_equivalent(found, expected):
    """The same types, dtypes, keys and values."""
    assert data_equivalence(found, expected, exact=True), (found, expected)
