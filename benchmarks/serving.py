"""The latency of shoal score under load, while seven daily deltas arrive.

The model is the DeepFM of ctr.py. Each client is a thread with a connection of its own, which
sends its next request as soon as it has an answer.
"""

import argparse
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle
from pathlib import Path
from threading import Event

import numpy as np
import pandas
from ctr import write_clicks
from harness import describe_machine

from shoal.cli.entry import run

DAYS = 7


def train_a_week(folder: Path, first: int, daily: int) -> pandas.DataFrame:
    """Writes export-0, which is whole, and a delta for each day. Returns rows to score."""
    write_clicks(folder / "all.csv", first + DAYS * daily)
    log = pandas.read_csv(folder / "all.csv", engine="pyarrow")
    ends = [0, *range(first, len(log) + 1, daily)]
    for day in range(DAYS + 1):
        log[ends[day] : ends[day + 1]].to_parquet(data := folder / f"{day}.parquet", index=False)
        start = f"--init-from {folder}/run-{day - 1}" if day else ""
        run(f"train ctr --data {data} --batch 4096 {start} --out {folder}/run-{day}".split())
        since = f"--since {folder}/export-{day - 1}" if day else ""
        run(f"export {folder}/run-{day} {since} --out {folder}/export-{day}".split())
    return log[-daily:].drop(columns="label")


@contextmanager
def service(model: Path, deltas: Path) -> Iterator[int]:
    arguments = [sys.executable, "-m", "shoal", "score", model, "--deltas", deltas, "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(next(x for x in server.stdout if "Scoring on" in x).rpartition(":")[2])
        finally:
            server.terminate()


def ask(connection: http.client.HTTPConnection, body: bytes | None) -> dict:
    connection.request(*(("POST", "/score") if body else ("GET", "/health")), body)
    if (answer := connection.getresponse()).status != 200:
        raise SystemExit(f"The service answered {answer.status}: {answer.read()!r}")
    return json.load(answer)


def latencies(port: int, bodies: list[bytes], enough: Event) -> list[float]:
    seconds, turns = [], cycle(bodies)
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        while not enough.is_set():
            began = time.perf_counter()
            ask(connection, next(turns))
            seconds.append(time.perf_counter() - began)
    return seconds


def under_load(folder: Path, log: pandas.DataFrame, clients: int, rows: int, gap: float) -> str:
    parts = (log[at : at + rows].to_json(orient="records") for at in range(0, 100 * rows, rows))
    bodies, enough = [f'{{"rows": {part}}}'.encode() for part in parts], Event()
    (watched := folder / f"watched-{clients}-{rows}").mkdir()
    with service(folder / "export-0", watched) as port, ThreadPoolExecutor(clients) as pool:
        threads = [pool.submit(latencies, port, bodies, enough) for _ in range(clients)]
        for day in range(1, DAYS + 1):
            (watched / str(day)).symlink_to(folder / f"export-{day}")
            time.sleep(gap)
        enough.set()
        seconds = np.concatenate([thread.result() for thread in threads])
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            reached = ask(connection, None)["identity"]
    if reached != json.loads((watched / str(DAYS) / "delta.json").read_text())["identity"]:
        raise SystemExit("The service has not kept up with the deltas.")
    median, tail = 1000 * np.percentile(seconds, [50, 99])
    rate = f"{len(seconds) * rows / (DAYS * gap):,.0f}"
    return f"| {clients} | {rows} | {rate} | {median:.2f} | {tail:.1f} | {tail / median:.1f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-rows", type=int, default=500_000, help="of the full export's log")
    parser.add_argument("--daily-rows", type=int, default=30_000)
    parser.add_argument("--gap", type=float, default=2.0, help="seconds between deltas")
    options = parser.parse_args()
    print(describe_machine("torch", "uvicorn", "starlette"))
    with tempfile.TemporaryDirectory() as name:
        os.environ["SHOAL_CACHE"], folder = name, Path(name)
        log = train_a_week(folder, options.first_rows, options.daily_rows)
        for day, what in ((0, "The full export"), (DAYS, "The last delta")):
            size = sum(file.stat().st_size for file in (folder / f"export-{day}").iterdir())
            print(f"{what} has {size / 2**20:.0f} MiB")
        print(f"| Clients | Rows each | Rows/s | Median (ms) | p99 (ms) | Ratio |\n{'|---' * 6}|")
        for clients, rows in ((1, 1), (16, 1), (4, 100)):
            print(under_load(folder, log, clients, rows, options.gap), flush=True)


if __name__ == "__main__":
    main()
