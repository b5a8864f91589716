"""Runs every benchmark of docs/benchmarks.md in turn, which takes 1.5 to 3 hours on 2 cores."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

EVERY = (
    "moe_step", "growth", "ernie_step", "traced", "table", "spilling", "ctr", "serving",
    "time_to_loss", "cluster", "plans", "splits", "fft", "reading", "starting", "faults",
    "tuning", "quantized", "generating", "grpo_step", "labelling", "defaults", "scores", "rec",
)  # fmt: skip
# The options that are passed on to a script.
TAKES = {
    **dict.fromkeys(("moe_step", "growth", "ernie_step", "time_to_loss", "reading"), ("data",)),
    "defaults": ("data", "other"),
    "starting": ("against",),
    **dict.fromkeys(("tuning", "quantized", "generating", "grpo_step"), ("chats",)),
    "labelling": ("phrases",),
    "scores": ("tables",),
}
NEEDED = ("chats", "phrases", "tables")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--other", help="a second corpus, to compare the default settings on")
    parser.add_argument("--chats", help="GSM8K's training set, for the runs on open models")
    parser.add_argument("--phrases", help="SST-2's, without which labelling is left out")
    parser.add_argument("--tables", help="InstEval's and Census's folder, which scores needs")
    parser.add_argument("--against", help="the src folder of a version to compare starts with")
    parser.add_argument("--only", nargs="+", choices=EVERY, default=EVERY)
    given, failed = vars(parser.parse_args()), []
    for name in given["only"]:
        print(f"\n## {name}", flush=True)
        options = {option: given[option] for option in TAKES.get(name, ())}
        if lacked := [option for option in NEEDED if not options.get(option, True)]:
            print(f"Left out, as it needs --{lacked[0]}.")
            continue
        words = [f"--{option}={value}" for option, value in options.items() if value]
        script, began = Path(__file__).with_name(f"{name}.py"), time.monotonic()
        if subprocess.run([sys.executable, script, *words]).returncode:
            failed.append(name)
        print(f"That took {(time.monotonic() - began) / 60:.1f} minutes.", flush=True)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
