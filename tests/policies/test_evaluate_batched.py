import gymnasium
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rollstream import evaluate
from rollstream.testing import CountingEnv
from tests.policies.test_evaluate import Greedy, assert_played, play_in_turn

pytestmark = pytest.mark.filterwarnings("error:frames_per_batch")


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("episodes", [2, 7])
def test_each_member_of_a_batched_env_plays_its_share(mode, episodes):
    members = [lambda n=n: CountingEnv(n) for n in (1, 100, 2)]
    result = evaluate(lambda: SyncVectorEnv(members, autoreset_mode=mode), episodes=episodes)
    assert result.lengths.tolist() == [1, 100, 2, 1, 100, 2, 1][:episodes]


def test_several_batched_envs_give_what_single_envs_would():
    def single():
        return gymnasium.make("CartPole-v1")

    policy = Greedy(4, 2)
    result = evaluate(lambda: SyncVectorEnv([single] * 3), policy, episodes=14, num_envs=2, seed=3)
    assert_played(result, play_in_turn(single, policy, 3, 6, 14))
