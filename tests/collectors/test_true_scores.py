"""`episode_stats="info"` gives the scores that lie beneath reward and life wrappers."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics
from gymnasium.wrappers import vector as vector_wrappers

from rollstream import MultiSyncDataCollector, SyncDataCollector
from rollstream.collectors import Episode
from rollstream.common.collector_view import view_of
from rollstream.envs import ParallelEnv, SerialEnv
from rollstream.rollout.scores import INFO_OR_ROWS
from tests.promises.kinds import Game, TorchGames, ZooGame, cells, playing

pytestmark = pytest.mark.filterwarnings("error:episode_stats")
slow = partial(pytest.param, marks=pytest.mark.exhaustive)


class Lives(gymnasium.Wrapper):
    """Ends an episode every `life` steps, and resets the game only when that is over."""

    def __init__(self, env, life):
        super().__init__(env)
        self.life, self.is_over = life, True

    def reset(self, **options):
        if self.is_over:
            self.seen, _ = self.env.reset(**options)
        self.steps = 0
        return self.seen, {}

    def step(self, action):
        self.seen, reward, terminated, truncated, info = self.env.step(action)
        self.steps, self.is_over = self.steps + 1, terminated or truncated
        return self.seen, reward, terminated or self.steps == self.life, truncated, info


def monitor(env):
    return pytest.importorskip("stable_baselines3.common.monitor").Monitor(env)


def arcade(recorder=RecordEpisodeStatistics):
    """A game of three steps is worth 7, and its two lives seem to be worth 2 and 1."""
    return ClipReward(Lives(recorder(Game(reward=5.0)), 2), -1, 1)


def recorded_vector(mode):
    inner = SyncVectorEnv([partial(Game, reward=5.0)] * 2, autoreset_mode=mode)
    return vector_wrappers.ClipReward(vector_wrappers.RecordEpisodeStatistics(inner), -1, 1)


class ScoredTorchGames(TorchGames):
    def step(self, action):
        *result, _ = super().step(action)
        steps = self.seen[:, 1]
        return *result, {"episode": {"r": 7 * steps / 3, "l": steps.long()}}


def scored_zoo_game():
    game = ZooGame(reward=5.0)
    game.env = ClipReward(RecordEpisodeStatistics(game.env), -1, 1)
    return game


TWO = {"num_envs": 2}
SCORED = [
    pytest.param(arcade, TWO, id="gymnasium"),
    slow(partial(arcade, monitor), TWO, id="monitor"),
    *(
        pytest.param(partial(SyncVectorEnv, [arcade] * 2, autoreset_mode=m), {}, id=m.value)
        for m in AutoresetMode
    ),
    *(pytest.param(partial(recorded_vector, m), {}, id=f"outer-{m.value}") for m in AutoresetMode),
    pytest.param(partial(SerialEnv, 2, arcade), {}, id="serial"),
    slow(partial(ParallelEnv, 2, arcade), {}, id="parallel"),
    pytest.param(ScoredTorchGames, {}, id="torch"),
    pytest.param(scored_zoo_game, TWO, id="pettingzoo"),
]


def summary(collector):
    return sorted(episode[:3] for episode in collector.pop_episodes())


@pytest.mark.parametrize("factory, options", SCORED)
@pytest.mark.parametrize(
    "make", [SyncDataCollector, slow(partial(MultiSyncDataCollector, num_workers=1))]
)
def test_every_kind_of_env_gives_its_own_score(make, factory, options):
    options = {"num_envs": 1, "frames_per_batch": 8, "total_frames": 24, **options}
    with make(factory, episode_stats="info", **options) as collector:
        for batch in collector:
            assert "info" not in batch["next"]
        assert summary(collector) == [(7, 3, 0)] * 4 + [(7, 3, 1)] * 4
        assert collector.stats()["mean_return"] == 7


@pytest.mark.parametrize("choice", ["info", INFO_OR_ROWS])
def test_scores_match_a_hand_loop(choice):
    def make():
        env = RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
        return ClipReward(Lives(env, 4), 0, 0.25)

    with SyncDataCollector(make, frames_per_batch=3, seed=5, episode_stats=choice) as collector:
        batches, episodes = [], []
        for _ in range(40):  # the first lives are lost long before the first report
            batches.append(collector.next())
            episodes += collector.pop_episodes()
    rows, env, expected = torch.cat(batches), make(), []
    env.reset(seed=5)
    for action, traj_id in zip(rows["action"], rows["collector", "traj_ids"], strict=True):
        _, _, terminated, _, info = env.step(int(action))
        if "episode" in info:
            expected.append((info["episode"]["r"], info["episode"]["l"], 0, int(traj_id)))
        if terminated:
            env.reset()
    assert episodes == expected and len(expected) > 2


@pytest.mark.parametrize(
    "asked, stored", [("score", {"score"}), (("episode", "l"), {("episode", "l")})]
)
def test_only_the_infos_that_were_asked_for_are_stored(asked, stored):
    options = {"frames_per_batch": 3, "info_keys": [asked], "episode_stats": "info"}
    with SyncDataCollector(arcade, **options) as collector:
        assert set(collector.next()["next", "info"].keys(True, True)) == stored
        assert summary(collector) == [(7, 3, 0)]


def test_whole_episodes_and_listeners_still_go_by_the_rows():
    options = {"frames_per_batch": 3, "trajs_per_batch": 2, "episode_stats": "info"}
    with SyncDataCollector(arcade, **options) as collector:
        assert collector.next()["collector", "mask"].sum(1).tolist() == [2, 1]
        view_of(collector).listen((heard := []).extend)
        assert heard == [(2, 2, 0, 0), (1, 1, 0, 1)]
        assert collector.pop_episodes() == [(7, 3, 0, 1)]


@pytest.mark.parametrize("ask", ["pop_episodes", "stats"])
@pytest.mark.parametrize(
    "factory, options, message",
    [
        (Game, {}, "env 0 has ended episodes and never given.*RecordEpisodeStatistics"),
        (lambda: RecordEpisodeStatistics(Game(), stats_key="other"), {}, "never given"),
        (arcade, {"max_frames_per_traj": 1}, "truncated before the env gave"),
    ],
)
def test_episodes_without_a_score_are_warned_of(factory, options, message, ask):
    with SyncDataCollector(factory, frames_per_batch=90, episode_stats="info", **options) as c:
        c.next()
        with pytest.warns(RuntimeWarning, match=message):
            getattr(c, ask)()


def test_a_torchrl_env_is_refused():
    refusal = pytest.raises(ValueError, match=r"episode_stats='info'.*RewardSum")
    with refusal, playing("torchrl", "inline", episode_stats="info"):
        pass


@cells(["inline"], without=["vector_wrapped"])
def test_trainers_fall_back_on_the_rows(kind, path):
    with playing(kind, path, rules={"reward": 5.0}, episode_stats=INFO_OR_ROWS) as (c, collect):
        collect()
        assert summary(c) == [(7, 3, 0), (7, 3, 1)]


def test_trainers_count_an_episode_that_was_cut_by_its_rows():
    options = {"frames_per_batch": 4, "max_frames_per_traj": 2, "episode_stats": INFO_OR_ROWS}
    with SyncDataCollector(lambda: RecordEpisodeStatistics(Game()), **options) as collector:
        collector.next()
        assert summary(collector) == [(2, 2, 0)] * 2


def test_an_episode_is_still_a_tuple_of_four():
    with SyncDataCollector(scored_zoo_game, frames_per_batch=3, episode_stats="info") as collector:
        collector.next()
        [episode] = pickle.loads(pickle.dumps(collector.pop_episodes()))
    assert episode == Episode(7.0, 3, 0, 0) == tuple(np.array([episode])[0])
    assert episode._asdict() == {"episode_return": 7, "length": 3, "env_index": 0, "traj_id": 0}
    assert (episode.agent_returns, Episode(*episode).agent_returns) == ({"red_0": 7}, {})
