"""Simulators on a device, by their interfaces. `test_real.py` has those that install."""

from functools import partial
from types import SimpleNamespace

import gymnasium
import pytest
import torch
from gymnasium.spaces import Dict, Discrete

from rollstream import SyncDataCollector
from rollstream.envs import JaxEnv, SerialEnv, spaces
from rollstream.testing import check_batch
from rollstream.training import PPOTrainer, gae
from tests.devices.support import on_each_device, on_host
from tests.simulators import mocks
from tests.simulators.mocks import Isaac, ManiSkill, ManiSkillVector, Mjlab, RslRl, RslRlWrapper
from tests.support.collectors import ALL, make, over, take

MARK = "collector", "missing_final_obs"
NEXT = "next", "observation", "policy"


def wrapped(kind, **settings):
    return lambda *args, **kwargs: RslRlWrapper(kind(*args, **kwargs, **settings))


SAME_STEP = {
    "isaac": Isaac,
    "isaac-made": lambda *args, **kwargs: gymnasium.wrappers.OrderEnforcing(Isaac(*args, **kwargs)),
    "maniskill-vector": ManiSkillVector,
    "rsl_rl": RslRl,
    "rsl_rl-isaac": wrapped(Isaac),
}
ON_REQUEST = {
    "mjlab": Mjlab,
    "maniskill": ManiSkill,
    "maniskill-vector-manual": partial(ManiSkillVector, auto_reset=False),
}
LOSING = {
    "compute_final_obs = True": partial(Isaac, compute_final_obs=False),
    "Build it with cfg.auto_reset = False": partial(Mjlab, auto_reset=True),
    r"extras\['final_obs'\]": partial(RslRl, final_obs=False),
    "cfg.compute_final_obs": wrapped(Isaac, compute_final_obs=False),
    "without RslRlWrapper, built with cfg.auto_reset = False": wrapped(Mjlab, auto_reset=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:RslRl has no method seed")


def each(envs):
    return pytest.mark.parametrize("env", envs.values(), ids=envs.keys())


def collect(env, num_envs=3, policy=mocks.policy, **options):
    """Two batches of six steps, joined. Episodes end at the first one's edge and run across it."""
    with SyncDataCollector(env, policy, frames_per_batch=6 * num_envs, **options) as collector:
        return torch.cat([on_host(batch) for batch in take(collector, 2)], 1)


def assert_rows(batch, expected):
    for key, value in expected.items():
        assert torch.equal(batch[key], value), key


@on_each_device
@each({**SAME_STEP, **ON_REQUEST})
def test_rows_equal_a_plain_loops(env, device):
    batch = collect(partial(env, 3, device), info_keys=["steps"])
    check_batch(batch)
    assert_rows(batch, mocks.expected(3, 12))
    assert torch.equal(batch["next", "info", "steps"], batch[NEXT][..., 0])
    assert MARK not in batch


@on_each_device
@each({"isaac": Isaac, "mjlab": Mjlab})
def test_rows_that_leave_the_device_step_by_step(env, device):
    assert_rows(collect(partial(env, 3, device), storing_device="cpu"), mocks.expected(3, 12))


@each({**SAME_STEP, **ON_REQUEST})
def test_one_env_and_several_simulators(env):
    assert_rows(collect(partial(env, 1), 1), mocks.expected(1, 12))
    with SyncDataCollector(env, mocks.policy, num_envs=2, frames_per_batch=72) as collector:
        assert_rows(collector.next(), mocks.expected(6, 12))
    assert spaces(env) == (Dict(policy=mocks.STATE), mocks.ACTION)


@pytest.mark.exhaustive
@over(*ALL)
@each({"isaac": Isaac, "mjlab": Mjlab, "rsl_rl": RslRl})
def test_every_collector(kind, env):
    with make(kind, env, mocks.policy, steps=36, missing_final_obs="mark") as collector:
        batch = collector.next()
    assert_rows(batch.reshape(-1, 12), mocks.expected(batch.numel() // 12, 12))
    assert not batch[MARK].any()


@each(SAME_STEP)
def test_no_step_reads_from_the_device(env):
    """A meta tensor has no values, so the first read fails. It must come after the last step."""
    built = env(3, "meta")
    with pytest.raises(NotImplementedError, match="copy out of meta tensor"):
        SyncDataCollector(lambda: built, mocks.policy, frames_per_batch=30).next()
    assert getattr(built, "unwrapped", built).steps_taken == 10


@pytest.mark.parametrize("setting", LOSING)
def test_a_lost_final_observation_is_refused_with_the_setting_that_keeps_it(setting):
    with pytest.raises(ValueError, match=f"is lost.*{setting}.*missing_final_obs='mark'"):
        collect(LOSING[setting])


@on_each_device
@each(LOSING)
def test_or_else_marked(env, device):
    batch = collect(partial(env, 3, device), missing_final_obs="mark")
    expected = mocks.expected(3, 12)
    ended = expected["next", "terminated"] | expected["next", "truncated"]
    assert torch.equal(batch[MARK], ended[..., 0])
    key = "next", ("observation", "policy")
    expected[key] = torch.where(ended, expected["observation", "policy"], expected[key])
    assert_rows(batch, expected)
    check_batch(batch)


def test_a_marked_time_limit_bootstraps_from_its_own_value():
    batch = collect(LOSING["cfg.compute_final_obs"], missing_final_obs="mark")
    value, next_value = (batch[k].sum(-1, keepdim=True) for k in (NEXT[1:], NEXT))
    advantage = gae(batch, value, next_value, gamma=0.5)
    assert (batch[MARK][2, 3], value[2, 3]) == (True, 3 + 6 + 1)
    assert advantage[2, 3] == 40 + 0.5 * 10 - 10


def test_the_collectors_own_truncation_loses_nothing():
    options = {"missing_final_obs": "mark", "reset_at_each_iter": True}
    batch = collect(partial(Isaac, compute_final_obs=False), **options)[2]
    assert batch["next", "done"][:, 0].nonzero()[:, 0].tolist() == [3, 5, 9, 11]
    assert batch[MARK].nonzero()[:, 0].tolist() == [3, 9]
    assert batch[NEXT][5].tolist() == [2, 5, 2]
    assert batch[NEXT[1:]][6].tolist() == [0, 0, 3]


@each({"bare": lambda env: env, "rsl_rl": RslRlWrapper})
def test_isaac_labs_histories_give_a_warning(env):
    built, terms = Isaac(), {"speed": SimpleNamespace(history_length=3)}
    groups = {"critic": None, "policy": SimpleNamespace(history_length=None, **terms)}
    built.cfg.observations = SimpleNamespace(**groups)
    with pytest.warns(RuntimeWarning, match="'policy' that have a history_length"):
        collect(env(built))


def test_a_wrapper_that_misses_final_observations_loses_them():
    def env():
        double = lambda seen: {"policy": 2 * seen["policy"]}  # noqa: E731
        return gymnasium.wrappers.TransformObservation(Isaac(), double, None)

    with pytest.raises(ValueError, match="Take off TransformObservation"):
        collect(env)
    assert collect(env, missing_final_obs="mark")[NEXT][0, 1].tolist() == [2, 4, 2]


@each({"isaac": Isaac, "mjlab": Mjlab})
def test_recurrent_state_restarts_with_each_episode(env):
    class Counting(torch.nn.Module):
        def forward(self, observation, count):
            return {"action": count, ("next", "count"): count + 1}

    batch = collect(env, policy=Counting(), initial_state={"count": torch.zeros(1)})
    assert torch.equal(batch["action"], batch[NEXT[1:]][..., :1])


@each(ON_REQUEST)
def test_max_frames_per_traj(env):
    batch = collect(env, max_frames_per_traj=3)
    assert_rows(batch, mocks.expected(3, 12, limit=3))


def test_a_limit_that_the_simulators_own_precedes_needs_no_reset():
    assert_rows(collect(Isaac, max_frames_per_traj=4), mocks.expected(3, 12))
    assert collect(Isaac, max_frames_per_traj=4, reset_at_each_iter=True).shape == (3, 12)
    boastful = Isaac()
    boastful.max_episode_length = 2
    with pytest.raises(ValueError, match="needs a reset of single envs"):
        collect(boastful, max_frames_per_traj=3)


@pytest.mark.exhaustive
def test_ppo_trains_and_evaluates():
    trainer = PPOTrainer(Isaac, total_frames=192, frames_per_batch=96, progress_bar=False)
    trainer.train()
    assert trainer.collected_frames == 192


@pytest.mark.exhaustive
def test_ppo_can_do_with_one_simulator(tmp_path):
    def only_once():
        (tmp_path / "built").touch(exist_ok=False)
        return Isaac()

    options = {"num_envs": 1, "eval_episodes": 0, "progress_bar": False}
    trainer = PPOTrainer(only_once, total_frames=192, frames_per_batch=96, **options)
    trainer.train()
    assert trainer.collected_frames == 192


@pytest.mark.exhaustive
def test_a_dataset_refuses_marked_rows(tmp_path):
    writer = pytest.importorskip("rollstream.datasets").DatasetWriter
    env = LOSING["compute_final_obs = True"]
    with SyncDataCollector(env, frames_per_batch=12, missing_final_obs="mark") as collector:
        with writer(tmp_path / "marked-v0", collector) as dataset:
            with pytest.raises(ValueError, match="would show their final observations as true"):
                dataset.extend(collector.next())


def test_a_seed_goes_to_the_reset_of_all_envs_and_attributes_through_wrappers():
    with SyncDataCollector(ManiSkillVector, mocks.policy, frames_per_batch=9, seed=7) as collector:
        collector.next()
        collector.set_attr("gain", 3.0)
        collector.set_seed(2**40 + 8)
        batch = collector.next()
        assert collector.get_attr("resets") == [[7, 8]]
        assert collector.call("ended")[0].tolist() == [False, True, False]
        assert isinstance(collector.env, ManiSkillVector)
    assert batch[NEXT][2, 0].tolist() == [1, 6, 2]


def test_an_env_without_seed_or_reset():
    with pytest.warns(RuntimeWarning, match="RslRl has no method seed"):
        collect(RslRl, seed=0)
    with SyncDataCollector(RslRl, frames_per_batch=3) as collector:
        collector.next()
        with pytest.raises(ValueError, match=r"has no method reset\(\)"):
            collector.reset()


def test_reset_options_reach_every_reset():
    env = ManiSkill()
    collect(env, reset_options={"level": 2})
    assert len(env.options) > 5
    assert {options["level"] for options in env.options} == {2}
    options = {"num_envs": 2, "reset_options": lambda index: {"level": index}}
    with SyncDataCollector(partial(ManiSkill, 1), frames_per_batch=2, **options) as collector:
        assert collector.get_attr("options") == [[{"level": 0}], [{"level": 1}]]


@each({"same-step": ManiSkillVector, "manual": ON_REQUEST["maniskill-vector-manual"]})
def test_maniskills_metrics_are_episode_stats(env):
    with SyncDataCollector(env, frames_per_batch=12, episode_stats="info") as collector:
        assert "info" not in collector.next()["next"]
        assert sorted(each[:2] for each in collector.pop_episodes()) == [
            (-length, length) for length in (4, 3, 2, 2)
        ]


def test_a_direct_isaac_env_gets_a_column_of_discrete_actions():
    env = Isaac()
    env.single_action_space, env.actions = Discrete(3), torch.zeros(3, 1, dtype=torch.int64)
    batch = collect(env, policy=None)
    assert torch.equal(batch[NEXT][..., 1], batch[NEXT[1:]][..., 1] + batch["action"])


class Careless(ManiSkill):
    def reset(self, seed=None, options=None):
        return super().reset(seed)


class Agents(Isaac):
    possible_agents, observation_spaces = ["left", "right"], {}


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Isaac, {"max_frames_per_traj": 3}, "max_frames_per_traj.*cfg.episode_length_s"),
        (ManiSkillVector, {"max_frames_per_traj": 3}, "max_frames_per_traj.*auto_reset=False"),
        (RslRl, {"max_frames_per_traj": 3}, "max_frames_per_traj.*max_episode_length"),
        (RslRl, {"reset_at_each_iter": True}, r"reset_at_each_iter needs a method reset\(\)"),
        (Isaac, {"reset_options": {}}, "reset_options cannot reach"),
        (Mjlab, {"reset_options": {}}, "reset_options.*ignores options"),
        (ManiSkillVector, {"reset_options": {}}, "reset_options.*auto_reset=False"),
        (ManiSkill, {"reset_options": lambda index: {}}, "cannot be a function"),
        (Isaac, {"policy_info_keys": ["steps"]}, "policy_info_keys does not apply"),
        (Mjlab, {"store_global_state": True}, "store_global_state does not apply"),
        (wrapped(Mjlab), {"missing_final_obs": "mark"}, "cannot reset single envs"),
        (Careless, {}, r"changed the observations of others.*options\['env_idx'\]"),
        (partial(Isaac, 3, "meta"), {"env_device": "cpu"}, "a simulator cannot be moved"),
        (Agents, {}, "multi_agent_to_single_agent"),
        (lambda: SerialEnv(3, partial(Isaac, 1)), {}, "Give it to a collector directly"),
        (lambda: JaxEnv(Isaac()), {}, "JaxEnv takes a gymnax"),
        ("CartPole-v1", {"missing_final_obs": "mark"}, "is not one of them"),
    ],
)
def test_what_a_simulator_cannot_do_is_refused(env, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        collect(env, **options)


def test_one_worker_does_not_mix_ways_of_resetting():
    with pytest.raises(ValueError, match="reset in different ways"):
        SyncDataCollector(iter([Isaac(), Mjlab()]).__next__, num_envs=2, frames_per_batch=6)


def test_a_simulator_that_a_wrapper_made_into_a_single_env_stays_one():
    class Single(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(ManiSkill(1))
            self.observation_space, self.action_space = Dict(policy=mocks.STATE), mocks.ACTION

        def reset(self, **options):
            return {"policy": self.env.reset(**options)[0]["policy"][0].numpy()}, {}

        def step(self, action):
            seen, *results, _ = self.env.step(torch.from_numpy(action[None]))
            return {"policy": seen["policy"][0].numpy()}, *(x.item() for x in results), {}

    with SyncDataCollector(Single, mocks.policy, num_envs=1, frames_per_batch=12) as collector:
        assert_rows(collector.next(), mocks.expected(1, 12))
