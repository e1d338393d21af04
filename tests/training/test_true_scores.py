"""`evaluate` and the trainers under reward clipping and episodic life, against a hand loop."""

import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import ClipReward, NormalizeReward, RecordEpisodeStatistics, TimeLimit

from rollstream import evaluate
from rollstream.envs import SerialEnv
from rollstream.training import LogValidationReward, PPOTrainer, SACTrainer
from rollstream.training.checkpoint.files import read_checkpoint, write_checkpoint


class Game(gymnasium.Env):
    """Three lives. Each env and each game has its own length of a life, and its own points."""

    observation_space = gymnasium.spaces.Box(0, 1000, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    render_mode = "rgb_array"

    def __init__(self, index=0, reports=False, points=10):
        self.index, self.games, self.reports, self.points = index, 0, reports, points

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.games += 1
        self.time, self.lives, self.score = 0, 3, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        reward, info = self.points * self.games + self.index, {"stage": "one"}
        self.score += reward
        self.lives -= self.time % (1 + self.games + 7 * (self.index % 2)) == 0
        if self.time == 1 and self.games == 1:
            info["bonus"] = {"at": np.array([self.index, 1])}
        info["is_success"] = not self.lives and self.games == 2
        if self.reports and not self.lives:
            info["episode"] = {"r": self.score, "l": self.time}
        return np.full(1, self.time, np.float32), reward, not self.lives, False, info

    def render(self):
        return np.full((1, 1, 3), self.time, np.uint8)


class EpisodicLife(gymnasium.Wrapper):
    is_over = True

    def reset(self, **options):
        if self.is_over:
            self.last = self.env.reset(**options)[0]
        return self.last, {}

    def step(self, action):
        lives = self.unwrapped.lives
        self.last, reward, self.is_over, truncated, info = self.env.step(action)
        return self.last, reward, self.unwrapped.lives < lives, truncated, info


def atari_like(env_index, home_made=False, points=10):
    game = Game(env_index, home_made, points)
    return ClipReward(EpisodicLife(game if home_made else RecordEpisodeStatistics(game)), -1, 1)


def by_hand(index, games, points=10):
    """The score and the length of the bare game's first episodes."""
    env, found = Game(index, points=points), []
    for _ in range(games):
        env.reset()
        rewards, over = [], False
        while not over:
            _, reward, over, _, _ = env.step(None)
            rewards.append(reward)
        found.append((sum(rewards), len(rewards)))
    return found


@pytest.mark.parametrize("home_made", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_evaluate_gives_whole_games_and_their_infos(home_made, batched):
    env = partial(atari_like, home_made=home_made)
    options = dict(env=partial(SerialEnv, 2, env)) if batched else dict(env=env, num_envs=2)
    keys = ["is_success", "bonus"]
    result = evaluate(
        episodes=5, episode_stats="info", info_keys=keys, render=not batched, **options
    )
    expected = [by_hand(place % 2, 3)[place // 2] for place in range(5)]
    assert list(zip(result.returns.tolist(), result.lengths.tolist(), strict=True)) == expected
    assert result.infos["is_success"].tolist() == [0, 0, 1, 1, 0]
    assert result.infos["bonus", "at"][:2].tolist() == [[0, 1], [1, 1]]
    assert result.infos["bonus", "at"][2:].isnan().all()
    if not batched:
        videos = [video[:, 0, 0, 0].tolist() for video in result.frames]
        assert videos == [list(range(length + 1)) for _, length in expected]
    assert evaluate(episodes=2, **options).returns.tolist() == [2, 9]  # one life each, clipped


def test_evaluate_says_what_the_env_does_not_give():
    with pytest.raises(ValueError, match=r"ended 100 episodes.*RecordEpisodeStatistics"):
        evaluate("CartPole-v1", episodes=1, episode_stats="info")
    with pytest.raises(ValueError, match=r"truncated an episode.*TimeLimit inside"):
        evaluate(atari_like, episodes=1, episode_stats="info", max_frames_per_traj=1)
    cut = RecordEpisodeStatistics(TimeLimit(Game(), 2))
    assert evaluate(ClipReward(cut, 0, 1), episodes=1, episode_stats="info").mean_return == 20
    with pytest.warns(RuntimeWarning, match=r"No step .* info\['sucess'\]"):
        assert math.isnan(evaluate(Game, episodes=1, info_keys=["sucess"]).infos["sucess"])
    with pytest.raises(ValueError, match=r"numbers, and info\['stage'\]"):
        evaluate(Game, episodes=1, info_keys=["stage"])


def small(kind, env, collector_options=(), **options):
    own = dict(num_epochs=1) if kind is PPOTrainer else dict(init_random_frames=0)
    own |= dict(optim_steps_per_batch=1, total_frames=30, frames_per_batch=30, eval_episodes=2)
    collector = {"num_workers": 1, **dict(collector_options)}
    fixed = dict(num_envs=1, batch_size=8, hidden_sizes=[4], progress_bar=False)
    return kind(env, collector_options=collector, **fixed, **{**own, **options})


@pytest.mark.parametrize(("kind", "home_made"), [(PPOTrainer, True), (SACTrainer, False)])
def test_trainers_report_true_scores(kind, home_made):
    trainer = small(kind, partial(atari_like, home_made=home_made))
    trainer.train()
    assert [episode[:2] for episode in trainer.episodes][-2:] == by_hand(0, 3)[1:]
    assert trainer.best_return == np.mean([score for score, _ in by_hand(1, 2)])


@pytest.mark.parametrize("outside", [False, True])
def test_a_score_is_in_the_envs_units_wherever_it_is_recorded(outside):
    def make():
        if outside:
            return RecordEpisodeStatistics(NormalizeReward(Game()))
        return NormalizeReward(RecordEpisodeStatistics(Game()))

    trainer = small(PPOTrainer, make)
    trainer.train()
    assert trainer.latest_return == pytest.approx(by_hand(0, 1)[0][0])


def test_a_best_by_clipped_rewards_gives_way_to_true_scores(tmp_path):
    env, file = partial(atari_like, points=-10), tmp_path / "run.pt"
    first = small(PPOTrainer, env, {"episode_stats": "rows"}, save_trainer_file=file)
    first.train()
    assert first.best_return == -9
    state = read_checkpoint(file)
    recorder = state["modules"]["recorder"]
    del recorder["best_is_by_rows"], recorder["latest"]["infos"]  # as the first release wrote it
    write_checkpoint(state, file, "torch")

    resumed = small(PPOTrainer, env, total_frames=90, save_trainer_file=file).load_from_file(file)
    with pytest.warns(RuntimeWarning, match="chosen anew") as caught:
        resumed.train()
    score = np.mean([score for score, _ in by_hand(1, 2, points=-10)])
    assert (resumed.best_return, len(caught)) == (score, 1)
    for name, best in (("best", score), ("best-by-rewards", -9)):
        assert read_checkpoint(resumed.checkpoint_path(name))["returns"]["best_return"] == best


@pytest.mark.parametrize("backend", ["torch", pytest.param("memmap", marks=pytest.mark.exhaustive)])
def test_a_hook_logs_and_saves_info_entries(backend, tmp_path):
    saving = dict(save_trainer_file=tmp_path / "run", checkpoint_backend=backend)
    trainer = small(PPOTrainer, Game, eval_episodes=0, **saving)
    keys = ["is_success", ("bonus", "at")]
    options = dict(record_interval=1, record_episodes=4, info_keys=keys)
    hook = LogValidationReward(environment=atari_like, policy_exploration=None, **options)
    hook.register(trainer)
    trainer.train()
    assert trainer.metrics["is_success_evaluation"] == 0.25
    assert trainer.latest_return == np.mean([score for score, _ in by_hand(0, 4)])
    loaded = LogValidationReward(environment=Game, policy_exploration=None, **options)
    loaded.load_state_dict(read_checkpoint(tmp_path / "run")["modules"][hook.name])
    torch.testing.assert_close(loaded.latest.infos, hook.latest.infos, equal_nan=True)


@pytest.mark.exhaustive
def test_an_atari_games_score_is_that_of_a_hand_loop():
    pytest.importorskip("ale_py")
    wrappers = pytest.importorskip("stable_baselines3.common.atari_wrappers")

    def game():
        return gymnasium.make("ale_py:ALE/SpaceInvaders-v5", repeat_action_probability=0)

    def fire(batch):
        return batch.set("action", torch.ones(batch.shape, dtype=torch.int64))

    env, rewards, lives, over = game(), [], 3, False
    env.reset(seed=0)
    while not over:
        _, reward, over, _, info = env.step(1)
        rewards.append(reward)
        if 0 < info["lives"] < lives:  # the wrapper's reset takes one step that does nothing
            rewards.append(env.step(0)[1])
        lives = info["lives"]
    wrapped = ClipReward(wrappers.EpisodicLifeEnv(RecordEpisodeStatistics(game())), -1, 1)
    result = evaluate(wrapped, fire, episodes=1, episode_stats="info")
    assert (result.mean_return, result.lengths.item()) == (sum(rewards), len(rewards))
    assert sum(rewards) > np.count_nonzero(rewards)
