"""Every kind of env honours masks, `policy_info_keys` and `reset_options`, or refuses by name."""

from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rollstream import MultiSyncDataCollector, SyncDataCollector, VectorEnv
from rollstream.envs import ParallelEnv, SerialEnv, TorchEnv
from rollstream.policies import EGreedyModule
from tests.promises.kinds import DISABLED, NEXT, SAME

STEPS = 10


class Doors(gymnasium.Env):
    """Two of six doors are open, by the last one taken. An episode lasts `level + 2` steps."""

    action_space = spaces.Discrete(6)

    def __init__(self, observed=False):
        self.observed = observed
        masks = {"action_mask": spaces.MultiBinary(6)} if observed else {}
        self.observation_space = spaces.Dict(place=spaces.Box(0, 9, (3,)), **masks)

    def reset(self, *, seed=None, options=None):
        self.level, self.count = (options or {}).get("level", 0), 0
        return self.show(0)

    def step(self, action):
        self.count += 1
        seen, info = self.show(int(action))
        return seen, 0.0, self.count == self.level + 2, False, info

    def show(self, action):
        mask = np.int8((np.arange(6) + self.count + action) % 3 == 0)
        seen = {"place": np.float32([self.level, self.count, action])}
        info = {"clock": np.float32(self.count + action / 8)}
        (seen if self.observed else info)["action_mask"] = mask
        return seen, info


class OneAgent:
    possible_agents, metadata = ["red_0"], {}

    def __init__(self, **rules):
        self.game = Doors(**rules)

    def observation_space(self, agent):
        return self.game.observation_space

    def action_space(self, agent):
        return self.game.action_space


class ZooDoors(OneAgent, pettingzoo.ParallelEnv):
    def reset(self, seed=None, options=None):
        self.agents = ["red_0"]
        return tuple({"red_0": part} for part in self.game.reset(options=options))

    def step(self, actions):
        result = self.game.step(actions["red_0"])
        self.agents = [] if result[2] else self.agents
        return tuple({"red_0": part} for part in result)


class TurnDoors(OneAgent, pettingzoo.AECEnv):
    agent_selection = "red_0"

    def reset(self, seed=None, options=None):
        self.agents, self._cumulative_rewards = ["red_0"], {"red_0": 0}
        seen, info = self.game.reset(options=options)
        self.keep(seen, 0.0, False, False, info)

    def step(self, action):
        if self.terminations["red_0"]:
            return self._was_dead_step(action)
        return self.keep(*self.game.step(action))

    def keep(self, seen, *rest):
        self.seen = seen
        self.rewards, self.terminations, self.truncations, self.infos = ({"red_0": x} for x in rest)

    def observe(self, agent):
        return self.seen


class TorchDoors(TorchEnv):
    num_envs, action_space = 2, Doors.action_space

    def __init__(self, **rules):
        self.games = vector(DISABLED, **rules)
        self.observation_space = self.games.single_observation_space

    def seed(self, seeds):
        pass

    def reset(self, mask):
        return tensors(self.games.reset(options={"reset_mask": mask.numpy()})[0])

    def step(self, action):
        return tuple(map(tensors, self.games.step(action.numpy())))


def tensors(value):
    is_dict = isinstance(value, dict)
    return {k: tensors(v) for k, v in value.items()} if is_dict else torch.tensor(value)


def vector(mode, kind=SyncVectorEnv, count=2, observed=False, **arguments):
    return kind([partial(Doors, observed)] * count, autoreset_mode=mode, **arguments)


def to_torch(**rules):
    pytest.importorskip("array_api_compat")
    return gymnasium.wrappers.vector.NumpyToTorch(vector(DISABLED, **rules))


def torchrl(one_hot=False, **rules):
    from torchrl import envs

    env = envs.GymWrapper(Doors(**rules), categorical_action_encoding=not one_hot)
    return env if rules["observed"] else env.auto_register_info_dict()


def many(kind, member, **rules):
    return kind(2, member, rules, **({"num_processes": 2} if kind is ParallelEnv else {}))


forked = partial(vector, kind=AsyncVectorEnv, context="fork")
drop_in = partial(vector, kind=VectorEnv, num_workers=2)
one_vector = partial(vector, SAME, count=1)
TWO = {"num_envs": 2}
BY_INDEX, OPTIONS = {"options by index"}, {"options", "options by index"}
TENSORS = {"infos", *OPTIONS}
#: For each kind: its factory, the collector's options, and the features that it refuses.
KINDS = {
    "gymnasium": (Doors, TWO, ()),
    **{f"vector_{m.value}": (partial(vector, m), {}, BY_INDEX) for m in (NEXT, SAME, DISABLED)},
    **{f"async_{m.value}": (partial(forked, m), {}, BY_INDEX) for m in (NEXT, DISABLED)},
    "async_SameStep": (partial(forked, SAME), {}, OPTIONS),
    **{f"drop_in_{m.value}": (partial(drop_in, m), {}, BY_INDEX) for m in (NEXT, DISABLED)},
    "drop_in_SameStep": (partial(drop_in, SAME), {}, OPTIONS),
    "vectors": (one_vector, TWO, BY_INDEX),
    "fillers": (partial(forked, NEXT, shared_memory=False), {"filler_steps": "mask"}, OPTIONS),
    "pettingzoo": (ZooDoors, TWO, ()),
    "turns": (TurnDoors, TWO, ()),
    "torch": (TorchDoors, {}, {"info mask", *TENSORS}),
    "to_torch": (to_torch, {}, BY_INDEX),
    "torchrl": (torchrl, TWO, TENSORS),
    "torchrl_one_hot": (partial(torchrl, True), TWO, TENSORS),
    "serial": (partial(many, SerialEnv, Doors), {}, ()),
    "serials": (lambda **rules: SerialEnv(1, Doors, rules), TWO, ()),
    "parallel": (partial(many, ParallelEnv, Doors), {}, ()),
    "alternating": (partial(many, ParallelEnv, Doors), {"alternate_envs": True}, ()),
    "parallel_vector": (partial(many, ParallelEnv, one_vector), {}, BY_INDEX),
    "parallel_pettingzoo": (partial(many, ParallelEnv, ZooDoors), {}, ()),
    "parallel_turns": (partial(many, ParallelEnv, TurnDoors), {}, ()),
}
FEATURES = {
    "observed mask": {},
    "info mask": {},
    "infos": {"policy_info_keys": ["clock", "action_mask"]},
    "options": {"reset_options": {"level": 1}},
    "options by index": {"reset_options": lambda index: {"level": index + 1}},
}
QUICK = ("gymnasium", "vector_SameStep", "pettingzoo", "turns", "torch", "serials")
CELLS = [
    *(pytest.param(k, "inline", marks=[pytest.mark.exhaustive] * (k not in QUICK)) for k in KINDS),
    *(
        pytest.param(kind, path, marks=pytest.mark.exhaustive)
        for kind in ("gymnasium", "turns")
        for path in ("workers", "central")
    ),
]


