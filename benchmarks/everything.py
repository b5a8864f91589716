"""Runs every benchmark of docs/benchmarks.md in turn, which takes 1.5 to 3 hours on 2 cores.

Each one's figures are stored as it ends. A later call with the same options shows those again, and
goes on with the rest.
"""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path

EVERY = (
    "moe_step", "growth", "ernie_step", "traced", "table", "spilling", "ctr", "serving",
    "time_to_loss", "cluster", "plans", "splits", "fft", "reading", "starting", "faults",
    "tuning", "quantized", "generating", "grpo_step", "labelling", "defaults", "scores", "rec",
    "chats", "commands",
)  # fmt: skip
# The options that are passed on to a script.
TAKES = {
    **dict.fromkeys(("moe_step", "growth", "ernie_step", "time_to_loss", "reading"), ("data",)),
    "defaults": ("data", "other"),
    **dict.fromkeys(("tuning", "quantized", "generating", "grpo_step", "commands"), ("chats",)),
    "chats": ("chats", "dialogues"),
    "labelling": ("phrases",),
    "scores": ("tables",),
}
NEEDED = ("chats", "phrases", "tables")
FIGURES = Path(__file__).parents[1] / "build" / "benchmarks"


def run(name: str, words: list[str], stored: Path) -> bool:
    """Run a benchmark, unless its figures are stored, and return whether it has succeeded."""
    heading = f"`{shlex.join([f'{name}.py', *words])}`\n"
    if stored.exists() and (figures := stored.read_text()).startswith(heading):
        print(f"{figures}These are from {stored}; --afresh, or make's AFRESH=1, measures again.")
        return True
    script, began, lines = Path(__file__).with_name(f"{name}.py"), time.monotonic(), [heading]
    command = [sys.executable, "-u", str(script), *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if child.returncode:
        return False
    minutes = (time.monotonic() - began) / 60
    print(end := f"That took {minutes:.1f} minutes, until {time.strftime('%F %R')}.", flush=True)
    stored.parent.mkdir(parents=True, exist_ok=True)
    (partial := stored.with_suffix(".partial")).write_text(f"{''.join(lines)}{end}\n")
    partial.replace(stored)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--other", help="a second corpus, to compare the default settings on")
    parser.add_argument("--chats", help="GSM8K's training set, for the runs on open models")
    parser.add_argument("--phrases", help="SST-2's, without which labelling is left out")
    parser.add_argument("--tables", help="InstEval's and Census's folder, which scores needs")
    parser.add_argument("--dialogues", help="chats of several turns, as a second input for chats")
    parser.add_argument("--figures", type=Path, default=FIGURES, help="where to store them")
    parser.add_argument("--afresh", action="store_true", help="drop the chosen ones' figures first")
    parser.add_argument("--only", nargs="+", choices=EVERY, default=EVERY)
    given, failed = vars(parser.parse_args()), []
    files = {name: given["figures"] / f"{name}.md" for name in given["only"]}
    for stored in files.values() if given["afresh"] else ():
        stored.unlink(missing_ok=True)
    for name, stored in files.items():
        print(f"\n## {name}", flush=True)
        options = {option: given[option] for option in TAKES.get(name, ())}
        if lacked := [option for option in NEEDED if not options.get(option, True)]:
            print(f"Left out, as it needs --{lacked[0]}.")
            continue
        words = [f"--{option}={value}" for option, value in options.items() if value]
        if not run(name, words, stored):
            failed.append(name)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
