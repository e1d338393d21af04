"""Action masks in each form, `policy_info_keys` and `reset_options`, on Gymnasium envs."""

import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rollstream import RandomPolicy
from rollstream.datasets import DatasetWriter
from rollstream.envs import ParallelEnv, SerialEnv
from rollstream.policies import EGreedyModule
from tests.support.collectors import MultiSync, Sync, make

TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
exhaustive = pytest.mark.exhaustive


class Fixed(gymnasium.Env):
    """Gives one mask at every step, in its info or, if it has a space for it, its observation."""

    def __init__(self, actions, mask, mask_space=None):
        self.action_space, self.observation_space = actions, Discrete(1)
        self.result = 0, {"action_mask": mask}
        if mask_space is not None:
            self.observation_space = Dict(action_mask=mask_space)
            self.result = {"action_mask": mask}, {}

    def reset(self, *, seed=None, options=None):
        return self.result

    def step(self, action):
        return self.result[0], 0.0, False, False, self.result[1]


class Scripted(gymnasium.Env):
    """Gives these infos in turn, the first of them at each reset."""

    observation_space, action_space = Discrete(9), Discrete(3)

    def __init__(self, *infos):
        self.infos = infos

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, self.infos[0]

    def step(self, action):
        self.count += 1
        return self.count, 0.0, self.count == len(self.infos) - 1, False, self.infos[self.count]


class Stay(nn.Module):
    def forward(self, observation):
        return torch.zeros_like(observation)


def first(env, policy=None, kind=Sync, steps=60, **options):
    with make(kind, env, policy, steps=steps, seed=0, **options) as collector:
        return collector.next()


def taken(actions):
    """The distinct values of each element of an action."""
    return [column.unique().tolist() for column in actions.flatten(0, 1).reshape(120, -1).T]


