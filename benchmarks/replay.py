"""Replay buffers against TorchRL's, and the memory that a row of Pong takes.

Run as `python -m benchmarks.replay [NAME ...]`. A `speedup` above 1 means that ours takes less
time. Times are CPU times, on one thread. The first run may spend a minute or two compiling
TorchRL's sum tree.
"""

import itertools
import json
import logging
import statistics
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from tensordict import TensorDict
from torch.utils.cpp_extension import load_inline
from torchrl import data as torchrl
from torchrl.data.replay_buffers.samplers import prioritized as torchrl_sampler
from torchrl.envs import CatFrames, MultiStepTransform

from benchmarks.costs import interleaved, ratio
from rollstream import SyncDataCollector, replay

ROWS = 1_000_000
SIZES = (1, 256, 4096)
ROUNDS, CALLS, TURN_SECONDS = 9, 20, 0.015
PRIORITIES = {"alpha": 0.6, "beta": 0.4}
EPISODE, IDS = 1000, ("collector", "traj_ids")


def provide_torchrls_trees():
    """Its wheel's C++ part loads under only one version of torch, but the source comes with it."""
    if torchrl_sampler.SumSegmentTreeFp32 is not None:
        return
    kinds, widths = ("Sum", "Min"), {"Fp32": "float", "Fp64": "double"}
    bindings = "".join(
        f'torchrl::Define{kind}SegmentTree<{c_type}>("{width}", m);'
        for kind in kinds
        for width, c_type in widths.items()
    )
    trees = load_inline(
        "torchrl_trees",
        f'#include "segment_tree.h"\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{{bindings}}}',
        extra_include_paths=[str(Path(torchrl.__file__).parents[1] / "csrc")],
        extra_cflags=["-O3"],
    )
    for name in (f"{kind}SegmentTree{width}" for kind in kinds for width in widths):
        setattr(torchrl_sampler, name, getattr(trees, name))


def transitions(count, frames=None):
    """As a collector's rows for HalfCheetah, or for these consecutive frames."""
    frames = torch.randn(count + 1, 17) if frames is None else frames
    flags = {
        name: torch.zeros(count, 1, dtype=torch.bool)
        for name in ("done", "terminated", "truncated")
    }
    entries = {
        "observation": frames[:-1],
        "action": torch.randn(count, 6),
        "collector": {"traj_ids": torch.arange(count)},
        "next": {"observation": frames[1:], "reward": torch.randn(count, 1), **flags},
    }
    return TensorDict({**entries, **flags}, count).clone()


def buffer_of(library, rows=ROWS, storage="LazyTensorStorage", prioritized=False, **options):
    options["storage"] = getattr(library, storage)(rows)
    if not prioritized:
        return library.TensorDictReplayBuffer(**options)
    provide_torchrls_trees()
    return library.TensorDictPrioritizedReplayBuffer(**PRIORITIES, **options)


