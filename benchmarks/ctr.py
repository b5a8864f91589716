"""The whole ctr recipe on a Criteo-shaped CSV file, with its reading, against plain torch.

Both sides train the same DeepFM for one epoch with the same optimizers, and score held-out rows.
Each run is a fresh process with an empty cache, timed from after its imports.
A second table gives what Shoal's run costs more when its rows come in many small files.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import torch
import torch._dynamo  # Optimizers import it on first use, and imports are not timed.
import torch.nn.functional as F
from harness import describe_machine, speedup
from pyarrow import csv, parquet
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

import shoal
import shoal.recipes.ctr.recipe
from shoal.cli.train import specify_command
from shoal.devices.host import keep_freed_memory
from shoal.training.loop import train

NUMBERS, IDS, DIM, HIDDEN, BATCH, HELD_OUT = 13, 26, 16, (128, 64), 4096, 100_000


def write_clicks(path: Path, rows: int) -> None:
    """Generated rows: counts with gaps, and hashes from vocabularies of 4 to 10 million."""
    draws, columns, logits = np.random.default_rng(0), {}, np.full(rows, -1.2)
    for number in range(1, NUMBERS + 1):
        counts = draws.lognormal(number / 4, 1.2, rows).astype(np.int64)
        columns[f"I{number}"] = pa.array(counts, mask=draws.random(rows) < 0.2)
        logits += (-1) ** number * 0.1 * (np.log1p(counts) - number / 4)
    for number, size in enumerate(np.geomspace(4, 1e7, IDS).astype(int), 1):
        shares = np.cumsum(np.arange(1, size + 1) ** -1.05)
        seen, places = np.unique(
            np.searchsorted(shares, draws.random(rows) * shares[-1]), return_inverse=True
        )
        hashes = pa.array([f"{(rank * 2654435761 + number) % 2**32:08x}" for rank in seen.tolist()])
        columns[f"C{number}"] = hashes.take(pa.array(places, mask=draws.random(rows) < 0.03))
        logits += draws.normal(0, 0.25, len(seen))[places]
    labels = (draws.logistic(size=rows) < logits).astype(np.int8)
    write_table(pa.table({"label": labels, **columns}), path)


def write_table(table: pa.Table, path: Path) -> None:
    if path.suffix == ".csv":
        csv.write_csv(table, path, csv.WriteOptions(quoting_style="none"))
    elif path.suffix == ".parquet":
        parquet.write_table(table, path)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))


def shoal_run(path: Path, options: str) -> tuple[float, float, float]:
    """Seconds in all, seconds of reading, and the held-out AUC."""
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHOAL_CACHE"] = folder
        arguments = f"ctr --data {path} --batch {BATCH} --device cpu --out {folder}/run {options}"
        began = time.perf_counter()
        spec = specify_command(arguments.split(), None)
        read = time.perf_counter()
        train(spec, shoal.init(device="cpu"))
        ended = time.perf_counter()
        auc = pandas.read_json(spec.run.metrics, lines=True).val_auc.iloc[-1]
    return ended - began, read - began, auc


class DeepFM(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.ids = nn.Embedding(
            rows, DIM + 1, sparse=True, _weight=torch.randn(rows, DIM + 1) / 100
        )
        widths = (IDS * (DIM + 1) + 2 * NUMBERS, *HIDDEN)
        layers = (m for sizes in pairwise(widths) for m in (nn.Linear(*sizes), nn.ReLU()))
        self.deep = nn.Sequential(*layers, nn.Linear(widths[-1], 1))
        self.wide = nn.Linear(2 * NUMBERS, 1, bias=False)
        self.vectors = nn.Parameter(torch.randn(NUMBERS, DIM) / 100)

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        rows, values = self.ids(ids), numbers[:, :NUMBERS]
        sums = rows.sum(1)
        total = sums[:, :DIM] + values @ self.vectors
        squares = (rows * rows).sum(1)[:, :DIM].sum(1) + values**2 @ self.vectors.square().sum(1)
        rest = self.deep(torch.cat([rows.flatten(1), numbers], 1)) + self.wide(numbers)
        return (total.square().sum(1) - squares) / 2 + sums[:, DIM] + rest[:, 0]


def torch_run(path: Path, _: str) -> tuple[float, float, float]:
    keep_freed_memory()
    torch.sparse.check_sparse_tensor_invariants.disable()
    began = time.perf_counter()
    frame = pandas.read_csv(path, engine="pyarrow", dtype_backend="pyarrow")
    codes, rows = [], 0
    for name in frame.columns[-IDS:]:
        numbered, values = pandas.factorize(frame[name], use_na_sentinel=False)
        codes.append(numbered + rows)
        rows += len(values)
    raw = np.log1p(frame.iloc[:, 1:-IDS].to_numpy(np.float32, na_value=np.nan))
    standard = np.nan_to_num((raw - np.nanmean(raw, 0)) / np.nanstd(raw, 0))
    numbers = torch.from_numpy(np.hstack([standard, np.isnan(raw)])).contiguous()
    ids, labels = torch.from_numpy(np.stack(codes, 1)), torch.tensor(frame.label.to_numpy()).float()
    read = time.perf_counter()
    model = DeepFM(rows)
    dense = [parameter for parameter in model.parameters() if parameter is not model.ids.weight]
    optimizers = (
        torch.optim.Adagrad(model.ids.parameters(), lr=0.03, eps=1e-4),
        torch.optim.AdamW(dense, lr=2e-3, betas=(0.9, 0.95), weight_decay=0, fused=True),
    )
    held, rest = torch.randperm(len(ids)).tensor_split([min(HELD_OUT, len(ids) // 10)])
    for batch in rest.split(BATCH):
        model.zero_grad()
        F.binary_cross_entropy_with_logits(
            model(ids[batch], numbers[batch]), labels[batch]
        ).backward()
        for optimizer in optimizers:
            optimizer.step()
    with torch.no_grad():
        scores = torch.cat([model(ids[batch], numbers[batch]) for batch in held.split(BATCH)])
    auc = roc_auc_score(labels[held], scores)
    with tempfile.TemporaryFile() as file:
        torch.save(
            [model.state_dict(), *(optimizer.state_dict() for optimizer in optimizers)], file
        )
    return time.perf_counter() - began, read - began, auc


def in_fresh_process(run: Callable, path: Path, options: str = "") -> tuple[float, float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run, (path, options))


def small_files(files: int, rows: int, rounds: int) -> None:
    print(f"| Format | One file (s) | {files:,} files (s) | More for each (ms) |\n{'|---' * 4}|")
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(path := Path(folder, "clicks.csv"), files * rows)
        table = csv.read_csv(path, convert_options=csv.ConvertOptions(strings_can_be_null=True))
        for name, suffix in (("CSV", "csv"), ("Parquet", "parquet"), ("JSON Lines", "jsonl")):
            write_table(table, whole := Path(folder, f"whole.{suffix}"))
            (parts := Path(folder, suffix)).mkdir()
            for number in range(files):
                write_table(table.slice(number * rows, rows), parts / f"{number:06}.{suffix}")
            seconds = [
                [in_fresh_process(shoal_run, p)[0] for p in (whole, parts)] for _ in range(rounds)
            ]
            one, many = np.median(seconds, 0)
            more = 1000 * (many - one) / files
            print(f"| {name} | {one:.1f} | {many:.1f} | {more:.2f} |", flush=True)


def against_torch(rows: int, rounds: int) -> None:
    contenders = {"torch with pandas": (torch_run, ""), "Shoal": (shoal_run, "")}
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(path := Path(folder, "clicks.csv"), rows)
        for _ in range(rounds):
            for name, (run, extra) in contenders.items():
                results[name].append(in_fresh_process(run, path, extra))
    print(
        "| Contender | Seconds | Samples/s | Reading | AUC | Speed-up |\n|---|---|---|---|---|---|"
    )
    peer = [result[0] for result in results["torch with pandas"]]
    for name, runs in results.items():
        total, reading, auc = (statistics.median(column) for column in zip(*runs, strict=True))
        ratio = speedup([run[0] for run in runs], peer) if name.startswith("Shoal") else ""
        figures = f"{total:.1f} | {rows / total:,.0f} | {reading / total:.0%} | {auc:.3f}"
        print(f"| {name} | {figures} | {ratio} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000, help="0 leaves the first table out")
    parser.add_argument("--files", type=int, default=3000, help="0 leaves the second table out")
    parser.add_argument("--file-rows", type=int, default=50, help="in each small file")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine("torch", "pandas", "pyarrow", "numba"))
    if options.rows:
        against_torch(options.rows, options.rounds)
    if options.files:
        print()
        small_files(options.files, options.file_rows, options.rounds)


if __name__ == "__main__":
    main()
