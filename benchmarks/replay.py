"""Replay buffers of a million rows against TorchRL's, and what `compact_keys` saves and costs.

Run as `python -m benchmarks.replay`. A `speedup` above 1 means that ours takes less time. Times
are CPU times, on one thread. The first run may spend a minute or two compiling TorchRL's sum tree.
"""

import json
import logging
import statistics
import time
import tracemalloc
from functools import partial
from pathlib import Path

import torch
from tensordict import TensorDict
from torch.utils.cpp_extension import load_inline
from torchrl import data as torchrl
from torchrl.data.replay_buffers.samplers import prioritized as torchrl_sampler

from benchmarks.costs import interleaved, ratio
from rollstream import replay

ROWS = 1_000_000
SIZES = (1, 256, 4096)
ROUNDS, CALLS = 9, 20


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


def full_buffer(library, storage, prioritized):
    storage = getattr(library, storage)(ROWS)
    if prioritized:
        buffer = library.TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage)
    else:
        buffer = library.TensorDictReplayBuffer(storage=storage)
    batch = transitions(ROWS // 10)
    for _ in range(10):
        buffer.extend(batch.copy())
    if prioritized:
        buffer.update_priority(torch.arange(ROWS), torch.rand(ROWS))
    return buffer


def microseconds(function, make_argument):
    arguments = [make_argument() for _ in range(CALLS)]
    started = time.process_time()
    for argument in arguments:
        function(argument)
    return (time.process_time() - started) / CALLS * 1e6


def with_errors(buffer, size):
    return buffer.sample(size).set("td_error", torch.rand(size))


def timer(buffer, operation, size):
    make_argument = {
        "extend": transitions(size).copy,  # TorchRL writes a key into what it is given
        "sample": lambda: size,
        "update_tensordict_priority": partial(with_errors, buffer, size),
    }[operation]
    return partial(microseconds, getattr(buffer, operation), make_argument)


def against_torchrl(storage, prioritized):
    libraries = {"ours": replay, "torchrl": torchrl}
    buffers = {name: full_buffer(each, storage, prioritized) for name, each in libraries.items()}
    for operation in ["sample", "extend", *["update_tensordict_priority"] * prioritized]:
        for size in SIZES:
            timers = {name: timer(buffer, operation, size) for name, buffer in buffers.items()}
            runs = interleaved(timers, ROUNDS)
            yield {
                "storage": storage,
                "prioritized": prioritized,
                "operation": operation,
                "rows": size,
                "microseconds": round(statistics.median(runs["ours"])),
                "torchrl_microseconds": round(statistics.median(runs["torchrl"])),
                "speedup": round(ratio(runs["torchrl"], runs["ours"]), 2),
            }


def pixels(capacity=8192, episode=256):
    """Atari's stacks of four frames."""
    frames = torch.randint(256, (episode + 1, 4, 84, 84), dtype=torch.uint8)
    batch, buffers, memory = transitions(episode, frames), {}, {}
    for name, keys in {"plain": None, "compact": ["observation"]}.items():
        tracemalloc.start()
        storage = replay.LazyTensorStorage(capacity)
        buffers[name] = replay.TensorDictReplayBuffer(storage=storage, compact_keys=keys)
        for _ in range(2 * capacity // episode):
            buffers[name].extend(batch)
        memory[name] = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    result = {"compact_memory_share": round(memory["compact"] / memory["plain"], 3)}
    for operation, make_argument in {"extend": lambda: batch, "sample": lambda: 32}.items():
        timers = {
            name: partial(microseconds, getattr(buffer, operation), make_argument)
            for name, buffer in buffers.items()
        }
        runs = interleaved(timers, ROUNDS)
        result[f"compact_{operation}_time_share"] = round(ratio(runs["compact"], runs["plain"]), 2)
    return result


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    provide_torchrls_trees()
    for storage in ("LazyTensorStorage", "LazyMemmapStorage"):
        for prioritized in (False, True):
            for result in against_torchrl(storage, prioritized):
                print(json.dumps(result), flush=True)
    print(json.dumps(pixels()))


if __name__ == "__main__":
    main()