BITS, PAIR = np.int8([0, 1, 0, 1, 1]), MultiDiscrete([2, 3], start=[0, 10])
FORMS = {
    "int8": (Discrete(5, start=2), BITS, MultiBinary(5), [[3, 5, 6]]),
    "floats": (Discrete(5), np.float32(BITS), Box(0, 1, (5,)), [[1, 3, 4]]),
    "list": (Discrete(2), [False, True], MultiBinary(2), [[1]]),
    "nothing allowed": (Discrete(2), np.int8([0, 0]), MultiBinary(2), [[0, 1]]),
    "end to end": (PAIR, BITS, MultiBinary(5), [[1], [11, 12]]),
    "tuple": (PAIR, (BITS[:2], BITS[2:]), Tuple(map(MultiBinary, (2, 3))), [[1], [11, 12]]),
    "rows": (MultiDiscrete([2, 2]), np.int8([[0, 1], [1, 0]]), MultiBinary([2, 2]), [[1], [0]]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("in_info", [False, True])
def test_every_source_of_random_actions_obeys_every_form_of_mask(form, in_info):
    space, mask, mask_space, allowed = FORMS[form]
    env = partial(Fixed, space, mask, None if in_info else mask_space)
    start = torch.as_tensor(space.start)

    def least(td):
        return td.set("action", start.expand(2, *start.shape))

    assert taken(first(env)["action"]) == allowed
    assert taken(first(env, least, init_random_frames=120)["action"]) == allowed
    assert taken(first(env, RandomPolicy(space))["action"]) == allowed
    explore = EGreedyModule(space, 1.0, 1.0)
    batch = first(env, lambda td: explore(least(td)))
    assert taken(batch["action"]) == ([[0]] if form == "nothing allowed" else allowed)
    assert not {"action_mask", "_action_mask"} & {*batch.keys(), *batch["next"].keys()}


def test_a_nested_action_takes_a_nested_mask_for_some_parts():
    space = Dict(move=Discrete(5), free=Discrete(2), push=Box(0, 1))
    for mask_space in (None, Dict(move=MultiBinary(5))):
        actions = first(partial(Fixed, space, {"move": BITS}, mask_space))["action"]
        assert taken(actions["move"]) + taken(actions["free"]) == [[1, 3, 4], [0, 1]]
    given = TensorDict(action={"move": torch.zeros(2, 60).long()}, batch_size=[2, 60])
    given["observation", "action_mask", "move"] = torch.tensor(BITS).expand(2, 60, 5)
    torch.manual_seed(0)
    explore = EGreedyModule(Discrete(5), action_key=("action", "move"))
    assert taken(explore(given)["action", "move"]) == [[1, 3, 4]]


def test_allowed_actions_are_equally_likely():
    actions = first(partial(Fixed, Discrete(5), BITS), steps=1500)["action"]
    assert (actions.flatten().bincount() / 3000).tolist() == pytest.approx(BITS / 3, abs=0.03)


def test_a_mask_that_forbids_nothing_leaves_the_seeded_actions_as_they_are():
    masked = first(partial(Fixed, Discrete(3), np.ones(3, bool)))
    assert torch.equal(masked["action"], first(partial(Scripted, {}, {}))["action"])


@pytest.mark.parametrize("mask", [[0, 2], [0, 1, 2], np.float32([0, -np.inf, 0]), "all", {"a": 1}])
def test_something_else_under_that_name_gets_a_warning_and_changes_nothing(mask):
    with pytest.warns(RuntimeWarning, match=r"ignore info\['action_mask'\].*Discrete\(3\)"):
        batch = first(partial(Fixed, Discrete(3), mask))
    assert taken(batch["action"]) == [[0, 1, 2]]


def test_an_observed_mask_of_the_wrong_size_gets_a_warning():
    explore = EGreedyModule(Discrete(3))
    for policy in (None, RandomPolicy(Discrete(3)), lambda td: explore(td.set("action", ZEROS))):
        with pytest.warns(RuntimeWarning, match=r"ignore \('observation', 'action_mask'\)"):
            first(partial(Fixed, Discrete(3), BITS, MultiBinary(5)), policy, steps=1)


ZEROS = torch.zeros(2).long()
LATE = partial(Scripted, {}, {"action_mask": np.int8([0, 0, 1])}, {}, {"action_mask": [1, 0, 0]})


def test_a_mask_holds_only_for_the_observation_that_it_came_with():
    for policy in (None, nn.Sequential(Stay(), EGreedyModule(Discrete(3), 1.0, 1.0))):
        actions = first(LATE, policy)["action"].reshape(-1, 3)
        assert [each.unique().tolist() for each in actions.T] == [[0, 1, 2], [2], [0, 1, 2]]


@pytest.mark.parametrize("many", [SerialEnv, partial(ParallelEnv, num_processes=3)])
def test_envs_may_differ_in_their_masks_and_their_numbers_of_actions(many):
    each = [LATE, partial(Fixed, Discrete(5), BITS), partial(Scripted, {}, {})]
    with many(3, each) as env:
        env.set_seed(0)
        late, wide, free = env.rollout(60, break_when_any_done=False)["action"]
        with Sync(env, frames_per_batch=180, seed=0) as collector:
            collected = collector.next()["action"]
    for rows in ((late, wide, free), collected):
        assert [rows[0][k::3].unique().tolist() for k in range(3)] == [[0, 1, 2], [2], [0, 1, 2]]
        assert [row.unique().tolist() for row in rows[1:]] == [[1, 3, 4], [0, 1, 2]]


def legal_on_taxi(batch):
    taxi = gymnasium.make(TAXI).unwrapped
    pairs = zip(batch["observation"].flatten().tolist(), batch["action"].flatten(), strict=True)
    return all(taxi.action_mask(state)[action] for state, action in pairs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"compile_policy": "onnx"}, marks=exhaustive),
        pytest.param({"kind": MultiSync}, marks=exhaustive),
    ],
)
def test_exploration_on_the_action_alone_obeys_taxi(options):
    explore = EGreedyModule(Discrete(6), 1.0, 1.0)
    plain = nn.Sequential(Stay(), explore)
    stay = TensorDictModule(Stay(), ["observation"], ["action"])
    wrapped = TensorDictModule(plain, ["observation"], ["action"])
    for policy in (plain, wrapped, TensorDictSequential(stay, explore)):
        batch = first(TAXI, policy, **options)
        assert legal_on_taxi(batch) and len(batch["action"].unique()) >= 4
    torch.manual_seed(0)
    assert explore(torch.zeros(2, 300).long()).unique().tolist() == list(range(6))  # none is kept


