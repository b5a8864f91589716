"""Table pull and push against torch's sparse EmbeddingBag with Adagrad, and a table's memory.

A batch is 4,096 x 26 ids, drawn by Zipf's law with exponent 1.05. Shoal gets them as scattered
64-bit ids; torch gets them already mapped to row numbers. All rows exist before the timing starts.
"""

import argparse
import multiprocessing
import resource
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import cycle

import numpy as np
import torch
from harness import describe_machine, speedup, take_turns

from shoal import sparse
from shoal.devices._host import keep_freed_memory

SHAPE, DIM, BATCHES = (4096, 26), 16, 40
# Never closed: a contender's servers end when its process does.
RUNNING = ExitStack()


def row_numbers(rows: int) -> list[torch.Tensor]:
    shares = np.cumsum(np.arange(1, rows + 1) ** -1.05)
    draws = np.random.default_rng(0)
    ranks = np.searchsorted(shares, draws.random((BATCHES, *SHAPE)) * shares[-1])
    return list(torch.from_numpy(draws.permutation(rows)[ranks]))


def scattered(numbers: torch.Tensor) -> torch.Tensor:
    return numbers * -0x61C8864680B583EB


def all_ids(rows: int) -> Iterator[torch.Tensor]:
    return (scattered(torch.arange(at, min(at + 100_000, rows))) for at in range(0, rows, 100_000))


def filled_table(rows: int, servers: int) -> sparse.Table:
    where = RUNNING.enter_context(sparse.Servers.local(servers)) if servers else None
    table = sparse.Table(DIM, optimizer=sparse.Adagrad(lr=0.05), name="bench", servers=where)
    for ids in all_ids(rows):
        table.pull(ids)
    return table


def shoal_step(rows: int, pooled: bool, servers: int) -> Callable[[], object]:
    keep_freed_memory()
    batches, table = cycle(map(scattered, row_numbers(rows))), filled_table(rows, servers)
    bag, grads = sparse.EmbeddingBag(table, "sum"), torch.randn(*SHAPE[: 2 - pooled], DIM)

    def step() -> None:
        ids = next(batches)
        if pooled:
            bag(ids).backward(grads)
            sparse.step(bag)
        else:
            table.pull(ids)
            table.push(ids, grads)

    return step


def torch_step(rows: int, pooled: bool) -> Callable[[], object]:
    keep_freed_memory()
    torch.sparse.check_sparse_tensor_invariants.disable()
    batches = cycle(ids if pooled else ids.view(-1, 1) for ids in row_numbers(rows))
    bag = torch.nn.EmbeddingBag(rows, DIM, mode="sum", sparse=True)
    optimizer = torch.optim.Adagrad(bag.parameters(), lr=0.05)
    grads = torch.randn(len(next(batches)), DIM)

    def step() -> None:
        optimizer.zero_grad()
        bag(next(batches)).backward(grads)
        optimizer.step()

    return step


def peak_bytes_per_row(rows: int) -> float:
    """The rise in this process's peak resident memory, so that growth's own cost counts."""
    filled_table(200_000, 0)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    filled_table(rows, 0)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / (rows - 200_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--servers", type=int, nargs="*", default=[1])
    options = parser.parse_args()
    print(describe_machine("torch", "pyarrow", "numba"))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(f"{pool.apply(peak_bytes_per_row, [options.rows]):.0f} bytes a row at the peak")
    print("| Work | Contender | Batch (ms) | Speed-up over torch |\n|---|---|---|---|")
    for work, pooled in (("a row for each id", False), ("26 ids to a bag", True)):
        contenders = {"torch": partial(torch_step, options.rows, pooled)}
        for count in (0, *options.servers):
            name = f"Shoal, {count} server{'s' * (count > 1)}" if count else "Shoal, in process"
            contenders[name] = partial(shoal_step, options.rows, pooled, count)
        seconds = take_turns(contenders, options.rounds, BATCHES, warmup=BATCHES)
        for name, times in seconds.items():
            ratio = "" if name == "torch" else speedup(times, seconds["torch"])
            print(f"| {work} | {name} | {1000 * statistics.median(times):.1f} | {ratio} |")


if __name__ == "__main__":
    main()
