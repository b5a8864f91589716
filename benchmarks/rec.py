"""The rec recipe: its accuracy, its time to a target beside RecTools, its growth and its latency.

Training is timed in processor seconds on one thread, which other work disturbs least.
"""

import argparse
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas
import psutil
from harness import describe_machine
from serving import service

from shoal.cli.entry import run

PARTS = ("accuracy", "peer", "growth", "latency")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
GOAL = 0.080, 0.045
# The fastest of those that docs/benchmarks.md lists.
PEER = {
    "n_blocks": 1, "n_heads": 2, "n_factors": 64, "session_max_len": 10, "dropout_rate": 0.2,
    "lr": 0.01, "batch_size": 128, "loss": "sampled_softmax", "n_negatives": 64,
    "similarity_module_kwargs": {"distance": "cosine"},
    "lightning_module_kwargs": {"logits_t": 0.083},
}  # fmt: skip


class Result(NamedTuple):
    lines: list[dict]
    seconds: float
    """Of the whole command, with reading, evaluations and checkpoints."""
    memory: int
    """The peak of the resident bytes that no file backs."""


def trained(data: Path | str, options: str) -> Result:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "shoal", "train", "rec", "--data", data, "--out", out]
        variables, peak, before = os.environ | ONE_THREAD, 0, os.times()
        child = psutil.Popen([*command, *options.split()], env=variables, stdout=subprocess.DEVNULL)
        while child.poll() is None:
            with suppress(psutil.Error):
                memory = child.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.05)
        if child.returncode:
            raise SystemExit(f"shoal train rec {options} has failed.")
        lines = [json.loads(x) for x in Path(out, "metrics.jsonl").read_text().splitlines()]
    return Result(lines, sum(os.times()[2:4]) - sum(before[2:4]), peak)


def accuracy(events: str, settings: list[str], seeds: int) -> None:
    print(f"| Options | HR@10 | NDCG@10 | Popularity's HR@10 | Seconds |\n{'|---' * 5}|")
    for options in settings:
        results = [trained(events, f"{options} --seed {seed}") for seed in range(seeds)]
        keys = "test_hr_10", "test_ndcg_10", "test_popular_hr_10"
        each = np.array([[result.lines[-1][key] for key in keys] for result in results])
        figures = [f"{x.mean():.4f} ({x.min():.4f} to {x.max():.4f})" for x in each.T[:2]]
        seconds = np.mean([result.seconds for result in results])
        print(
            f"| {options} | {' | '.join(figures)} | {each[0, 2]:.4f} | {seconds:.0f} |", flush=True
        )


def against_peer(events: str, python: str, seeds: int) -> None:
    """Time the shortest run, in whole epochs, whose test reaches the goal.

    Its training alone is what it takes beyond a run of one step, which also reads and evaluates.
    """
    titles = "Seed | Shoal's epochs | Command (s) | Training (s) | RecTools' epochs | Training (s)"
    print(f"| {titles} | Ratio |\n{'|---' * 7}|")
    trained(events, "--steps 1")  # It fills the cache.
    for seed in range(seeds):
        for epochs in count(1):
            result = trained(events, f"--epochs {epochs} --seed {seed}")
            if np.all([result.lines[-1][f"test_{x}_10"] for x in ("hr", "ndcg")] >= np.array(GOAL)):
                break
            if epochs == 10:
                raise SystemExit("Shoal has not reached the goal.")
        ours = result.seconds - trained(events, "--steps 1").seconds
        script = Path(__file__).with_name("rec_peers.py")
        command = [python, script, events, "--seed", str(seed), "--settings", json.dumps(PEER)]
        printed = subprocess.check_output(command, env=os.environ | ONE_THREAD, text=True)
        lines = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
        theirs = lines[-1]["seconds"]
        figures = f"{epochs} | {result.seconds:.0f} | {ours:.1f} | {len(lines)} | {theirs:.1f}"
        print(f"| {seed} | {figures} | {theirs / ours:.1f}× |", flush=True)


