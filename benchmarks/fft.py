"""A sharded 2048 x 2048 Fourier transform on 4 processes: shoal.fft against stock DTensor."""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist
from harness import describe_machine, speedup, turns_together
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shoal
from shoal.launch.processes import launch

SIZE, PROCESSES = 2048, 4
CASES = {"fft2": torch.complex64, "rfft2": torch.float32}


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that `work` has allocated for tensors at one time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(accumulate(changes))


def least_peak(work: Callable[[], object]) -> int:
    """The profiler misses a buffer's release if gloo's thread happens to hold it last."""
    return int(shoal.all_reduce(torch.tensor(min(peak_bytes(work) for _ in range(8))), "max"))


def on_each_rank(rounds: int) -> None:
    shoal.init(device="cpu", dtensor_rules=False)  # The peer is torch as it comes.
    mesh = init_device_mesh("cpu", (PROCESSES,))
    for name, dtype in CASES.items():
        x = distribute_tensor(torch.randn(SIZE, SIZE, dtype=dtype), mesh, [Shard(0)])
        works = {fft: partial(getattr(fft, name), x) for fft in (shoal.fft, torch.fft)}
        results = (work().full_tensor() / SIZE for work in works.values())
        torch.testing.assert_close(*results, atol=1e-4, rtol=0)
        ours, theirs = ((least_peak(work) + x.to_local().nbytes) / 2**20 for work in works.values())
        times = list(turns_together(works, rounds, repeats=3).values())
        if dist.get_rank() == 0:
            cells = [name, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}×"]
            cells += [f"{1000 * statistics.median(each):.0f}" for each in times]
            print("|", " | ".join([*cells, speedup(*times)]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if "RANK" in os.environ:
        return on_each_rank(options.rounds)
    print(describe_machine("torch"))
    print("| | Shoal (MiB) | Stock (MiB) | Memory | Shoal (ms) | Stock (ms) | Speed-up |")
    print("|---" * 7 + "|", flush=True)
    if failure := launch(sys.argv, PROCESSES, {"KINETO_LOG_LEVEL": "6"}):
        sys.exit(failure.message)


if __name__ == "__main__":
    main()