class Explorer:
    """Takes random actions through `EGreedyModule`, and notes the clock that it was given."""

    def __init__(self, group, one_hot):
        self.group, self.one_hot = group, one_hot
        self.explore = EGreedyModule(Doors.action_space, 1.0, 1.0, action_key=(*group, "action"))

    def __call__(self, td):
        key = (*self.group, "action")
        td[key] = torch.zeros(*td.batch_size, *[1] * len(self.group), dtype=torch.int64)
        td = self.explore(td)
        if self.one_hot:
            td[key] = torch.nn.functional.one_hot(td[key], 6)
        if (clock := td.get((*self.group, "clock"), None)) is not None:
            td[(*self.group, "saw")] = clock
        return td


def collect(kind, path, feature):
    """A batch of warm-up and a batch of the policy's, for each of two envs."""
    factory, own, _ = KINDS[kind]
    group = ("red",) if "pettingzoo" in kind or "turns" in kind else ()
    options = {"num_envs": 1, "seed": 0, **own, **FEATURES[feature]}
    make = SyncDataCollector
    if path != "inline":
        make = partial(MultiSyncDataCollector, num_workers=2, inference=path)
    with make(
        partial(factory, observed=feature not in ("info mask", "infos")),
        Explorer(group, "one_hot" in kind),
        frames_per_batch=2 * STEPS,
        init_random_frames=2 * STEPS,
        **options,
    ) as collector:
        return torch.cat([collector.next(), collector.next()], 1)


def entry(row, *key):
    """A row's entry as a number or a list, wherever its kind keeps it."""
    *after, name = key
    row = row[tuple(after)] if after else row
    row = row["red"][0] if "red" in row else row
    return (row["observation", name] if ("observation", name) in row else row[name]).tolist()


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(("kind", "path"), CELLS)
def test_rows_are_what_a_hand_loop_sees(kind, path, feature):
    if feature in KINDS[kind][2]:
        if feature == "info mask":  # nobody has asked for it, so it stops nothing
            expected = pytest.warns(RuntimeWarning, match=r"ignore .*info\['action_mask'\]")
        else:
            expected = pytest.raises(Exception, match=next(iter(FEATURES[feature])))
        with expected:
            collect(kind, path, feature)
        return
    for index, rows in enumerate(collect(kind, path, feature)):
        level = {"options": 1, "options by index": index + 1}.get(feature, 0)
        game, actions = Doors(), set()
        seen, info = game.reset(options={"level": level})
        for row in rows:
            if not row.get(("collector", "mask"), True):
                continue
            action = entry(row, "action")
            actions.add(action := action.index(1) if "one_hot" in kind else action)
            assert entry(row, "place") == seen["place"].tolist() and info["action_mask"][action]
            before = info
            seen, _, terminated, _, info = game.step(action)
            assert entry(row, "next", "place") == seen["place"].tolist()
            if feature == "infos":
                assert entry(row, "saw") == entry(row, "clock") == before["clock"]
                assert entry(row, "action_mask") == before["action_mask"].tolist()
                assert entry(row, "next", "clock") == info["clock"]
                if not (terminated and "red" in row):  # an agent that has left may do anything
                    assert entry(row, "next", "action_mask") == info["action_mask"].tolist()
            if terminated:
                seen, info = game.reset(options={"level": level})
        assert len(actions) > 2


def pool(**arguments):
    return pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=2, **arguments)


def atari(**arguments):
    return pytest.importorskip("ale_py.vector_env").AtariVectorEnv("pong", 2, **arguments)


@pytest.mark.exhaustive
@pytest.mark.parametrize("batch_size", [0, 1])
@pytest.mark.parametrize(
    ("factory", "key", "first", "stride"),
    [(partial(pool, max_episode_steps=4), "elapsed_step", 0, 1), (atari, "frame_number", None, 4)],
    ids=["envpool", "ale"],
)
def test_pools_give_infos_and_refuse_options(factory, key, first, stride, batch_size):
    make = partial(SyncDataCollector, partial(factory, batch_size=batch_size), frames_per_batch=16)
    with make(policy_info_keys=[key]) as collector:
        batch = collector.next()
    assert torch.equal(batch["next", key], batch[key] + stride)
    if first is not None:
        assert batch[key].tolist() == [[0, 1, 2, 3] * 2] * 2
    with pytest.raises(ValueError, match="reset_options"):
        make(reset_options={})
