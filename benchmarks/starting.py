"""Seconds from the command to the first step, and from a killed worker to the next."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from faults import RUNS
from harness import describe_machine
from watched_run import Run

STARTS = {"gpt, one process": RUNS["gpt"].replace("ep=2", "dp=1")} | {
    f"{name}, `{options.partition('--layout ')[2].split()[0]}`": options
    for name, options in RUNS.items()
    if name != "ctr-remote"
}
COMMON = "--steps 9999 --checkpoint-every 4 --val-limit 32 --device cpu"


def seconds_of(options: str) -> dict[str, float]:
    is_split = "dp=1" not in options
    with tempfile.TemporaryDirectory() as folder:
        words, began = f"{options} {COMMON} --max-restarts {int(is_split)}", time.monotonic()
        run = Run(words, Path(folder, "run"), Path(folder, "log"), {})
        try:
            run.until(lambda: run.lines()[1:])  # The first is the evaluation at step 0.
            seconds = {"start": time.monotonic() - began}
            if is_split:
                run.until(lambda: len(run.lines()) > 12)
                began, youngest = (
                    time.monotonic(),
                    max(run.launcher.children(), key=lambda p: p.pid),
                )
                youngest.kill()
                run.until(lambda: "Restart 1" in run.output)
                run.until_a_new_step()
                seconds["recovery"] = time.monotonic() - began
        finally:
            family = run.launcher.children(recursive=True)
            run.close()
            run.until_gone(family)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the runs' names")
    options = parser.parse_args()
    print(describe_machine("torch"))
    print(f"| Run | Start (s) | Recovery (s) |\n{'|---' * 3}|", flush=True)
    for name, words in (pair for pair in STARTS.items() if options.only in pair[0]):
        # The first round fills the caches.
        _, *rounds = (seconds_of(words) for _ in range(1 + options.rounds))
        cells = [
            f"{statistics.median(each[wait] for each in rounds):.1f}" if wait in rounds[0] else ""
            for wait in ("start", "recovery")
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
