"""Runs every benchmark of docs/benchmarks.md in turn, which takes about four hours on 2 cores."""

import argparse
import subprocess
import sys
from pathlib import Path

EVERY = (
    "moe_step", "growth", "ernie_step", "traced", "table", "spilling", "ctr", "serving",
    "time_to_loss", "cluster", "plans", "splits", "fft", "reading", "starting", "faults",
    "tuning", "labelling", "defaults",
)  # fmt: skip
WITH_TEXT = ("moe_step", "growth", "ernie_step", "time_to_loss", "defaults", "reading")
OWN_DATA = {"tuning": "chats", "labelling": "phrases"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--chats", help="GSM8K's training set, without which tuning is left out")
    parser.add_argument("--phrases", help="SST-2's, without which labelling is left out")
    parser.add_argument("--only", nargs="+", choices=EVERY, default=EVERY)
    chosen = parser.parse_args()
    data, failed = chosen.data, []
    for name in chosen.only:
        print(f"\n## {name}", flush=True)
        options = ["--data", data] if data and name in WITH_TEXT else []
        if own := OWN_DATA.get(name):
            if not vars(chosen)[own]:
                print(f"Left out, as it needs --{own}.")
                continue
            options = [f"--{own}", vars(chosen)[own]]
        if subprocess.run(
            [sys.executable, Path(__file__).with_name(f"{name}.py"), *options]
        ).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
