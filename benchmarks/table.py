"""Table pull and push against FBGEMM and torch's sparse EmbeddingBag, and a table's memory.

A batch is 4,096 x 26 ids, drawn by Zipf's law with exponent 1.05. Shoal gets them as scattered
64-bit ids; the peers get them already mapped to row numbers. All rows exist from the start.
"""

import argparse
import multiprocessing
import os
import re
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
from shoal.devices.host import keep_freed_memory

SHAPE, DIM, BATCHES = (4096, 26), 16, 40
COMPARISONS = (
    ("in process", "FBGEMM"),
    ("in process, row-wise", "FBGEMM, row-wise"),
    ("in process", "torch"),
    ("through a server", "torch"),
    ("through a server, by sockets alone", "torch"),
)
# Never closed: a contender's servers end when its process does.
RUNNING = ExitStack()


def row_numbers(rows: int, batches: int = BATCHES) -> list[torch.Tensor]:
    shares = np.cumsum(np.arange(1, rows + 1) ** -1.05)
    draws = np.random.default_rng(0)
    ranks = np.searchsorted(shares, draws.random((batches, *SHAPE)) * shares[-1])
    return list(torch.from_numpy(draws.permutation(rows)[ranks]))


def scattered(numbers: torch.Tensor) -> torch.Tensor:
    return numbers * -0x61C8864680B583EB


def all_ids(rows: int) -> Iterator[torch.Tensor]:
    return (scattered(torch.arange(at, min(at + 100_000, rows))) for at in range(0, rows, 100_000))


def filled_table(
    rows: int, servers: int, memory_mb: float | None = None, rule: type = sparse.Adagrad
) -> sparse.Table:
    where = RUNNING.enter_context(sparse.Servers.local(servers)) if servers else None
    table = sparse.Table(
        DIM, optimizer=rule(lr=0.05), name="bench", servers=where, memory_mb=memory_mb
    )
    for ids in all_ids(rows):
        table.pull(ids)
    return table


def shoal_step(
    rows: int, pooled: bool, servers: int, shared: bool = True, rule: type = sparse.Adagrad
) -> Callable[[], object]:
    os.environ["SHOAL_SHARED_MEMORY"] = str(int(shared))
    keep_freed_memory()
    batches, table = (
        cycle(map(scattered, row_numbers(rows))),
        filled_table(rows, servers, None, rule),
    )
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


def fbgemm_step(rows: int, pooled: bool, rule: str) -> Callable[[], object]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    keep_freed_memory()
    where = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    bag = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, DIM, *where)], optimizer=fbgemm.OptimType[rule], learning_rate=0.05,
        stochastic_rounding=False, bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
    )  # fmt: skip
    batches = cycle(ids.flatten() for ids in row_numbers(rows))
    offsets = torch.arange(0, SHAPE[0] * SHAPE[1] + 1, SHAPE[1] if pooled else 1)
    grads = torch.randn(len(offsets) - 1, DIM)
    return lambda: bag(next(batches), offsets).backward(grads)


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
    parser.add_argument("--only", default="", help="a pattern for the contenders' names")
    options = parser.parse_args()
    print(describe_machine("torch", "pyarrow", "numba"))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(f"{pool.apply(peak_bytes_per_row, [options.rows]):.0f} bytes a row at the peak")
    print(f"| Work | Shoal | ms | Against | ms | Speed-up |\n{'|---' * 6}|", flush=True)
    for work, pooled in (("a row for each id", False), ("26 ids to a bag", True)):
        size = options.rows, pooled
        contenders = {
            "FBGEMM": partial(fbgemm_step, *size, "EXACT_ADAGRAD"),
            "FBGEMM, row-wise": partial(fbgemm_step, *size, "EXACT_ROWWISE_ADAGRAD"),
            "in process": partial(shoal_step, *size, 0),
            "in process, row-wise": partial(shoal_step, *size, 0, rule=sparse.RowwiseAdagrad),
            "through a server": partial(shoal_step, *size, 1),
            "torch": partial(torch_step, *size),
            "through a server, by sockets alone": partial(shoal_step, *size, 1, shared=False),
        }
        chosen = {name: each for name, each in contenders.items() if re.search(options.only, name)}
        seconds = take_turns(chosen, options.rounds, BATCHES, warmup=BATCHES)
        for ours, theirs in (pair for pair in COMPARISONS if set(pair) <= seconds.keys()):
            cells = (f"{n} | {1000 * statistics.median(seconds[n]):.1f}" for n in (ours, theirs))
            ratio = speedup(seconds[ours], seconds[theirs])
            print(f"| {work} | {' | '.join(cells)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
