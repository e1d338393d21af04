"""The real packages, each against a loop written by hand. See `make test-simulators`."""

import re
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from rollstream import SyncDataCollector
from rollstream.envs import JaxEnv, spaces
from rollstream.testing import check_batch, generate_seeds
from tests.devices.support import on_each_device, on_host
from tests.support.collectors import MultiSync, Sync, assert_same, make, take
from tests.support.scripts import ROOT

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]
MARK = "collector", "missing_final_obs"
STEPS = 12


def collect(env, num_envs, policy=None, steps=STEPS, **options):
    frames = num_envs * steps // 2
    with SyncDataCollector(env, policy, frames_per_batch=frames, seed=3, **options) as collector:
        batch = torch.cat([on_host(each) for each in take(collector, 2)], -1)
    check_batch(batch)
    assert batch["next", "done"].any()
    return batch


def tensor(value):
    return value.clone() if torch.is_tensor(value) else torch.from_numpy(np.array(value))


def assert_row(row, before, after, reward, terminated, truncated, key=("observation",)):
    """For one step of one env, or of all."""
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
    close(row[key], tensor(before))
    close(row["next", key], tensor(after))
    close(row["next", "reward"][..., 0], tensor(reward).float())
    assert torch.equal(row["next", "terminated"][..., 0], tensor(terminated).bool())
    assert torch.equal(row["next", "truncated"][..., 0], tensor(truncated).bool())


def make_mjlab(auto_reset):
    """Env 0 terminates after two steps, env 1 after three, and env 2 meets the time limit."""
    pytest.importorskip("mjlab.tasks")
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.managers.termination_manager import TerminationTermCfg
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg("Mjlab-Cartpole-Balance")
    cfg.scene.num_envs, cfg.auto_reset, cfg.episode_length_s = 3, auto_reset, 0.24
    lengths = torch.tensor([2, 3, 99])
    cfg.terminations["early"] = TerminationTermCfg(func=lambda e: e.episode_length_buf == lengths)
    return ManagerBasedRlEnv(cfg, device="cpu")


def test_mjlab():
    batch, env = collect(partial(make_mjlab, False), 3), make_mjlab(False)
    assert batch["next", "done"][..., 0].sum(1).tolist() == [6, 4, 2]
    seen = env.reset(seed=3)[0]["actor"].clone()
    for rows in batch.unbind(1):
        after, reward, terminated, truncated, _ = env.step(rows["action"])
        results = after["actor"], reward, terminated, truncated
        assert_row(rows, seen, *results, key=("observation", "actor"))
        seen = after["actor"].clone()
        if len(ids := (terminated | truncated).nonzero()[:, 0]):
            seen[ids] = env.reset(env_ids=ids)[0]["actor"][ids]


@pytest.mark.parametrize("for_rsl_rl", [False, True])
def test_mjlab_that_resets_itself(for_rsl_rl):
    env = make_mjlab(True)
    given = pytest.importorskip("mjlab.rl").RslRlVecEnvWrapper(env) if for_rsl_rl else env
    with pytest.raises(ValueError, match=r"cfg\.auto_reset = False"):
        collect(given, 3)
    batch = collect(given, 3, missing_final_obs="mark")
    assert torch.equal(batch[MARK], batch["next", "done"][..., 0])
    seen = env.reset(seed=3)[0]["actor"].clone()
    for rows in batch.unbind(1):
        after, *results, _ = env.step(rows["action"])
        last = torch.where(rows[MARK][:, None], seen, after["actor"])
        assert_row(rows, seen, last, *results, key=("observation", "actor"))
        seen = after["actor"].clone()


def make_maniskill():
    """A robot arm alone, since the tasks with objects need a renderer. The CPU holds one env."""
    tasks = pytest.importorskip("mani_skill.envs.tasks")
    from mani_skill.utils.registration import REGISTERED_ENVS, register_env

    class Turn(tasks.EmptyEnv):
        def _initialize_episode(self, env_idx, options):
            self.agent.robot.set_qpos(torch.zeros(1, 9) + options.get("bend", 0.0))

        def evaluate(self):
            return {"success": self.agent.robot.get_qpos()[:, 0] > 0.01}

        def compute_sparse_reward(self, obs, action, info):
            return self.agent.robot.get_qpos()[:, 0]

        SUPPORTED_REWARD_MODES = ["sparse"]

    if "Turn-v0" not in REGISTERED_ENVS:
        register_env("Turn-v0", max_episode_steps=4)(Turn)
    return gymnasium.make("Turn-v0", obs_mode="state", render_backend="none")


