"""LoRA on quantized bases against the same on bf16: timed on the CPU, and traced for two GPUs."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from harness import describe_machine, speedup, take_turns
from open_models import write_model, write_mxfp4, write_text
from tuning import MODEL
from workloads import shoal_step

from shoal.cli.allocator import allocator_variables

WORKLOAD = (
    "lm --device cpu --prompt-field question --completion-field answer --lora.rank 8 --batch 4 "
    "--micro-batch 2"
)
# The model, its format, and further options.
PLANS = (
    ("Qwen3-30B-A3B", "nf4", "--lora.rank 4"),
    ("Qwen3-30B-A3B", "nf4", "--lora.rank 8 --offload optimizer"),
    ("gpt-oss-20b", "mxfp4", "--lora.rank 8"),
)


def on_the_cpu(options: argparse.Namespace, folder: Path) -> None:
    print(describe_machine("torch", "transformers", "numba"))
    arguments = [*WORKLOAD.split(), "--init-from", options.model, "--data", options.chats]
    arguments += ["--out", str(folder / "run")]
    os.environ.update(allocator_variables())  # As shoal train has them.
    contenders, peaks = {"bf16": partial(shoal_step, arguments)}, dict[str, int]()
    for form in options.formats:
        contenders[form] = partial(shoal_step, [*arguments, "--quantize", form])
    turns = take_turns(contenders, options.rounds, 1, 1, peaks)
    print("| Base | Step (s) | Peak (GiB) | Speed against bf16 |\n" + "|---" * 4 + "|")
    for name, times in turns.items():
        ratio = "" if name == "bf16" else speedup(times, turns["bf16"])
        print(f"| {name} | {sum(times) / len(times):.2f} | {peaks[name] / 2**30:.2f} | {ratio} |")


def _plan(*parts: object) -> dict[str, Any]:
    """Return the first choice for one GPU, and a step of 8 samples of 2,048 tokens."""
    words = " ".join(map(str, ("-m shoal plan lm --seq-len 2048 --json", *parts))).split()
    return json.loads(subprocess.check_output([sys.executable, *words]))[0]


def in_traces(folder: Path) -> None:
    text = write_text(folder / "text.txt", 200_000)
    print("| Model | Options | Least peak (GiB) | Step on an H100 (s) | In bf16 (s) | Ratio |")
    print("|---" * 6 + "|")
    for name, form, more in PLANS:
        in_bf16 = f"--data {text} {more} --init-from {write_model(name, folder / name)}"
        packed = f"{in_bf16} --quantize {form}"
        if form == "mxfp4":
            packed = f"{in_bf16} --init-from {write_mxfp4(write_model(name, folder / form))}"
        least = _plan(packed, "--card rtx4090 --micro-batch 1 --recompute")["peak_gib"]
        ours, theirs = (_plan(each, "--card h100")["step_seconds"] for each in (packed, in_bf16))
        figures = f"{least:.1f} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f}×"
        print(f"| {name}, {form} | `{more}` | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", help="GSM8K's training set, as JSON Lines")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--formats", nargs="+", choices=("nf4", "fp8"), default=["nf4"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("cpu", "traces"))
    options = parser.parse_args()
    if options.only != "traces" and not options.chats:
        parser.error("give --chats, or --only traces")
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "traces":
            on_the_cpu(options, Path(folder))
        if options.only != "cpu":
            in_traces(Path(folder))


if __name__ == "__main__":
    main()