def test_taxi_is_what_a_hand_loop_sees():
    class FirstLegal(nn.Module):
        def forward(self, observation, action_mask, prob):
            return {"action": action_mask.argmax(-1), "seen": action_mask}

    env = partial(gymnasium.make, TAXI, max_episode_steps=7)
    keys = ["action_mask", "prob"]
    batch = first(env, FirstLegal(), policy_info_keys=keys, init_random_frames=120)
    assert legal_on_taxi(batch) and torch.equal(batch["seen"], batch["action_mask"])
    taxi = env()
    state, info = taxi.reset(seed=0)
    for row in batch[0]:
        assert row["observation"] == state and row["prob"] == info["prob"]
        assert row["action_mask"].tolist() == info["action_mask"].tolist()
        state, _, terminated, truncated, info = taxi.step(row["action"].item())
        assert row["next", "action_mask"].tolist() == info["action_mask"].tolist()
        if terminated or truncated:
            state, info = taxi.reset()
    assert (batch["action_mask"].dtype, batch["prob"].dtype) == (torch.int8, torch.float32)


def test_entries_may_be_text_or_dicts_and_an_example_sets_the_dtype():
    infos = [{"goal": {"x": x, "name": str(x)}, "score": x} for x in (0, 0.5)]
    wanted = {"goal": {"x": 0.0, "name": ""}, "score": np.float16(0)}
    batch = first(partial(Scripted, *infos), steps=2, policy_info_keys=wanted)
    assert batch["goal", "name"] == [["0"] * 2] * 2
    assert batch["next", "goal", "name"] == [["0.5"] * 2] * 2
    assert batch["next", "goal", "x"].eq(0.5).all() and batch["score"].dtype == torch.float16


@pytest.mark.parametrize(
    ("infos", "message"),
    [
        ([{"y": 0}, {"x": 0}], r"Env 0's info\['x'\] from reset is missing.*has \['y'\]"),
        ([{"x": 0}, {"x": None}], r"info\['x'\] from step is missing"),
        ([{"x": [0, 0]}, {"x": 0}], r"from step is int64\[\], but .* stores it as int64\[2\]"),
        ([{"x": 0}, {"x": "a"}], "from step is object"),
        ([{"x": "a"}, {"x": 0}], "from step is int64"),
        ([{"x": 0}, {"x": 0.5}], "holds 0.5.*dict of key to example"),
        ([{"x": {"a": 0}}, {"x": {"a": 0, "b": 0}}], "'b'.*was not in the first info"),
        ([{"x": {"a": 0, "b": 0}}, {"x": {"a": 0}}], "'b'.*is missing"),
        ([{"x": object()}] * 2, "leave it out of policy_info_keys"),
    ],
)
def test_an_entry_that_is_missing_or_changes_is_named(infos, message):
    with pytest.raises(ValueError, match=message):
        first(partial(Scripted, *infos), policy_info_keys=["x"])


@pytest.mark.parametrize("name", ["observation", "action", "reward", "done", "next", "collector"])
def test_an_entry_cannot_take_a_name_that_batches_use(name):
    with pytest.raises(ValueError, match=f"already use the name '{name}'"):
        first(partial(Scripted, {name: 0}, {name: 0}), policy_info_keys=[name])