@pytest.mark.parametrize("wrapper", [None, "same-step", "manual", "single"])
def test_maniskill(wrapper):
    env, given, options = make_maniskill(), make_maniskill(), {"info_keys": ["elapsed_steps"]}
    from mani_skill.utils.wrappers import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    if wrapper == "single":
        given = CPUGymWrapper(given)
    elif wrapper:
        given = ManiSkillVectorEnv(given, auto_reset=wrapper == "same-step", record_metrics=True)
    batch = collect(given, 1, steps=40, max_frames_per_traj=1000, **options)
    assert batch.ndim == (1 if wrapper == "single" else 2)
    assert batch["next", "terminated"].any() and batch["next", "truncated"].any()
    seen, _ = env.reset(seed=3)
    for row in batch.reshape(1, -1).unbind(1):
        after, *results, info = env.step(row["action"])
        assert_row(row, seen, after, *results)
        assert row["next", "info", "elapsed_steps"] == info["elapsed_steps"]
        seen = env.reset()[0] if row["next", "done"] else after


def test_maniskills_options_and_metrics():
    env = make_maniskill()
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    batch = collect(env, 1, reset_options={"bend": -0.03}, max_frames_per_traj=1)
    assert (batch["observation"][..., 0] == -0.03).all()
    found = []
    for stats in ("rows", "info"):
        vector = ManiSkillVectorEnv(make_maniskill(), record_metrics=True)
        with SyncDataCollector(vector, frames_per_batch=20, seed=0, episode_stats=stats) as c:
            c.next()
            found.append(torch.tensor([episode[:2] for episode in c.pop_episodes()]))
    assert len(found[0]) >= 5
    with pytest.raises(ValueError, match="max_frames_per_traj"):
        collect(vector, 1, max_frames_per_traj=3)  # its own limit is 4
    torch.testing.assert_close(*found)


def assert_jax_rows(batch, reset, step):
    """Steps each env alone. Each reset and each step splits a key off that env's own."""
    import jax

    reset, step = jax.jit(reset), jax.jit(step)
    for rows, seed in zip(batch.unbind(0), generate_seeds(3, len(batch)), strict=True):
        key, ended = jax.random.PRNGKey(seed), True
        for row in rows.unbind(0):
            if ended:
                key, used = jax.random.split(key)
                seen, state = reset(used)
            key, used = jax.random.split(key)
            after, state, *results = step(used, state, row["action"].numpy())
            assert_row(row, seen, after, *results)
            seen, ended = after, row["next", "done"].item()


def make_gymnax(name="CartPole-v1", limit=18):
    env, params = pytest.importorskip("gymnax").make(name)
    return env, params.replace(max_steps_in_episode=limit)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Breakout-MinAtar"])
def test_gymnax(name):
    env, params = make_gymnax(name)
    batch = collect(JaxEnv((env, params), 4), 4, steps=40, info_keys=["discount"])
    assert torch.equal(batch["next", "info", "discount"] == 0, batch["next", "terminated"][..., 0])

    def step(key, state, action):
        _, state, *results, info = env.step(key, state, action, params)
        return info["final_observation"], state, *results

    assert_jax_rows(batch, lambda key: env.reset(key, params), step)


def test_gymnax_as_it_is_in_workers_and_with_new_parameters():
    make_gymnax()
    options = {"steps": 60, "seed": 3, "max_frames_per_traj": 12}
    with make(Sync, lambda: JaxEnv(make_gymnax(), 2), num_envs=1, **options) as collector:
        together = collector.next()
        collector.set_attr("params", make_gymnax(limit=1)[1])
        assert collector.next()["next", "truncated"].all()
    options["steps"] = 30
    with make(MultiSync, make_gymnax, **options) as collector:
        apart = collector.next().reshape(2, -1)
    torch.testing.assert_close(apart["next", "observation"], together["next", "observation"])
    with pytest.warns(RuntimeWarning, match="stepped one by one"):
        make(Sync, make_gymnax, **options).shutdown()


def test_gymnaxs_wrappers():
    env, params = make_gymnax("Catch-bsuite")
    from gymnax.wrappers import purerl

    flat = collect(
        JaxEnv((purerl.LogWrapper(purerl.FlattenObservationWrapper(env)), params), 2), 2, steps=24
    )
    bare = collect(JaxEnv((env, params), 2), 2, steps=24)
    assert torch.equal(flat["next", "observation"], bare["next", "observation"].flatten(2))

    class Doubled(purerl.GymnaxWrapper):
        def step(self, *arguments):
            seen, *rest = self._env.step(*arguments)
            return 2 * seen, *rest

    with pytest.raises(ValueError, match="Doubled may change observations"):
        JaxEnv(purerl.LogWrapper(Doubled(env)))


