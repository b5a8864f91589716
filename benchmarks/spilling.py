"""A table with a tenth of its rows in memory, against the same table held whole.

First its speed on the ids of table.py, in batches that never repeat. Then the peak memory of the
commands that train, export and score a ctr model with such a table.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import torch
from ctr import HIDDEN
from harness import describe_machine, speedup, take_turns
from table import DIM, SHAPE, filled_table, row_numbers, scattered

from shoal import sparse
from shoal.devices.host import keep_freed_memory

WARMUP, REPEATS = 60, 15
ROW_BYTES = 2 * 4 * DIM  # With Adagrad's state.


def step_of(
    rows: int, steps: int, share: float | None, servers: int, model: bool
) -> Callable[[], object]:
    keep_freed_memory()
    batches = map(scattered, row_numbers(rows, steps))
    table = filled_table(rows, servers, share and share * rows * ROW_BYTES / 2**20)
    network = torch.nn.Sequential(sparse.Embedding(table), torch.nn.Flatten())
    for sizes in zip((SHAPE[1] * DIM, *HIDDEN), (*HIDDEN, 1), strict=True):
        network.extend([torch.nn.Linear(*sizes), torch.nn.ReLU()])
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    grads, labels = torch.randn(*SHAPE, DIM), torch.rand(SHAPE[0], 1).round()

    def pull_and_push() -> None:
        table.pull(ids := next(batches))
        table.push(ids, grads)

    def train() -> None:
        optimizer.zero_grad()
        logits = network[:-1](next(batches))
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
        sparse.step(network)

    return train if model else pull_and_push


def peak_mib(arguments: str) -> float:
    command = [sys.executable, "-m", "shoal", *arguments.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"shoal {arguments} has failed.")
    return usage.ru_maxrss / 1024


def command_peaks(folder: Path, rows: int) -> None:
    """Every row of the log has ten new ids."""
    ids, memory_mb = np.arange(rows).reshape(-1, 10), max(1, rows * 65 * 8 // 10 >> 20)
    log = pandas.DataFrame(ids).add_prefix("c").assign(label=ids[:, 0] // 10 % 2)
    log.to_parquet(data := folder / "log.parquet", row_group_size=10_000)
    os.environ["SHOAL_CACHE"] = str(folder)
    print(f"| Peak (MiB) | train | export | predict |\n{'|---' * 4}|")
    for name, option in (("whole", ""), ("spilling", f"--table.memory-mb {memory_mb}")):
        run = folder / name
        peaks = (
            peak_mib(f"train ctr --data {data} --batch 2048 --table.dim 64 {option} --out {run}"),
            peak_mib(f"export {run} --out {run}-export"),
            peak_mib(f"predict {run} --data {data} --out {run}.parquet"),
        )
        print(f"| {name} | {' | '.join(f'{peak:,.0f}' for peak in peaks)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(describe_machine("torch", "numba"))
    with tempfile.TemporaryDirectory() as folder:
        command_peaks(Path(folder), options.rows // 4)
    print(f"| Work | Whole (ms) | A tenth in memory (ms) | Speed |\n{'|---' * 4}|", flush=True)
    works = {"training an MLP": (0, True), "the same on a server": (1, True)}
    for work, how in {**works, "pull and push alone": (0, False)}.items():
        step = partial(step_of, options.rows, WARMUP + REPEATS * options.rounds)
        contenders = {"whole": partial(step, None, *how), "tenth": partial(step, 0.1, *how)}
        seconds = take_turns(contenders, options.rounds, REPEATS, WARMUP)
        cells = " | ".join(f"{1000 * statistics.median(each):.1f}" for each in seconds.values())
        print(f"| {work} | {cells} | {speedup(seconds['tenth'], seconds['whole'])} |", flush=True)


if __name__ == "__main__":
    main()
