"""The collectors' options on TorchRL envs."""

import io
import subprocess
import sys

import pytest
import torch
from gymnasium import spaces as gym
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.data import Binary
from torchrl.testing import mocking_classes as mocks

from rollstream import MultiSyncDataCollector, SyncDataCollector, seed_generator
from rollstream.envs import spaces
from rollstream.testing import check_batch
from tests.support.collectors import ALL, MultiSync, Sync, assert_same, make, take
from tests.torch_envs.compare import assert_equal
from tests.torch_envs.ticker import Ticker


def twos(tensordict):
    tensordict["observation"].fill_(99)
    return tensordict.set("action", torch.full(tensordict.shape, 2))


def exhaustive(*kinds):
    """Each worker spends seconds importing torchrl."""
    return [pytest.param(kind, marks=pytest.mark.exhaustive) for kind in kinds]


def first(env, policy=None, frames=10, **options):
    with SyncDataCollector(env, policy, frames_per_batch=frames, **options) as collector:
        return collector.next()


def column(batch, *key):
    return batch[key].reshape(-1).tolist()


@pytest.mark.parametrize("kind", [Sync, *exhaustive(*ALL[1:])])
def test_rows_are_true_though_env_and_policy_edit_their_tensors(kind):
    with make(kind, Ticker, twos, steps=6, num_envs=4) as collector:
        batch = collector.next()
        assert {episode[:2] for episode in collector.pop_episodes()} == {(8.0, 4)}
    check_batch(batch)
    for row in batch.unbind(0):
        assert column(row, "observation") == [0, 1, 2, 3, 0, 1]
        assert column(row, "next", "observation") == [1, 2, 3, 4, 1, 2]
        assert column(row, "action") == column(row, "next", "reward") == [2] * 6


def test_random_actions_do_not_depend_on_the_worker_count():
    def run(kind, **options):
        cartpole = lambda: envs.GymEnv("CartPole-v1")  # noqa: E731
        with make(kind, cartpole, steps=30, num_envs=3, seed=5, **options) as collector:
            return torch.cat(take(collector, 2), 1)

    batch = run(Sync)
    assert_same(run(MultiSync, num_workers=2), batch)
    assert batch["next", "done"].any()
    assert (batch["action"].sum(-1) == 1).all()
    assert not torch.equal(batch["action"][0], batch["action"][1])


def test_random_actions_follow_the_envs_mask():
    class OneLegalMove(Ticker):
        def __init__(self):
            super().__init__()
            self.observation_spec["action_mask"] = Binary(5, dtype=torch.bool)

        def _reset(self, tensordict):
            return super()._reset(tensordict).set("action_mask", torch.arange(5) == self.count)

        def _step(self, tensordict):
            return super()._step(tensordict).set("action_mask", torch.arange(5) == self.count)

    batch = first(envs.TransformedEnv(OneLegalMove(), envs.ActionMask()), frames=8)
    assert column(batch, "action") == [0, 1, 2, 3] * 2


def test_each_member_of_a_batched_env_takes_a_seed():
    chain = [7]
    for _ in range(4):
        chain.append(seed_generator(chain[-1]))
    with make(Sync, lambda: envs.SerialEnv(2, Ticker), steps=4) as collector:
        assert collector.set_seed(7) == chain[4]
        assert collector.next().shape == (4, 2)
        assert collector.get_attr("seeded_with") == chain[:4]
        collector.set_seed(7, static_seed=True)
        collector.next()
        assert collector.get_attr("seeded_with") == [7] * 4


@pytest.mark.parametrize(
    ("shape", "options", "seen"),
    [
        ((), {}, ()),
        ((), {"num_envs": 1}, (1,)),
        ((2, 3), {}, (2, 3)),
        ((2, 3), {"num_envs": 2}, (4, 3)),
    ],
)
def test_the_policy_sees_the_envs_own_batch_shape(shape, options, seen):
    def policy(tensordict):
        assert tensordict.shape == seen
        return tensordict.set("action", torch.ones(*seen, 1, dtype=torch.bool))

    batch = first(lambda: mocks.CountingEnv(batch_size=shape), policy, frames=12, **options)
    assert batch.shape[:-1] == seen
    check_batch(batch)


def test_max_frames_per_traj_is_refused_beside_a_step_count():
    with pytest.raises(ValueError, match="step_count"):
        first(envs.TransformedEnv(Ticker(), envs.StepCounter()), max_frames_per_traj=3)


def test_info_keys_is_refused():
    with pytest.raises(ValueError, match="info_keys"):
        first(Ticker, info_keys=["x"])