@pytest.mark.parametrize("form", ["created", "single", "for training"])
def test_brax(form):
    """An observation is the whole state, so each row is checked from its own."""
    envs = pytest.importorskip("brax.envs")
    import jax

    bare = envs.get_environment("inverted_pendulum", backend="generalized")
    create = partial(envs.create, "inverted_pendulum", episode_length=5, backend="generalized")
    env = {
        "created": lambda: create(batch_size=4),
        "single": lambda: JaxEnv(create(auto_reset=False), 4),
        "for training": lambda: JaxEnv(envs.training.wrap(bare, episode_length=5), 4),
    }[form]
    batch, first = collect(env, 4, steps=20, info_keys=["steps"]), bare.reset(jax.random.key(0))
    assert batch["next", "terminated"].any() and batch["next", "truncated"].any()

    @jax.jit
    def step(seen, action):
        return bare.step(
            first.replace(pipeline_state=bare.pipeline_init(seen[:2], seen[2:])), action
        )

    starts = []
    for rows in batch.unbind(0):
        steps = 0
        for row in rows.unbind(0):
            seen, steps = row["observation"], steps + 1
            starts += [seen] * (steps == 1)
            state = step(seen.numpy(), row["action"].numpy())
            assert_row(
                row, seen, state.obs, state.reward, state.done, steps == 5 and not state.done
            )
            assert row["next", "info", "steps"] == steps
            steps *= not row["next", "done"]
    assert torch.stack(starts).abs().max() <= 0.01
    assert len(torch.stack(starts).unique(dim=0)) == len(starts)


def test_what_brax_cannot_do():
    envs = pytest.importorskip("brax.envs")
    env = envs.create("fast", batch_size=2)
    with pytest.raises(ValueError, match="auto_reset=False"):
        spaces(envs.training.EvalWrapper(env))
    with pytest.raises(ValueError, match="the env has 2"):
        JaxEnv(env, 3)


def make_playground():
    playground = pytest.importorskip("mujoco_playground")
    return playground.dm_control_suite.load("CartpoleBalance", config_overrides={"impl": "jax"})


def test_playground():
    env = make_playground()
    from mujoco_playground import wrapper

    batch = collect(JaxEnv(wrapper.wrap_for_brax_training(env, episode_length=4), 2), 2)

    def reset(key):
        state = env.reset(key)
        return state.obs, (state, 0)

    def step(key, held, action):
        state, steps = env.step(held[0], action), held[1] + 1
        return state.obs, (state, steps), state.reward, state.done, steps == 4

    assert_jax_rows(batch, reset, step)


@pytest.mark.filterwarnings("ignore:RSLRLBraxWrapper has no method seed")
def test_playgrounds_wrapper_for_rsl_rl():
    bare = make_playground()
    from mujoco_playground._src.wrapper_torch import RSLRLBraxWrapper

    env = RSLRLBraxWrapper(bare, num_actors=2, seed=0, episode_length=4, action_repeat=1)
    with pytest.raises(ValueError, match=r"JaxEnv\(wrap_for_brax_training"):
        collect(env, 2)
    batch, seen = collect(env, 2, missing_final_obs="mark"), env.reset()["state"]
    assert batch[MARK].tolist() == [[False, False, False, True] * 3] * 2
    for rows in batch.unbind(1):
        after, reward, done, _ = env.step(rows["action"].contiguous())
        last = torch.where(done[:, None] > 0, seen, after["state"])
        assert_row(rows, seen, last, reward, 0 * done, done, key=("observation", "state"))
        seen = after["state"]


@pytest.fixture
def wrappers():
    pytest.importorskip("array_api_compat")
    return gymnasium.wrappers.vector


@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
def test_numpy_to_torch(wrappers, mode):
    def env():
        return gymnasium.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode})

    expected = collect(env, 3, steps=60)
    assert_same(collect(lambda: wrappers.NumpyToTorch(env()), 3, steps=60), expected)
    doubled = wrappers.TransformReward(wrappers.NumpyToTorch(env()), torch.Tensor.neg)
    expected["next", "reward"] *= -1
    assert_same(collect(doubled, 3, steps=60), expected)


