"""Times contenders in turn, each in a process of its own.

Separate processes keep one contender's allocator and thread settings from helping another, and
taking turns spreads the machine's slow moments over all of them.
"""

import multiprocessing
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path

# Builds a contender, and returns the function to time.
Setup = Callable[[], Callable[[], object]]


def _serve(setup: Setup, pipe: Connection) -> None:
    work = setup()
    while repeats := pipe.recv():
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        pipe.send((time.perf_counter() - began) / repeats)


def take_turns(
    contenders: Mapping[str, Setup], rounds: int, repeats: int, warmup: int
) -> dict[str, list[float]]:
    """Each contender's mean seconds for a call, in each round."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name, setup in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(setup, theirs)))
        processes[-1].start()
        theirs.close()
        pipes[name].send(warmup)
        pipes[name].recv()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            time.sleep(0.05)  # The previous contender's threads spin for a moment.
            pipe.send(repeats)
            seconds[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(0)
        process.join()
    return seconds


def turns_together(
    contenders: Mapping[str, Callable[[], object]], rounds: int, repeats: int
) -> dict[str, list[float]]:
    """As `take_turns`, for contenders that share the ranks of one process group."""
    import torch.distributed as dist

    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders.items():
            dist.barrier()
            began = time.perf_counter()
            for _ in range(repeats):
                work()
            dist.barrier()
            seconds[name].append((time.perf_counter() - began) / repeats)
    return {name: times[1:] for name, times in seconds.items()}


def speedup(ours: list[float], theirs: list[float]) -> str:
    """The median of the rounds' ratios, with the lowest and the highest."""
    ratios = [slow / fast for fast, slow in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def describe_machine(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores; {versions}"