def write_events(path: Path, events: int, items: int) -> Path:
    """Ten events for each user, in no order. Every item has about as many."""
    draws = np.random.default_rng(0)
    order = draws.permutation(events)
    columns = {"user": order // 10, "item": draws.permutation(events) % items, "time": order % 10}
    pandas.DataFrame(columns).to_parquet(path)
    return path


def growth(folder: Path, events: int) -> None:
    print(f"| Events | Items | Seconds | Table (MiB) | Peak memory (MiB) |\n{'|---' * 5}|")
    trained(write_events(folder / "small.parquet", 2000, 100), "--epochs 1")  # It compiles.
    for size in (events, 10 * events):
        result = trained(write_events(folder / f"{size}.parquet", size, size // 25), "--epochs 1")
        table = max(line.get("table_bytes", 0) for line in result.lines)
        figures = f"{result.seconds:.0f} | {table / 2**20:.0f} | {result.memory / 2**20:.0f}"
        print(f"| {size:,} | {size // 25:,} | {figures} |", flush=True)


def timed(model: Path, route: str, requests: dict[str, list[dict]]) -> None:
    (deltas := model.with_name("deltas")).mkdir(exist_ok=True)
    seconds: dict[str, list[float]] = {name: [] for name in requests}
    with (
        service(model, deltas) as port,
        closing(http.client.HTTPConnection("127.0.0.1", port)) as link,
    ):
        for turn in zip(*requests.values(), strict=True):
            for name, body in zip(requests, map(json.dumps, turn), strict=True):
                began = time.perf_counter()
                link.request("POST", route, body.encode())
                if "scores" not in (answer := json.load(link.getresponse())):
                    raise SystemExit(f"The service answered {answer}.")
                seconds[name].append(time.perf_counter() - began)
    for name, each in seconds.items():
        median, tail = 1000 * np.percentile(each, [50, 99])
        print(f"| {name} | {median:.1f} | {tail:.1f} |", flush=True)


def latency(folder: Path, items: int) -> None:
    draws, rows = np.random.default_rng(0), min(items, 20_000)

    def cells(prefix: str, count: int) -> dict[str, str]:
        return {f"{prefix}{n}": f"v{draws.integers(100)}" for n in range(count)}

    def user() -> dict:
        seen = draws.integers(rows, size=50).tolist()
        return {"user": f"u{draws.integers(2000)}", "seen": seen, **cells("of_user_", 5)}

    if not (folder / "ctr").exists():
        side = [
            {"item": n, "price": draws.lognormal(), **cells("of_item_", 5)} for n in range(rows)
        ]
        pandas.DataFrame(side).to_parquet(folder / "items.parquet")
        log = [{"label": n % 2, "item": draws.integers(rows), **user()} for n in range(rows)]
        pandas.DataFrame(log).to_parquet(folder / "clicks.parquet")
        options = f"--columns seen=history:item --join {folder}/items.parquet:item"
        run(f"train ctr --data {folder}/clicks.parquet {options} --out {folder}/ctr".split())
    if not (folder / "rec").exists():
        data = write_events(folder / "events.parquet", 11 * items // 10, items)
        options = "--epochs 1 --val-limit 50 --test-limit 50"
        run(f"train rec --data {data} {options} --out {folder}/rec".split())
    users = [user() for _ in range(200)]
    lists = [[{"item": n} for n in draws.integers(rows, size=500).tolist()] for _ in users]
    pairs = list(zip(users, lists, strict=True))
    shared = [{"shared": one, "rows": some, "top": 20} for one, some in pairs]
    repeated = [{"rows": [one | row for row in some], "top": 20} for one, some in pairs]
    print(f"| Request | Median (ms) | p99 (ms) |\n{'|---' * 3}|")
    kinds = {"500 candidates, with shared": shared, "The same, with the user in each row": repeated}
    timed(folder / "ctr", "/score", kinds)
    asked = [{"seen": one["seen"], "top": 10} for one in users]
    timed(folder / "rec", "/recommend", {f"The top ten of {items:,} items": asked})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", help="Amazon Beauty's log, which accuracy and peer need")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--settings", nargs="+", default=["", "--preset long"], help="for accuracy")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-python", help="one that has RecTools, which peer needs")
    parser.add_argument("--size", type=int, default=100_000, help="growth's fewer events")
    parser.add_argument("--items", type=int, default=1_000_000, help="for latency")
    parser.add_argument("--folder", help="keeps latency's models for the next time")
    options = parser.parse_args()
    print(describe_machine("torch"))
    with tempfile.TemporaryDirectory() as name:
        os.environ["SHOAL_CACHE"] = name
        if "accuracy" in options.only and options.events:
            accuracy(options.events, options.settings, options.seeds)
        if "peer" in options.only and options.events and options.peer_python:
            against_peer(options.events, options.peer_python, options.seeds)
        if "growth" in options.only:
            growth(Path(name), options.size)
        if "latency" in options.only:
            latency(Path(options.folder or name), options.items)


if __name__ == "__main__":
    main()
