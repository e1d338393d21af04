"""The envs' own speed: random actions on every core, with no policy and nothing stored."""

from itertools import cycle

from rollstream.cli.bench.contenders import plain_rate
from rollstream.workers.pool import Pool


class Stepper:
    def __init__(self, heartbeat):
        self.envs = []

    def build(self, make_env, count):
        self.envs = [make_env() for _ in range(count)]
        for env in self.envs:
            env.reset()
        self.actions = cycle([self.envs[0].action_space.sample() for _ in range(1009)])

    def step(self):
        for env, action in zip(self.envs, self.actions, strict=False):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(self.envs)

    def run(self, seconds):
        return plain_rate(self.step, seconds)

    def close(self):
        for env in self.envs:
            env.close()


class EnvsAlone:
    def __init__(self, make_env, workers, envs_per_worker):
        self.pool, self.workers = Pool(None, None, [__name__]), range(workers)
        for worker in self.workers:
            self.pool.start(worker, Stepper)
        self.call("build", make_env, envs_per_worker)

    def call(self, *request):
        return self.pool.gather([self.pool.submit(worker, *request) for worker in self.workers])

    def turn(self, seconds):
        return sum(self.call("run", seconds))

    def close(self):
        self.pool.close()