def test_jax_to_torch_over_gymnasiums_own_jax_env(wrappers):
    pytest.importorskip("flax")
    from gymnasium.envs.phys2d.cartpole import CartPoleFunctional, CartPoleJaxVectorEnv

    env = wrappers.JaxToTorch(CartPoleJaxVectorEnv(3, max_episode_steps=18))
    batch, func = collect(env, 3, steps=60), CartPoleFunctional()
    assert batch["next", "terminated"].any() and batch["next", "truncated"].any()
    for rows in batch.unbind(0):
        steps = 0
        for row in rows.unbind(0):
            seen, action, steps = row["observation"].numpy(), row["action"].item(), steps + 1
            assert steps > 1 or abs(seen).max() <= 0.05
            after = func.transition(seen, action)
            assert_row(row, seen, after, 1.0, func.terminal(after, None), steps == 18)
            steps *= not row["next", "done"]
    with pytest.raises(ValueError, match="Take ClipReward off"):
        spaces(wrappers.ClipReward(env, 0, 1))


@on_each_device
def test_jax_arrays_stay_on_their_device(device, monkeypatch):
    """It needs nothing but JAX."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    from gymnasium.envs.functional_jax_env import FunctionalJaxVectorEnv
    from gymnasium.experimental.functional import FuncEnv

    class Adder(FuncEnv):
        observation_space = gymnasium.spaces.Box(0, 99, (1 << 12,))
        action_space = gymnasium.spaces.Discrete(3, start=1)

        def initial(self, rng):
            return jax.numpy.zeros(1 << 12)

        def transition(self, state, action, rng):
            return state + action

        def observation(self, state, rng):
            return state

        def reward(self, state, action, next_state, rng):
            return next_state[0]

        def terminal(self, state, rng):
            return state[0] >= 7

    with jax.default_device(jax.devices(device.type)[device.index or 0]):
        env = FunctionalJaxVectorEnv(Adder(), 64, max_episode_steps=4)
        with SyncDataCollector(env, frames_per_batch=64 * 30, seed=0, device=device) as collector:
            batch = collector.next()
    assert batch.device == device
    check_batch(batch := on_host(batch))
    after = batch["next", "observation"]
    assert torch.equal(after, batch["observation"] + batch["action"][..., None])
    assert torch.equal(batch["next", "reward"], after[..., :1])
    assert torch.equal(batch["next", "terminated"], after[..., :1] >= 7)
    assert not batch["observation"][:, 1:][batch["next", "done"][:, :-1, 0]].any()


def test_jax_to_torch_with_same_step_autoreset(wrappers):
    make_gymnax()
    from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

    def vector():
        env, params = make_gymnax()
        return wrappers.JaxToTorch(GymnaxToVectorGymWrapper(env, 3, params))

    batch, env = collect(vector, 3, steps=40), vector()
    seen, _ = env.reset(seed=3)
    for rows in batch.unbind(1):
        after, *results, info = env.step(rows["action"].contiguous())
        assert_row(rows, seen, info["final_observation"], *results)
        seen = after


def test_jax_to_torch_with_autoreset_disabled(wrappers):
    jnp = pytest.importorskip("jax.numpy")

    class Counters(gymnasium.vector.VectorEnv):
        num_envs, metadata = 2, {"autoreset_mode": "Disabled"}
        single_observation_space = single_action_space = gymnasium.spaces.Discrete(9)

        def reset(self, *, seed=None, options=None):
            self.count = (
                jnp.where(options["reset_mask"], 0, self.count) if options else jnp.zeros(2, int)
            )
            return self.count, {}

        def step(self, actions):
            self.count += 1
            info = {"lucky": actions, "_lucky": actions == 7}
            return self.count, actions, self.count == jnp.array([2, 3]), self.count < 0, info

    batch = collect(wrappers.JaxToTorch(Counters()), 2)
    assert batch["next", "observation"].tolist() == [[1, 2] * 6, [1, 2, 3] * 4]
    assert torch.equal(batch["next", "reward"][..., 0], batch["action"].float())
    with pytest.raises(ValueError, match="valid for only some envs"):
        collect(wrappers.JaxToTorch(Counters()), 2, info_keys=["lucky"])


@pytest.mark.parametrize(("block", "package"), [(0, "mjlab"), (1, "brax")])
def test_the_manuals_examples(block, package):
    pytest.importorskip(package)
    page = (ROOT / "docs" / "simulators.md").read_text()
    exec(re.findall(r"```py\n(.*?)```", page, flags=re.DOTALL)[block], {})
