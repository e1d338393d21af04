"""A hand-written loop on PufferLib 3.0's vectoriser. `make bench-peers` installs it."""

import os
import sys
import tempfile
from functools import cache, partial

import gymnasium

from benchmarks.factories import WORKERS
from benchmarks.peers import HandLoop
from benchmarks.rounds import resumed


@cache
def import_pufferlib():
    """It imports `gym` only for its spaces, and leaves a link in the current folder."""
    folder, sys.modules["gym"] = os.getcwd(), gymnasium
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        try:
            import pufferlib.vector
        finally:
            os.chdir(folder)
            del sys.modules["gym"]
    return pufferlib


class NoInfos(gymnasium.Wrapper):
    """PufferLib sends any info through a pipe, so its own envs give none at most steps."""

    def step(self, action):
        return *self.env.step(action)[:4], {}


def emulated(make_env, buf=None, seed=0):
    return import_pufferlib().emulation.GymnasiumPufferEnv(NoInfos(make_env()), buf=buf, seed=seed)


class PufferLib(HandLoop):
    """Its step after an episode's end only resets the env, and counts as a frame.

    Args:
        workers: With 0, its `Serial` backend steps the envs in this process.
        batch_size: How many envs the policy serves at a time.
        first_ready: Serve whichever workers are ready, and not each block of workers in its turn.
    """

    def __init__(self, case, num_envs, workers, batch_size, first_ready=False):
        vector = import_pufferlib().vector
        # Not `vector.make`, which refuses `sync_traj`.
        arguments = [partial(emulated, case.make_env)] * num_envs, [[]] * num_envs, [{}] * num_envs
        if workers:
            order = dict(zero_copy=not first_ready, sync_traj=not first_ready)
            envs = vector.Multiprocessing(
                *arguments, num_envs, workers, batch_size, overwork=True, **order
            )
        else:
            envs = vector.Serial(*arguments, num_envs)
        self.processes = envs.processes if workers else []
        self.pids, self.envs = [process.pid for process in self.processes], envs
        try:
            # Its workers spin, so they leave no core for a second thread.
            super().__init__(envs, case, threads=(1,) if workers else (1, WORKERS))
            self.turn(0)
        except BaseException:
            self.close()
            raise

    def reset(self):
        self.envs.async_reset(0)
        return self.envs.recv()[0]

    def step(self, action):
        return self.envs.step(action.astype("int32") if action.dtype.kind == "i" else action)

    def turn(self, seconds):
        with resumed(self.pids):
            super().turn(0)  # a worker that was stopped first sleeps for 10 ms
            return super().turn(seconds)

    def close(self):
        self.envs.close()
        for process in self.processes:
            process.kill()
            process.join()
