"""Turn-based games, agents' returns and the global state, against PettingZoo's own loop."""

import copy
import os
import signal
from collections import defaultdict
from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

from rollstream import MultiaSyncDataCollector, evaluate
from rollstream.common.keys import FLAGS
from rollstream.envs import ParallelEnv, SerialEnv
from rollstream.testing import check_batch
from tests.envs.reference import assert_same_story, story
from tests.envs.test_pettingzoo import Skirmish, table
from tests.promises.kinds import cells, playing
from tests.support.collectors import MultiSync, Sync, take

pytestmark = pytest.mark.filterwarnings(r"error:.*last\(\) gives")
slow = partial(pytest.param, marks=pytest.mark.exhaustive)


class Duel(pettingzoo.AECEnv):
    """Three players shoot in turn, until one is left or time is up. The mask is in the info.

    A player who is hit hears of it only at the next turn, and is fined for each move until then.
    All observations share one array.
    """

    metadata = {"name": "duel"}
    possible_agents = ("red_0", "red_1", "blue_0")

    def __init__(self):
        self.rng, self.seen = np.random.default_rng(), np.zeros(3, np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 99, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        self.seen[:] = self.moves, self.possible_agents.index(agent), len(self.agents)
        return self.seen

    def state(self):
        return np.float64([self.moves, self.level])

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.moves = list(self.possible_agents), 0
        self.level = (options or {}).get("level", 0)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.give_turn(int(self.rng.integers(3)))

    def give_turn(self, first):
        order = self.possible_agents[first:] + self.possible_agents[:first]
        self.agent_selection = mover = next((a for a in order if a in self.agents), None)
        targets = [a != mover and not self.terminations.get(a, 1) for a in self.possible_agents]
        self.infos = {agent: {"moves": self.moves} for agent in self.agents}
        if mover and not (self.terminations[mover] or self.truncations[mover]):
            self.infos[mover]["action_mask"] = np.int8(targets)

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
        else:
            assert self.infos[mover]["action_mask"][action]
            self.moves, self._cumulative_rewards[mover] = self.moves + 1, 0
            target = self.possible_agents[action]
            self.terminations[target] = self.rng.random() < 0.3
            self.rewards = {a: -0.5 * self.terminations[a] - (a == target) for a in self.agents}
            self.rewards[mover] = 2.0
            standing = [agent for agent in self.agents if not self.terminations[agent]]
            for agent in standing:
                self.terminations[agent] = len(standing) == 1
                self.truncations[agent] = self.moves == 7 and len(standing) > 1
            self._accumulate_rewards()
        self.give_turn(self.possible_agents.index(mover) + 1)


def classic(name):
    pytest.importorskip("pygame")
    return pytest.importorskip(f"pettingzoo.classic.{name}").env()


GAMES = [
    Duel,
    pytest.param(lambda: parallel_to_aec(Skirmish()), id="from_parallel"),
    pytest.param(partial(classic, "tictactoe_v3"), id="tictactoe"),
    slow(partial(classic, "connect_four_v3"), id="connect_four"),
    slow(partial(classic, "rps_v2"), id="rps"),
]


def seat(agent):
    """An agent's group, and its place there."""
    group, _, number = agent.partition("_")
    return group, int(number or 0)


def seats(env):
    firsts = {}
    for group, number in map(seat, env.possible_agents):
        firsts.setdefault(group, number)
    return {a: (seat(a)[0], seat(a)[1] - firsts[seat(a)[0]]) for a in env.possible_agents}


def replay(env, batch, seed):
    """Plays a batch's moves in PettingZoo's loop, and notes what `last()` says at each turn.

    Returns:
        Whole games: for each, its number of moves, and each agent's `(row, *last())`.
    """
    places, games, row = seats(env), [], 0
    env.reset(seed=seed)
    for end in batch["next", "done"].flatten().nonzero().flatten().tolist():
        turns, first = defaultdict(list), row
        for agent in env.agent_iter():
            turns[agent].append((row, *copy.deepcopy(last := env.last())))
            action = None
            if not (last[2] or last[3]):
                group, index = places[agent]
                action, row = batch[group, "action"][row, index].numpy()[()], row + 1
            env.step(action)
        assert row == end + 1
        games.append((row - first, turns))
        env.reset()
    return games


def assert_seen(stored, seen):
    if isinstance(seen, dict):
        stored, seen = stored["observation"], seen["observation"]
    np.testing.assert_array_equal(stored["observation"], seen)


def assert_matches_own_loop(factory, steps=20):
    with Sync(factory, frames_per_batch=steps, seed=3) as collector:
        batch = torch.cat([collector.next() for _ in range(6)])
        episodes = collector.pop_episodes()
    check_batch(batch)
    places = seats(env := factory())
    assert (sum(batch[g, "mask"].sum(1) for g in {g for g, _ in places.values()}) == 1).all()
    games, start = replay(env, batch, 3), 0
    assert len(games) > 2
    for episode, (length, turns) in zip(episodes, games, strict=True):
        returns = {agent: sum(turn[2] for turn in own) for agent, own in turns.items()}
        assert (episode.length, episode.agent_returns) == (length, returns)
        assert episode.episode_return == sum(returns.values())
        for agent, own in turns.items():
            group, index = places[agent]
            before, after = batch[group][:, index], batch["next", group][:, index]
            since = start
            for row, seen, reward, terminated, truncated, info in own:
                assert after["reward"][since:row].sum() == reward
                since = row
                if terminated or truncated:
                    flags = [bool(after[name][row - 1]) for name in FLAGS]
                    assert flags == [True, terminated, truncated] and not before["done"][row - 1]
                    assert not after["alive"][row - 1] and before["alive"][start:row].all()
                    assert_seen(after[row - 1], seen)
                    continue
                assert before["mask"][row]
                assert_seen(before[row], seen)
                if isinstance(seen, dict):
                    np.testing.assert_array_equal(before["action_mask"][row], seen["action_mask"])
                mask = (seen if isinstance(seen, dict) else info).get("action_mask")
                assert mask is None or mask[before["action"][row]]
        start += length


@pytest.mark.parametrize("factory", GAMES)
def test_every_turn_is_as_in_pettingzoos_own_loop(factory):
    assert_matches_own_loop(factory)


def test_an_illegal_move_loses_as_the_game_says():
    def corner(td):
        return td.set(("player", "action"), torch.zeros(1, 2, dtype=torch.int64))

    with Sync(partial(classic, "tictactoe_v3"), corner, frames_per_batch=2) as collector:
        assert collector.next()["player", "action_mask"][1].sum(1).tolist() == [9, 8]
        [episode] = collector.pop_episodes()
    assert (episode.length, episode.agent_returns) == (2, {"player_1": 0, "player_2": -1})


@pytest.mark.parametrize(
    "env, count, options",
    [
        slow(Duel, 4, {"kind": MultiSync, "num_workers": 2}, id="workers"),
        pytest.param(lambda: SerialEnv(2, Duel), 2, {}, id="serial"),
        slow(lambda: ParallelEnv(4, Duel, num_processes=2), 1, {}, id="parallel"),
    ],
)
def test_the_data_is_the_same_wherever_the_games_run(env, count, options):
    shared = {"max_frames_per_traj": 5, "store_global_state": True, "policy_info_keys": ["moves"]}
    found = story(env, count, 4, **shared, **options)
    assert found[0]["next", "state"].shape == (4, 11, 2)
    assert_same_story(found, story(Duel, 4, 4, **shared))


def test_a_cut_truncates_the_waiting_players_too():
    with Sync(Duel, frames_per_batch=1, max_frames_per_traj=1) as collector:
        after = collector.next()["next"]
    for group in ("red", "blue"):
        assert torch.equal(after[group, "truncated"][..., 0], after[group, "alive"])
    assert after["red", "alive"].sum() + after["blue", "alive"].sum() >= 2


def test_infos_reach_the_policy_and_the_batch():
    examples = {"action_mask": np.ones(3, bool), "moves": 0}
    options = {"policy_info_keys": examples, "info_keys": ["moves"], "seed": 0}
    with Sync(Duel, frames_per_batch=40, **options) as collector:
        batch = collector.next()
    check_batch(batch)
    red, after = batch["red"], batch["next", "red"]
    assert red["action_mask"][~red["mask"]].all()
    assert not red["action_mask"].diagonal(0, 1, 2)[red["mask"]].any()  # nobody shoots themselves
    assert torch.equal(red["moves"], red["observation"][..., 0].long())
    assert torch.equal(after["moves"], after["observation"][..., 0].long())
    assert torch.equal(batch["next", "info", "red_1", "moves"], after["moves"][:, 1])
    with pytest.raises(ValueError, match=r"No agent of '\w+' has.*example"):
        Sync(Duel, frames_per_batch=1, policy_info_keys=["action_mask"]).next()


class Guided(Skirmish):
    """Its infos allow only the action that matches the step's parity."""

    state_space = spaces.Dict(t=spaces.Discrete(9), level=spaces.Discrete(9))

    def state(self):
        return {"t": self.t, "level": self.level}

    def guide(self, *result):
        sizes = {a: self.action_space(a).n for a in self.agents if a != "judge"}
        masks = {a: {"action_mask": np.arange(n) == self.t % 2} for a, n in sizes.items()}
        return *result[:-1], masks

    def reset(self, seed=None, options=None):
        self.level = (options or {}).get("level", 0)
        return self.guide(*super().reset(seed))

    def step(self, actions):
        return self.guide(*super().step(actions))


def test_a_parallel_env_has_masks_in_infos_a_state_and_returns_by_agent():
    options = {"store_global_state": True, "reset_options": {"level": 5}}
    with Sync(Guided, frames_per_batch=3, **options) as collector:
        batch = torch.cat([collector.next() for _ in range(8)])
        episodes = collector.pop_episodes()
    assert table(batch["state", "t"]) == [[0, 1, 2, 3] * 6]
    assert table(batch["next", "state", "t"]) == [[1, 2, 3, 4] * 6]
    assert (batch["state", "level"] == 5).all()
    red = batch["red"]
    assert (red["action"] == batch["state", "t"][:, None] % 2)[red["mask"]].all()
    assert [each.agent_returns for each in episodes] == [{"red_0": 1, "red_1": 6, "judge": 10}] * 6


def test_a_state_needs_no_space():
    options = {"store_global_state": True, "reset_options": lambda index: {"level": index + 4}}
    with Sync(Duel, num_envs=2, frames_per_batch=40, seed=0, **options) as collector:
        batch = collector.next()
    moves = torch.cat([batch["red", "observation"], batch["blue", "observation"]], 2)[..., 0]
    assert torch.equal(batch["state"][..., 0], moves.amax(2))
    assert torch.equal(batch["next", "state"][..., 0], moves.amax(2) + 1)
    assert batch["state"][..., 1].tolist() == [[4] * 20, [5] * 20]


@cells(["inline"])
def test_an_env_without_a_state_is_refused(kind, path):
    refusal = pytest.raises(Exception, match=r"store_global_state .*(state\(\)|tensors)")
    with refusal, playing(kind, path, store_global_state=True):
        pass


def test_a_game_that_keeps_its_dead_is_refused_and_does_not_hang():
    class Stuck(Duel):
        def step(self, action):
            self.terminations[self.agent_selection] = True

    with pytest.raises(ValueError, match=r"keeps giving the turn.*_was_dead_step"):
        Sync(Stuck, frames_per_batch=2).next()


def test_a_game_can_be_evaluated():
    result = evaluate(lambda: parallel_to_aec(Skirmish()), episodes=2)
    assert (result.returns.tolist(), result.lengths.tolist()) == ([17] * 2, [8] * 2)
    returns = {agent: each.tolist() for agent, each in result.agent_returns.items()}
    assert returns == {"red_0": [1, 1], "red_1": [6, 6], "judge": [10, 10]}


class Careless(pettingzoo.AECEnv):
    """The first of four moves earns 1. It leaves out some of the steps that keep rewards right."""

    metadata, possible_agents = {}, ["solo"]

    def __init__(self, without=None):
        self.without = without

    def observation_space(self, agent):
        return spaces.Discrete(5)

    action_space = observation_space

    def observe(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves, self.infos = (
            ["solo"],
            "solo",
            0,
            {"solo": {}},
        )
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            {"solo": 0} for _ in range(4)
        )

    def step(self, action):
        if self.terminations["solo"]:
            return self._was_dead_step(action)
        if self.without != "clearing":
            self._clear_rewards()
        if self.without != "zeroing":
            self._cumulative_rewards["solo"] = 0
        self.moves += 1
        self.terminations["solo"] = self.moves == 4
        if self.moves == 1:
            (self._cumulative_rewards if self.without == "rewards" else self.rewards)["solo"] = 1
            self._accumulate_rewards()


@pytest.mark.parametrize("without", ["clearing", "zeroing", "rewards"])
def test_a_game_whose_rewards_disagree_with_last_is_warned_of(without):
    with pytest.warns(RuntimeWarning, match=r"last\(\) gives solo .*_clear_rewards") as caught:
        evaluate(partial(Careless, without), episodes=2)
    assert len(caught) == 1
    assert evaluate(Careless, episodes=2).returns.tolist() == [1, 1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("inference", ["workers", "central"])
@pytest.mark.parametrize("kind", [MultiSync, MultiaSyncDataCollector])
def test_whole_games_replay_across_a_restart_and_a_resume(kind, inference):
    pytest.importorskip("pygame")
    factory = pytest.importorskip("pettingzoo.classic.tictactoe_v3").env

    def first_legal(td):
        return td.set(("player", "action"), td["player", "action_mask"].byte().argmax(-1))

    options = {"num_workers": 2, "num_envs": 4, "frames_per_batch": 28, "inference": inference}
    options.update(init_random_frames=112, max_restarts=1)
    with kind(factory, first_legal, **options) as collector:
        batches = take(collector, 2)
        os.kill(collector.worker_pids[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Restarting"):
            while not collector.stats()["restarts"]:
                batches += take(collector, 2)
        episodes, state = collector.pop_episodes(), collector.state_dict()
    with kind(factory, first_legal, **options) as collector:
        collector.load_state_dict(state)
        batches += take(collector, 4)
        episodes += collector.pop_episodes()
    rows = torch.cat([batch.reshape(-1) for batch in batches])
    assert len(episodes) == rows["next", "done"].sum() > 8
    for episode in episodes:
        game = rows[rows["collector", "traj_ids"] == episode.traj_id]
        [(length, turns)] = replay(factory(), game, 0)
        returns = {agent: sum(turn[2] for turn in own) for agent, own in turns.items()}
        assert (episode.length, episode.agent_returns) == (length, returns)
        for index, agent in enumerate(["player_1", "player_2"]):
            for row, seen, *_ in turns[agent][:-1]:
                assert_seen(game["player"][row, index], seen)
