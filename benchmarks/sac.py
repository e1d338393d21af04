"""SAC's updates a second beside Stable-Baselines3's, with equal networks, batch size and threads.

Run as `python -m benchmarks.sac`. The two take turns in one process. An update is a sample from the
buffer, a step of the critics, the actor and the temperature, and a step of the target networks.
"""

import json
import statistics
import time

import torch
from stable_baselines3 import SAC

from rollstream.training import SACTrainer

ENV, BATCH_SIZE, WARM_UP_FRAMES = "Pendulum-v1", 256, 1000
ROUNDS, UPDATES = 60, 10
HIDDEN_SIZES = ([256, 256], [64, 64])


def compare(hidden_sizes):
    theirs = SAC(
        "MlpPolicy",
        ENV,
        learning_rate=1e-3,
        batch_size=BATCH_SIZE,
        learning_starts=WARM_UP_FRAMES,
        policy_kwargs={"net_arch": hidden_sizes},
        seed=0,
        device="cpu",
    ).learn(WARM_UP_FRAMES)
    ours = SACTrainer(
        ENV,
        total_frames=WARM_UP_FRAMES + ROUNDS * UPDATES,
        init_random_frames=WARM_UP_FRAMES,
        frames_per_batch=UPDATES,
        batch_size=BATCH_SIZE,
        hidden_sizes=hidden_sizes,
        seed=0,
        eval_episodes=0,
        progress_bar=False,
    )
    rounds = []

    def their_turn():
        began = time.perf_counter()
        theirs.train(UPDATES, BATCH_SIZE)
        rounds.append([began, time.perf_counter()])

    def end_our_turn():
        if rounds:
            rounds[-1].append(time.perf_counter())

    ours.register_op("pre_optim_steps", their_turn)
    ours.register_op("post_steps", end_our_turn, priority=-1)
    ours.train()
    their_rates = [UPDATES / (middle - began) for began, middle, _ in rounds[1:]]
    our_rates = [UPDATES / (ended - middle) for _, middle, ended in rounds[1:]]
    ratios = [a / b for a, b in zip(our_rates, their_rates, strict=True)]
    return {
        "hidden_sizes": hidden_sizes,
        "updates_per_second": round(statistics.median(our_rates)),
        "stable_baselines": round(statistics.median(their_rates)),
        "ratio": round(statistics.median(ratios), 2),
        "ratio_quartiles": [round(each, 2) for each in statistics.quantiles(ratios)[::2]],
    }


def main():
    torch.set_num_threads(1)
    for hidden_sizes in HIDDEN_SIZES:
        print(json.dumps(compare(hidden_sizes)), flush=True)


if __name__ == "__main__":
    main()