@pytest.mark.parametrize("many", [SerialEnv, pytest.param(ParallelEnv, marks=exhaustive)])
def test_envs_must_agree_on_an_entrys_shape(many):
    each = iter(partial(Scripted, {"x": x}, {"x": x}) for x in ([0, 0], [0]))
    with pytest.raises(ValueError, match=r"'x' as int64\[[12]\]"):
        if many is SerialEnv:
            first(lambda: SerialEnv(1, next(each)), policy_info_keys=["x"])
        else:
            with many(2, list(each), num_processes=2) as env:
                Sync(env, frames_per_batch=2, policy_info_keys=["x"]).next()


def test_a_state_loads_whether_or_not_the_entries_were_seen_yet():
    with make(Sync, TAXI, steps=2, policy_info_keys=["prob"], seed=0) as used:
        used.next()
        state = used.state_dict()
    with make(Sync, TAXI, steps=2, policy_info_keys=["prob"]) as fresh:
        fresh.load_state_dict(state)
        assert fresh.next()["prob"].eq(1).all()


def test_a_policy_that_reads_an_info_is_told_of_the_option():
    class Masked(nn.Module):
        def forward(self, observation, action_mask):
            return action_mask.argmax(-1)

    with pytest.raises(ValueError, match=r"provides 'observation'\. .*policy_info_keys"):
        first(TAXI, Masked())


class Counter(gymnasium.Env):
    """Episodes of one step that show their options. It edits them, as an env may."""

    observation_space, action_space = Discrete(99), Discrete(1)

    def reset(self, *, seed=None, options=None):
        return options["levels"].pop() if options else 98, {}

    def step(self, action):
        return 0, 0.0, True, False, {}


def test_each_reset_gets_its_own_copy_of_the_options():
    batch = first(Counter, steps=3, reset_options={"levels": [1, 2]})
    assert batch["observation"].tolist() == [[2] * 3] * 2
    counts = iter(range(9))
    batch = first(
        Counter, steps=3, reset_options=lambda i: {"levels": [next(counts)]} if i else None
    )
    assert batch["observation"].tolist() == [[98] * 3, [0, 1, 2]]


def test_bad_reset_options_are_named():
    with pytest.raises(TypeError, match=r"reset_options\(0\) returned 0"):
        first(Counter, reset_options=lambda index: index)
    for options in ([{}], lambda: {"levels": [1]}):
        with pytest.raises(TypeError, match=r"reset_options.*a function from an env's index"):
            first(Counter, reset_options=options)


def test_a_factory_that_wants_its_index_under_another_name_is_told_of_env_index():
    with pytest.raises(TypeError, match=r"needs 'rank'.*create_env_kwargs.*named env_index"):
        first(lambda rank, *more, level=0, **options: Counter())
    assert first(lambda rank: Counter(), create_env_kwargs={"rank": 0}).shape == (2, 60)
    with pytest.raises(TypeError, match=r"^object of type 'int' has no len"):
        first(lambda env_index: len(env_index))


@exhaustive
def test_options_that_cannot_reach_a_worker_are_named():
    with pytest.raises(TypeError, match=r"reset_options\['lock'\] \(a lock\)"):
        first(Counter, kind=MultiSync, reset_options={"lock": threading.Lock()})


class Missions(gymnasium.Space):
    """As MiniGrid's MissionSpace, which is no Text space."""

    def __init__(self):
        super().__init__(dtype=str)

    def sample(self):
        return f"go to door {self.np_random.integers(3)}"

    def __eq__(self, other):
        return isinstance(other, Missions)


class Echo(gymnasium.Env):
    observation_space, action_space = Dict(mission=Missions()), Missions()

    def reset(self, *, seed=None, options=None):
        return {"mission": "wait"}, {}

    def step(self, action):
        return {"mission": action}, 0.0, True, False, {}


def test_a_space_of_strings_is_stored_as_text():
    batch = first(Echo, steps=20)
    assert batch["observation", "mission"] == [["wait"] * 20] * 2
    assert batch["next", "observation", "mission"] == batch["action"]
    assert set(batch["action"][0]) == {f"go to door {door}" for door in range(3)}