def full_buffer(library, storage, prioritized):
    buffer = buffer_of(library, ROWS, storage, prioritized)
    batch = transitions(ROWS // 10)
    for _ in range(10):
        buffer.extend(batch.copy())
    if prioritized:
        buffer.update_priority(torch.arange(ROWS), torch.rand(ROWS))
    return buffer


def microseconds(function, make_argument):
    """The mean of up to `CALLS` calls, or of fewer if they are slow."""
    times = []
    while len(times) < CALLS and sum(times) < TURN_SECONDS:
        argument, started = make_argument(), time.process_time()
        function(argument)
        times.append(time.process_time() - started)
    return statistics.mean(times) * 1e6


def with_errors(buffer, size):
    return buffer.sample(size).set("td_error", torch.rand(size))


def timer(buffer, operation, size):
    make_argument = {
        "extend": transitions(size).copy,  # TorchRL writes a key into what it is given
        "sample": lambda: size,
        "update_tensordict_priority": partial(with_errors, buffer, size),
    }[operation]
    return partial(microseconds, getattr(buffer, operation), make_argument)


def compared(timers, **labels):
    runs = interleaved(timers, ROUNDS)
    return {
        **labels,
        "microseconds": round(statistics.median(runs["ours"])),
        "torchrl_microseconds": round(statistics.median(runs["torchrl"])),
        "speedup": round(ratio(runs["torchrl"], runs["ours"]), 2),
    }


def single_steps():
    libraries, storages = {"ours": replay, "torchrl": torchrl}, ("Tensor", "Memmap")
    for kind, prioritized in itertools.product(storages, (False, True)):
        labels = {"storage": f"Lazy{kind}Storage", "prioritized": prioritized}
        buffers = {name: full_buffer(each, **labels) for name, each in libraries.items()}
        for operation in ["sample", "extend", *["update_tensordict_priority"] * prioritized]:
            for size in SIZES:
                timers = {name: timer(buffer, operation, size) for name, buffer in buffers.items()}
                yield compared(timers, **labels, operation=operation, rows=size)


class Stream:
    """One env's steps, in episodes of `EPISODE`. TorchRL's samplers need them side by side."""

    def __init__(self, observations):
        self.observations, self.taken = observations, 0

    def take(self, count):
        steps = torch.arange(self.taken, self.taken + count + 1)
        self.taken += count
        batch = transitions(count, self.observations(steps))
        batch[IDS] = steps[:-1] // EPISODE
        batch["next", "done"] = batch["next", "truncated"] = steps[1:, None] % EPISODE == 0
        return batch


def states(steps):
    return steps[:, None] + torch.arange(17.0)


def filled(buffer, observations, rows=ROWS):
    stream = Stream(observations)
    for _ in range(20):
        buffer.extend(stream.take(rows // 20))
    return buffer, stream


def sampling(contenders, **labels):
    """Samples alone, and then each after an `extend` of 64 rows, whose time counts too.

    TorchRL sums rewards in `extend`, and we link a new row to its episode in the next sample.
    """

    def alone(buffer, stream, sample):
        return partial(microseconds, lambda _: sample(), lambda: None)

    def after_extend(buffer, stream, sample):
        return partial(
            microseconds, lambda b: (buffer.extend(b), sample()), lambda: stream.take(64)
        )

    for make_timer in (alone, after_extend):
        timers = {name: make_timer(*each) for name, each in contenders.items()}
        yield compared(timers, **labels, when=make_timer.__name__)


def n_step():
    for prioritized in (False, True):
        ours = buffer_of(replay, prioritized=prioritized, n_step=3, gamma=0.99)
        theirs = buffer_of(torchrl, prioritized=prioritized, transform=MultiStepTransform(3, 0.99))
        buffers = {"ours": filled(ours, states), "torchrl": filled(theirs, states)}
        for size in SIZES:
            contenders = {k: (*each, partial(each[0].sample, size)) for k, each in buffers.items()}
            yield from sampling(contenders, feature="n_step", prioritized=prioritized, rows=size)


def slices(rows=100_000):
    """Fewer rows favour TorchRL, which searches the buffer for episodes after each `extend`."""
    provide_torchrls_trees()
    samplers = {
        False: torchrl.SliceSampler,
        True: partial(torchrl.PrioritizedSliceSampler, rows, **PRIORITIES),
    }
    for prioritized, make_sampler in samplers.items():
        ours = filled(buffer_of(replay, rows, prioritized=prioritized), states, rows)
        for count, length in ((16, 64), (256, 8)):
            sampler = make_sampler(slice_len=length, traj_key=IDS, cache_values=True)
            theirs = filled(buffer_of(torchrl, rows, sampler=sampler), states, rows)
            contenders = {
                "ours": (*ours, partial(ours[0].sample_slices, count, length)),
                "torchrl": (*theirs, partial(theirs[0].sample, count * length)),
            }
            labels = dict(prioritized=prioritized, count=count, length=length)
            yield from sampling(contenders, feature="slices", **labels)


def frame_stack(rows=10_000):
    """Stacks of four 84x84 frames. TorchRL stores them whole, or stacks frames in `sample`."""
    film = torch.randint(256, (1009, 84, 84), dtype=torch.uint8)

    def frames(depth, steps):
        return film[(steps[:, None] + torch.arange(depth)) % len(film)]

    def contender(filled_buffer, size):
        return *filled_buffer, partial(filled_buffer[0].sample, size)

    ours = filled(buffer_of(replay, rows, frame_stack=4), partial(frames, 4), rows)
    whole = filled(buffer_of(torchrl, rows), partial(frames, 4), rows)
    stacker = CatFrames(4, dim=-3, in_keys=["observation"], out_keys=["stack"], reset_key="_reset")
    transform, sampler = stacker.make_rb_transform_and_sampler(32, traj_key=IDS, cache_values=True)
    storage = torchrl.LazyTensorStorage(rows)  # its TensorDict buffer refuses this transform
    stacking = torchrl.ReplayBuffer(storage=storage, transform=transform, sampler=sampler)
    stacking = filled(stacking, partial(frames, 1), rows)
    assert stacking[0].sample(32)["next", "stack"].shape == (32, 4, 84, 84)
    for peer, theirs, size in [
        ("CatFrames", stacking, 32),
        ("whole stacks", whole, 32),
        ("whole stacks", whole, 256),
    ]:
        contenders = {"ours": contender(ours, size), "torchrl": contender(theirs, size)}
        yield from sampling(contenders, feature="frame_stack", peer=peer, rows=size)


def make_pong():
    env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    return FrameStackObservation(AtariPreprocessing(env), 4)


def pong(rows=8192):
    """All that a full buffer has allocated, for each row, after random play in four envs."""
    options = dict(num_envs=4, frames_per_batch=128, total_frames=rows * 3 // 2, seed=0)
    with SyncDataCollector(make_pong, **options) as collector:
        batches = [batch.reshape(-1) for batch in collector]
    for packing in ({}, {"compact_keys": ["observation"]}, {"frame_stack": 4}):
        tracemalloc.start()
        buffer = buffer_of(replay, rows, n_step=3, **packing)
        for batch in batches:
            buffer.extend(batch)
        buffer.sample(1)  # which links the rows
        allocated = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        yield {**packing, "bytes_a_row": round(allocated / rows)}


def main(names):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    cases = {case.__name__: case for case in (single_steps, n_step, slices, frame_stack, pong)}
    for name in names or cases:
        for result in cases[name]():
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
