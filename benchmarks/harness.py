"""Times contenders in turn, each in a process of its own.

Separate processes keep one contender's allocator and thread settings from helping another, and
taking turns spreads the machine's slow moments over all of them.
"""

import multiprocessing
import os
import platform
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

# Builds a contender, and returns the function to time.
Setup = Callable[[], Callable[[], object]]


class Ranks(NamedTuple):
    """A contender that is a process group, with one thread for each process."""

    setup: Setup
    size: int


def _serve(setup: Setup, pipe: Connection, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(1)
    work = setup()
    while repeats := pipe.recv():
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        pipe.send((time.perf_counter() - began) / repeats)
    pipe.send(_peak_bytes())


def _peak_bytes() -> int:
    """Linux carries ru_maxrss over from the parent process, so its own figure is read instead."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(re.findall(r"VmHWM:\s*([0-9]+)", status.read_text())[0])


def _environments(contender: Setup | Ranks, store: str) -> list[dict[str, str]]:
    if not isinstance(contender, Ranks):
        return [{}]
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(contender.size))
    shared = {**sizes, "OMP_NUM_THREADS": "1", "SHOAL_STORE": store, "GLOO_SOCKET_IFNAME": "lo"}
    return [{**shared, "RANK": str(n), "LOCAL_RANK": str(n)} for n in range(contender.size)]


def take_turns(
    contenders: Mapping[str, Setup | Ranks],
    rounds: int,
    repeats: int,
    warmup: int,
    peaks: dict[str, int] | None = None,
) -> dict[str, list[float]]:
    """Each contender's mean seconds for a call, in each round. `peaks` gets its resident bytes."""
    context = multiprocessing.get_context("spawn")
    pipes: dict[str, list[Connection]] = {name: [] for name in contenders}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}

    def call(name: str, times: int) -> Any:
        for pipe in pipes[name]:
            pipe.send(times)
        return max([pipe.recv() for pipe in pipes[name]])

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for number, (name, contender) in enumerate(contenders.items()):
            setup = contender.setup if isinstance(contender, Ranks) else contender
            for environment in _environments(contender, f"{folder}/{number}"):
                ours, theirs = context.Pipe()
                process = context.Process(target=_serve, args=(setup, theirs, environment))
                process.start()
                stack.callback(process.kill)
                theirs.close()
                pipes[name].append(ours)
        for name in contenders:
            call(name, warmup)
        for _ in range(rounds):
            for name in contenders:
                time.sleep(0.05)  # The previous contender's threads spin for a moment.
                seconds[name].append(call(name, repeats))
        if peaks is not None:
            peaks |= {name: call(name, 0) for name in contenders}
    return seconds


def turns_together(
    contenders: Mapping[str, Callable[[], object]], rounds: int, repeats: int
) -> dict[str, list[float]]:
    """As `take_turns`, for contenders that share the ranks of one process group."""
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


def processor_seconds() -> float:
    """Return the user and system time of this process and of the children that it has reaped."""
    return sum(os.times()[:4])


def speedup(ours: list[float], theirs: list[float]) -> str:
    """The median of the rounds' ratios, with the lowest and the highest."""
    ratios = [slow / fast for fast, slow in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def describe_machine(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores; {versions}"