def test_init_random_frames():
    with make(Sync, Ticker, twos, steps=40, init_random_frames=1, seed=0) as collector:
        warm, later = take(collector, 2)
    assert set(column(warm, "action")) == {0, 1, 2, 3, 4}
    assert column(warm, "action") == column(warm, "next", "reward")
    assert set(column(later, "action")) == {2}


@pytest.mark.parametrize(
    ("option", "second"), [("reset_at_each_iter", [0, 1, 2]), ("set_truncated", [3, 0, 1])]
)
def test_cuts_add_a_truncated_flag(option, second):
    with SyncDataCollector(Ticker, twos, frames_per_batch=3, **{option: True}) as collector:
        a, b = take(collector, 2)
    assert column(b, "observation") == second
    for batch in a, b:
        check_batch(batch)
        assert column(batch, "next", "truncated") == [False, False, True]
    goes_on = a["collector", "traj_ids"][-1] == b["collector", "traj_ids"][0]
    assert goes_on == (option == "set_truncated")


def test_one_agents_flag_does_not_end_the_episode_under_a_root_flag():
    batch = first(mocks.MockNestedResetEnv(3, done_at_root=True), frames=6)
    assert batch["next", "agent_1", "done"].all()
    assert column(batch, "collector", "traj_ids") == [0, 0, 0, 1, 1, 1]


@pytest.mark.exhaustive
def test_preemption_leaves_padding():
    kwargs = [{}, {"pause": 0.2}]
    with MultiSyncDataCollector(
        Ticker, twos, create_env_kwargs=kwargs, frames_per_batch=400, preemptive_threshold=0.5
    ) as collector:
        slow = torch.cat([batch[1] for batch in take(collector, 2)])
    real = slow[slow["collector", "mask"]]
    assert 2 <= len(real) < len(slow)
    assert column(real, "observation") == [step % 4 for step in range(len(real))]


@pytest.mark.parametrize("option", [{"split_trajs": True}, {"trajs_per_batch": 2}], ids=str)
def test_ragged_episodes_are_padded(option):
    lengths = iter([2, 3])
    env = lambda: mocks.EnvWithDynamicSpec(next(lengths))  # noqa: E731
    batch = first(env, frames=6, num_envs=2, **option)
    short, long = batch[0], batch[-1]
    assert column(short, "collector", "mask") == [True, True, False]
    for step in range(3):
        assert torch.equal(long[step]["observation"], torch.full((3, step + 1, 2), float(step)))
    assert torch.equal(short[1]["next", "observation"], torch.full((3, 3, 2), 2.0))
    assert not short[2]["next", "observation"].any()


@pytest.mark.parametrize("env", [mocks.HeterogeneousCountingEnv, mocks.EnvWithTensorClass])
def test_episodes_of_unlike_agents_and_tensorclasses(env):
    flat = first(env, frames=40, seed=1)
    for option in {"split_trajs": True}, {"trajs_per_batch": 2}:
        second = first(env, frames=40, seed=1, **option)[1]
        length = int(second["collector"].pop("mask").sum())
        start = column(flat, "collector", "traj_ids").index(1)
        assert_equal(
            second[:length].exclude("collector"), flat[start : start + length].exclude("collector")
        )


def test_ragged_rows_reach_a_replay_buffer():
    rows = []
    first(mocks.EnvWithDynamicSpec, frames=6, num_envs=2, replay_buffer=rows)
    assert [row["observation"].shape[1] for row in rows] == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("kind", [Sync, *exhaustive(MultiSync)])
def test_attributes_are_found_through_wrappers(kind):
    env = lambda: envs.TransformedEnv(envs.SerialEnv(2, Ticker), envs.StepCounter(50))  # noqa: E731
    with make(kind, env, twos, steps=8) as collector:
        collector.set_attr("length", 3)
        collector.set_attr("max_steps", 2)
        assert collector.call("times", 2) == [6] * 4
        assert column(collector.next()[3], "observation") == [0, 1, 0, 1]
        collector.set_attr("max_steps", 9)
        assert column(collector.next()[3], "observation") == [0, 1, 2, 0]
        with pytest.raises(AttributeError):
            collector.set_attr("lenght", 3)


@pytest.mark.parametrize("kind", [Sync, *exhaustive(MultiSync)])
def test_env_state_is_saved_and_loaded(kind):
    def env(loc):
        norm = envs.ObservationNorm(torch.tensor(loc), torch.tensor(1.0), in_keys=["observation"])
        return envs.TransformedEnv(Ticker(), norm)

    file = io.BytesIO()
    with make(kind, lambda: env(10.0), steps=2) as collector:
        torch.save(collector.state_dict(), file)
    file.seek(0)
    with make(kind, lambda: env(0.0), steps=2) as collector:
        collector.load_state_dict(torch.load(file, weights_only=True))
        assert column(collector.next(), "observation") == [10, 11, 10, 11]


