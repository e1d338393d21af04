"""Whether PPO and SAC learn with their default settings, and how soon beside Stable-Baselines3.

Run as `python -m benchmarks.learning [NAME ...]`. It rewrites its part of docs/learning.json, and
draws docs/learning.png.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure

from rollstream import evaluate
from rollstream.training import PPOTrainer, SACTrainer

DOCS = Path(__file__).parent.parent / "docs"
SEEDS = (0, 1, 2)
WORKERS = 2  # with the seed, this decides a PPO run bit for bit
#: The trainer, the env, the frames, the seeds, and the return to compare with.
CURVES = {
    "cartpole": (PPOTrainer, "CartPole-v1", 150_000, SEEDS, 475),
    "acrobot": (PPOTrainer, "Acrobot-v1", 300_000, SEEDS, -100),
    "pendulum": (SACTrainer, "Pendulum-v1", 20_000, SEEDS, -200),
    "half_cheetah": (PPOTrainer, "HalfCheetah-v5", 1_000_000, (0,), 1443),
}
POINTS = 20


def curve(kind, env, frames, seed):
    trainer = kind(
        env,
        total_frames=frames,
        seed=seed,
        eval_interval=frames // POINTS,
        progress_bar=False,
        collector_options={"num_workers": WORKERS} if kind is PPOTrainer else None,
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
    figure = Figure(figsize=(12, 3), layout="constrained")
    for axes, (name, (kind, env, _, _, mark)) in zip(
        figure.subplots(1, len(CURVES)), CURVES.items(), strict=True
    ):
        for run in results.get(name, ()):
            frames, returns = zip(*run["points"], strict=True)
            axes.plot([count / 1000 for count in frames], returns)
        axes.axhline(mark, color="grey", linestyle="--")
        axes.set(title=f"{kind.__name__[:3]} on {env}", xlabel="thousand frames")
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
            kind, env, frames, seeds, _ = CURVES[name]
            results[name] = [curve(kind, env, frames, seed) for seed in seeds]
        print(name, json.dumps(results[name]), flush=True)
        path.write_text(json.dumps(results) + "\n")
    draw(results)


if __name__ == "__main__":
    main(sys.argv[1:])
