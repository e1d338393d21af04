"""A collector written as naively as possible: one env at a time, one row at a time."""

import numpy as np
import torch
from tensordict import TensorDict


def next_seed(seed):
    return int.from_bytes(np.random.default_rng(seed).bytes(8), "big") % (2**32 - 1)


def reference(make_env, policy, *, num_envs, steps, batches=1, seed=0, **options):
    """Returns `[num_envs, steps * batches]` rows, and the episodes that ended in them."""
    rows, episodes = [], []
    for index in range(num_envs):
        rows.append(
            _one_env(make_env(), policy, index, num_envs, steps, batches, seed, episodes, **options)
        )
        seed = next_seed(seed)
    return torch.stack(rows), episodes


def _stored(value):
    tensor = torch.tensor(np.array(value))
    return tensor.float() if tensor.dtype is torch.float64 else tensor


def _flags(terminated, truncated):
    flags = {"terminated": terminated, "truncated": truncated, "done": terminated or truncated}
    return {name: torch.tensor([bool(value)]) for name, value in flags.items()}


def _one_env(
    env,
    policy,
    index,
    num_envs,
    steps,
    batches,
    seed,
    episodes,
    max_frames_per_traj=None,
    reset_at_each_iter=False,
    set_truncated=False,
):
    rows, rewards, traj_id = [], [], index
    observation, _ = env.reset(seed=seed)
    for step in range(steps * batches):
        seen = _stored(observation)
        with torch.no_grad():
            action = policy(seen[None].clone())[0]
        given = action.numpy().astype(env.action_space.dtype)
        if hasattr(env.action_space, "low"):
            given = np.clip(given, env.action_space.low, env.action_space.high)
        observation, reward, terminated, truncated, _ = env.step(given[()])
        rewards.append(float(np.float32(reward)))
        at_edge = (step + 1) % steps == 0
        truncated = (
            truncated or len(rewards) == max_frames_per_traj or (at_edge and reset_at_each_iter)
        )
        after = {
            "observation": _stored(observation),
            "reward": torch.tensor([rewards[-1]]),
            **_flags(terminated, truncated or (at_edge and set_truncated)),
        }
        row = {"observation": seen, "action": action, "next": after, **_flags(False, False)}
        rows.append(TensorDict({**row, "collector": {"traj_ids": torch.tensor(traj_id)}}))
        if terminated or truncated:
            episodes.append((sum(rewards), len(rewards), index, traj_id))
            rewards, traj_id = [], traj_id + num_envs
            observation, _ = env.reset()
    env.close()
    return torch.stack(rows)