@pytest.mark.parametrize("kind", [Sync, pytest.param(MultiSync, marks=exhaustive)])
def test_stock_minigrid_is_what_a_hand_loop_sees(kind):
    pytest.importorskip("minigrid")
    env = partial(gymnasium.make, "minigrid:MiniGrid-GoToDoor-5x5-v0")
    steps, by_hand = first(env, kind=kind)[0], env()
    seen, _ = by_hand.reset(seed=0)
    for row in steps:
        assert row["observation", "mission"] == seen["mission"]
        assert np.array_equal(row["observation", "image"], seen["image"])
        seen, _, terminated, truncated, _ = by_hand.step(row["action"].item())
        assert row["next", "observation", "mission"] == seen["mission"]
        if terminated or truncated:
            seen, _ = by_hand.reset()
    assert len(set(steps["observation", "mission"])) > 1


def test_a_minigrid_dataset_holds_the_missions_as_text(tmp_path):
    pytest.importorskip("minigrid")
    minari, missions = pytest.importorskip("minari"), []
    for seed in (0, 1):  # the second run appends
        options = {"frames_per_batch": 8, "trajs_per_batch": 2, "seed": seed}
        with Sync("MiniGrid-GoToDoor-5x5-v0", **options) as collector:
            with DatasetWriter(tmp_path / "doors-v0", collector) as writer:
                writer.extend(batch := collector.next())
        missions += batch[:, 0]["observation", "mission"]
    stored = minari.MinariDataset(tmp_path / "doors-v0/data")
    assert [set(each.observations["mission"]) for each in stored] == [{x} for x in missions]
    assert all(mission in stored.observation_space["mission"] for mission in missions)


def test_an_id_that_a_package_registers_needs_the_packages_name():
    with pytest.raises(ValueError, match="name that too: 'minigrid:MiniGrid-Nowhere-v0'"):
        Sync("MiniGrid-Nowhere-v0", frames_per_batch=1)


class TwoSteps(gymnasium.Env):
    """Counts to two."""

    observation_space, action_space = Box(0, 9, (3,)), Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.full(3, self.count, np.float32), 0.0, self.count == 2, False, {}


@pytest.mark.parametrize("in_vector", [False, True])
def test_a_parallel_envs_worker_writes_observations_straight_into_shared_memory(in_vector):
    from rollstream.envs.factory import EnvFactory
    from rollstream.envs.parallel.array_stepper import ACTIONS, FRESH, STEPPED, ArrayStepper
    from rollstream.envs.parallel.worker_side import EnvWorker
    from rollstream.workers.heartbeat import Heartbeat
    from rollstream.workers.shared_memory import SharedArrays

    vector = partial(SyncVectorEnv, [TwoSteps], autoreset_mode=AutoresetMode.DISABLED)
    memory, key = SharedArrays(), ("observation",)
    worker = EnvWorker(Heartbeat(), 0, memory, False)
    worker.envs.build(
        [EnvFactory(vector if in_vector else TwoSteps, None)] * 2, 0, Heartbeat(), copies=True
    )
    stepper = ArrayStepper(worker, {})
    regions = {(kind, key): memory.allocate((2, 3), np.dtype("f4")) for kind in (STEPPED, FRESH)}
    regions[ACTIONS, ("action",)] = memory.allocate((2,), np.dtype(np.int64))
    stepper.share(regions, slice(0, 2))
    stepped, fresh = (memory.view(regions[kind, key]) for kind in (STEPPED, FRESH))
    stepper.reset([0, 1], None, 0)
    stepper.env.step_envs({("action",): np.zeros(2, np.int64)})  # the adapter alone
    assert (stepped == 1).all()
    fresh[:] = 9
    stepper.on_signal(True)
    assert (stepped == 2).all() and (fresh == 0).all()
