"""When workers are asked for rollouts: all at once on demand, or each one batch ahead."""

from __future__ import annotations

import math

from rollstream.collectors.fleet import Fleet
from rollstream.collectors.progress import Progress
from rollstream.collectors.rollout import preempts
from rollstream.collectors.source import Part


class LockstepFleet(Fleet):
    """Every worker contributes to every batch, and is idle between batches."""

    def collect(self, progress: Progress) -> list[Part]:
        self.compile()
        workers = range(len(self.descriptions))
        quorum = len(workers)
        if preempts(self._settings):
            # Rounded first, or 0.7 of 10 workers would be 8.
            quorum = math.ceil(round((self._settings["preemptive_threshold"] or 0) * quorum, 9))
        for worker in workers:
            self.pool.workers[worker].hurry(quorum == 0)
            self.issue(worker, progress.warming_up())

        def all_done() -> bool:
            done = sum(task.request.done for task in self.tasks.values())
            if quorum <= done < len(workers):
                for process in self.pool.workers:
                    process.hurry(True)
            return done == len(workers)

        self.wait(all_done, self._settings["max_idle_count"])
        return [self.take(worker) for worker in workers]


class AheadFleet(Fleet):
    """A batch is one worker's rollout, and that worker starts its next before the user gets it."""

    def collect(self, progress: Progress) -> list[Part]:
        self.compile()
        self.collect_ahead(progress)
        self.wait(lambda: self._ready() is not None, self._settings["max_idle_count"])
        worker = self._ready()
        assert worker is not None
        return [self.take(worker)]

    def _ready(self) -> int | None:
        """The longest-standing finished task, so no worker starves. Warm-up batches go first."""
        warming_up = any(task.random for task in self.tasks.values())
        for worker, task in self.tasks.items():
            if task.request.done and task.random == warming_up:
                return worker
        return None

    def collect_ahead(self, progress: Progress) -> None:
        for worker in range(len(self.descriptions)):
            if worker not in self.tasks and progress.wants(len(self.tasks)):
                self.issue(worker, progress.warming_up(len(self.tasks)))