def test_spaces():
    observation, action = spaces(lambda: envs.SerialEnv(2, lambda: envs.GymEnv("Pendulum-v1")))
    assert (observation, action) == spaces("Pendulum-v1")
    assert spaces(lambda: envs.GymEnv("CartPole-v1"))[1] == gym.Discrete(2)
    assert isinstance(spaces(mocks.Str2StrEnv)[0], gym.Text)
    assert len(spaces(mocks.HeterogeneousCountingEnv)[1]["lazy"]) == 3
    assert set(spaces(mocks.MultiKeyCountingEnv)[1]) == {"action", "nested_1", "nested_2"}
    with pytest.raises(TypeError, match="'observation'"):
        spaces(mocks.EnvWithDynamicSpec)


@pytest.mark.parametrize("primed", [False, True])
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_envs": 2}], ids=str)
def test_lstm_recurrent_state_needs_no_set_up(primed, tracked, options):
    lstm = modules.LSTMModule(input_size=1, hidden_size=3, in_key="observation", out_key="features")
    head = TensorDictModule(lambda x: x.argmax(-1), ["features"], ["action"])

    def env():
        extras = [envs.InitTracker()] * tracked + [lstm.make_tensordict_primer()] * primed
        return envs.TransformedEnv(Ticker(), envs.Compose(*extras))

    with SyncDataCollector(
        env, TensorDictSequential(lstm, head), frames_per_batch=6, **options
    ) as collector:
        batch = torch.cat(take(collector, 4), -1)
    check_batch(batch)
    with torch.no_grad():
        expected, _ = lstm.lstm(torch.arange(4.0).reshape(1, 4, 1))
    episodes = batch.reshape(-1, 4)
    torch.testing.assert_close(episodes["features"], expected.expand(6, 4, 3))
    torch.testing.assert_close(episodes["next", "recurrent_state_h"][:, :, 0], episodes["features"])
    assert column(episodes, "is_init") == [True, False, False, False] * 6


def test_private_outputs_are_carried_and_not_stored():
    def policy(tensordict):
        tensordict["_calls"] = tensordict.get("_calls", torch.zeros((), dtype=torch.int64)) + 1
        return tensordict.set("action", tensordict["_calls"])

    batch = first(Ticker, policy, frames=4)
    assert column(batch, "action") == [1, 2, 3, 4]
    assert "_calls" not in batch


def test_a_plain_module_gets_the_observation():
    class Same(nn.Module):
        def forward(self, observation):
            return observation[..., 0].long()

    assert column(first(Ticker, Same(), frames=5), "next", "reward") == [0, 1, 2, 3, 0]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda td: td, "did not write 'action'"),
        (lambda td: td.set("action", torch.tensor(1.0)), "OneHot of shape"),
        (lambda td: td.set("action", torch.tensor([1])), "OneHot of shape"),
        (lambda td: td.set("action", torch.tensor(2)), "index outside 0 to 1"),
        (lambda td: td.set("action", torch.tensor(-1)), "index outside 0 to 1"),
        (lambda td: td.set(("next", "reward"), torch.ones(1)), "env or the collector fills"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        first(lambda: envs.GymEnv("CartPole-v1"), policy)


def test_a_shape_that_changes_against_the_spec_is_refused():
    class Growing(Ticker):
        def _step(self, tensordict):
            return super()._step(tensordict).set("observation", torch.zeros(int(self.count)))

    with pytest.raises(ValueError, match=r"Env 0's \('next', 'observation'\) has shape"):
        first(Growing)


@pytest.mark.exhaustive
def test_torchrls_parallel_env():
    env = lambda: envs.ParallelEnv(2, mocks.CountingEnv, mp_start_method="fork")  # noqa: E731
    policy = lambda td: td.set("action", torch.ones(2, 1, dtype=torch.int8))  # noqa: E731
    with MultiSyncDataCollector([env], policy, frames_per_batch=16) as collector:
        assert column(collector.next(), "observation") == [0, 1, 2, 3, 4, 5, 0, 1] * 2
        assert collector.get_attr("max_steps") == [5, 5]
        with pytest.raises(AttributeError, match="ParallelEnv"):
            collector.set_attr("max_steps", 2)


@pytest.mark.exhaustive
def test_torchrl_is_not_imported_for_other_envs():
    script = (
        "import sys, rollstream\n"
        "rollstream.SyncDataCollector('CartPole-v1', frames_per_batch=2).next()\n"
        "assert 'torchrl' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
