"""Races within a time limit, in which one contender's failure leaves the others running."""

import os
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from rollstream.cli.bench.race import summarise

FEWEST_ROUNDS = 3
#: The names of all that has failed, for the exit status.
failures = []


def note(text):
    print(text, file=sys.stderr, flush=True)


def _time_out(*_):
    raise TimeoutError("It took too long.")


@contextmanager
def surviving(name, seconds):
    """Reports an error or a hang in the block, and goes on after it."""
    signal.signal(signal.SIGALRM, _time_out)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except Exception:
        failures.append(name)
        note(f"{name} FAILED:\n{traceback.format_exc(limit=-6)}")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def resumed(pids):
    """Runs a peer's processes for one turn. They spin or poll, so they are stopped otherwise."""

    def send(number):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    send(signal.SIGCONT)
    try:
        yield
    finally:
        send(signal.SIGSTOP)


def deadlines(weights, seconds):
    """When each section must end, counted from this process's start. Spare time carries over."""
    deadline = time.monotonic() - (time.time() - psutil.Process().create_time())
    total, ends = sum(weights.values()), {}
    for name, weight in weights.items():
        ends[name] = deadline = deadline + seconds * weight / total
    return ends


class Race:
    """Contenders that stay alive, and take turns.

    Args:
        patience: The seconds that a contender may take to start, or for one turn.

    Attributes:
        rates: Each contender's frames a second in each round. One that failed is left out.
        steal: The percentage of CPU time that the host took during the rounds.
    """

    def __init__(self, title, patience=120):
        self.title, self.patience = title, patience
        self.contenders, self.rates, self.steal = {}, {}, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.contenders)):
            self._close(name)

    def _close(self, name):
        with surviving(f"{self.title}: closing {name}", self.patience):
            self.contenders.pop(name).close()

    def start(self, builders):
        for name, build in builders.items():
            started = time.monotonic()
            with surviving(f"{self.title}: {name}", self.patience):
                self.contenders[name] = build()
                note(f"{self.title}: {name} started, {time.monotonic() - started:.1f} s")

    def start_together(self, builders):
        """For many cores, since CUDA and the compilers each take seconds on one."""
        threads = ThreadPoolExecutor(max(1, len(builders)))
        self.start({name: threads.submit(build).result for name, build in builders.items()})
        threads.shutdown(wait=False)

    def run(self, turn, rounds, deadline):
        """One round to warm up, and then `rounds` more, or as many as end by the deadline."""
        rates, order = {name: [] for name in self.contenders}, list(self.contenders)
        psutil.cpu_times_percent()
        for done in range(rounds + 1):
            started = time.monotonic()
            for name in list(order):
                with surviving(f"{self.title}: {name}", self.patience):
                    rates[name].append(self.contenders[name].turn(turn if done else 0))
                if len(rates[name]) == done:
                    order.remove(name)
                    del rates[name]
                    self._close(name)
            order.reverse()  # so that a steady drift favours nobody
            if done >= FEWEST_ROUNDS and 2 * time.monotonic() - started > deadline:
                break
        self.steal = getattr(psutil.cpu_times_percent(), "steal", 0.0)
        self.rates = {name: each[1:] for name, each in rates.items()}
        note(f"{self.title}: {done} rounds, steal time {self.steal}%")

    def ratios(self, pairs):
        """Prints and returns a row for each `label: (contender, baseline)` of which both ran."""
        rows = []
        for label, (name, baseline) in pairs.items():
            if name in self.rates and baseline in self.rates:
                row = summarise(label, self.rates[name], self.rates[baseline])
                rows.append({**row, "rounds": len(self.rates[name]), "steal": self.steal})
                share = "{:.2f} ({:.2f} to {:.2f})".format(row["share"], *row["share_quartiles"])
                speed = f"{row['frames_per_second']:,.0f} frames/s"
                print(f"| {self.title} | {label} | {share} | {speed} |", flush=True)
        return rows
