"""Whether the trainers learn with their default settings, and how soon beside Stable-Baselines3.

Run as `python -m benchmarks.learning [NAME ...]`. It rewrites its part of docs/learning.json, and
draws docs/learning.png.
"""

import json
import statistics
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

import gymnasium
import torch
from matplotlib.figure import Figure

from rollstream import evaluate
from rollstream.training import DQNTrainer, PPOTrainer, SACTrainer

DOCS = Path(__file__).parent.parent / "docs"
SEEDS = (0, 1, 2)
WORKERS = 2  # with the seed, this decides a PPO run bit for bit


def cartpole_without_velocities():
    """Only a policy that remembers can tell which way the pole is falling."""
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[::2], space)


#: `target` is the return to compare with. Curves of the same trainer and env share a panel.
Curve = namedtuple("Curve", "kind env frames seeds target recurrent", defaults=[None])
CURVES = {
    "cartpole": (PPOTrainer, "CartPole-v1", 150_000, SEEDS, 475),
    "acrobot": (PPOTrainer, "Acrobot-v1", 300_000, SEEDS, -100),
    "pendulum": (SACTrainer, "Pendulum-v1", 20_000, SEEDS, -200),
    "dqn_cartpole": (DQNTrainer, "CartPole-v1", 50_000, SEEDS, 400),
    "half_cheetah": (PPOTrainer, "HalfCheetah-v5", 1_000_000, (0,), 1443),
    "taxi": (PPOTrainer, "Taxi-v4", 100_000, SEEDS, 0),
    "no_velocities_lstm": (PPOTrainer, cartpole_without_velocities, 100_000, SEEDS, 475, "lstm"),
    "no_velocities": (PPOTrainer, cartpole_without_velocities, 100_000, SEEDS, 475),
}
POINTS = 20


def curve(kind, env, frames, seed, recurrent=None):
    trainer = kind(
        env,
        total_frames=frames,
        seed=seed,
        eval_interval=frames // POINTS,
        progress_bar=False,
        collector_options={"num_workers": WORKERS} if kind is PPOTrainer else None,
        **({"recurrent": recurrent} if recurrent else {}),
    )
    points = []

    def note():
        if trainer.collected_frames * POINTS // frames > len(points):
            points.append((trainer.collected_frames, round(trainer.latest_return, 1)))

    trainer.register_op("post_steps_log", lambda batch: note(), priority=1)
    trainer.train()
    unseen = evaluate(env, trainer.policy, episodes=100, num_envs=20, seed=1000 + seed)
    return {
        "seed": seed,
        "last_training_returns": round(trainer.collector.stats()["mean_return"], 1),
        "return_on_100_new_episodes": round(unseen.mean_return, 1),
        "points": points,
    }


class Referee:
    """Evaluates either library in the same way after each update, with its clock stopped."""

    def __init__(self):
        self.began, self.result = time.perf_counter(), None

    def has_won(self, policy, frames):
        paused = time.perf_counter()
        if evaluate("CartPole-v1", policy, num_envs=10, seed=1000).mean_return >= 475:
            self.result = {"frames": frames, "seconds": round(paused - self.began, 2)}
        self.began += time.perf_counter() - paused
        return self.result is not None


def ours(seed):
    referee = Referee()
    trainer = PPOTrainer("CartPole-v1", seed=seed, progress_bar=False)
    trainer.register_op(
        "post_steps",
        lambda: referee.has_won(trainer.policy, trainer.collected_frames) and trainer.stop(),
    )
    trainer.train()
    return referee.result


def stable_baselines(seed):
    from stable_baselines3 import PPO

    referee = Referee()
    model = PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu")

    def policy(step):
        action, _ = model.predict(step["observation"].numpy(), deterministic=True)
        return step.set("action", torch.as_tensor(action))

    while model.num_timesteps < 150_000 and not referee.result:
        model.learn(model.n_steps, reset_num_timesteps=False)
        referee.has_won(policy, model.num_timesteps)
    return referee.result


def race():
    """Each run in a new process, from the constructor on, so ours pays for starting its workers."""

    def run(library, seed):
        code = f"from benchmarks.learning import *; print(json.dumps({library}({seed})))"
        command = [sys.executable, "-c", f"import torch; torch.set_num_threads(1); {code}"]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    runs = [{name: run(name, seed) for name in ("ours", "stable_baselines")} for seed in SEEDS]
    ratios = [each["ours"]["seconds"] / each["stable_baselines"]["seconds"] for each in runs]
    return {"runs": runs, "time_ratio": round(statistics.median(ratios), 2)}


def draw(results):
    figure, panels = Figure(figsize=(12, 6), layout="constrained"), {}
    curves = {name: Curve(*each) for name, each in CURVES.items() if name in results}
    for name, (kind, env, _, _, target, recurrent) in curves.items():
        if (kind, env) not in panels:
            axes = panels[kind, env] = figure.add_subplot(2, 4, len(panels) + 1)
            axes.axhline(target, color="grey", linestyle="--")
            task = env if isinstance(env, str) else "CartPole without velocities"
            axes.set_title(f"{kind.__name__[:3]} on {task}", fontsize="medium")
        axes = panels[kind, env]
        is_compared = sum(each[:2] == (kind, env) for each in curves.values()) > 1
        for index, run in enumerate(results[name]):
            frames, returns = zip(*run["points"], strict=True)
            style = ":" if is_compared and not recurrent else "-"
            label = None if index else f"{recurrent=}"
            axes.plot([x / 1000 for x in frames], returns, f"C{index}{style}", label=label)
        if is_compared:
            axes.legend(fontsize="small")
    figure.supxlabel("thousand frames", fontsize="medium")
    figure.supylabel("evaluation return", fontsize="medium")
    figure.savefig(DOCS / "learning.png", dpi=100)


def main(names):
    torch.set_num_threads(1)
    path = DOCS / "learning.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in names or [*CURVES, "race"]:
        if name == "race":
            results[name] = race()
        else:
            kind, env, frames, seeds, _, recurrent = Curve(*CURVES[name])
            results[name] = [curve(kind, env, frames, seed, recurrent) for seed in seeds]
        print(name, json.dumps(results[name]), flush=True)
        path.write_text(json.dumps(results) + "\n")
    draw(results)


if __name__ == "__main__":
    main(sys.argv[1:])
