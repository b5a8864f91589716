"""What `shoal plan` estimates for 2 processes on this machine, against what they then do.

The peak is that of torch's allocator over three steps, on the fuller process.
"""

import argparse
import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from harness import describe_machine, turns_together
from workloads import COMMON, WORKLOADS

import shoal
from shoal.cli.train import parse_recipe, specify_command
from shoal.devices import keep_freed_memory, share_threads
from shoal.distributed import Layout, Place, local
from shoal.launch import launch
from shoal.planning import Estimator, Search, hardware_named
from shoal.training import Trainer, specify_run

QWEN = {
    "model_type": "qwen3_moe", "vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 6,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "num_experts": 16,
    "num_experts_per_tok": 4, "moe_intermediate_size": 128,
}  # fmt: skip
RUNS = {
    "gpt, workload A": f"{COMMON} {WORKLOADS['A']}",
    "gpt, 8 layers of 64 experts, 4 × 128 tokens": "gpt --model.layers 8 --model.experts 64 "
    "--model.expert-hidden 128 --batch 4 --seq-len 128",
    "gpt, dense, 2 × 2,048 tokens, recomputed": "gpt --model.experts 0 --model.hidden 128 "
    "--model.layers 6 --batch 2 --seq-len 2048 --recompute blocks",
    "lm, a Qwen3-MoE of 6 layers": "lm --architecture {folder}/config.json --seq-len 256",
    "ernie": "ernie",
    "fno": "fno",
}
LONG = "gpt --seq-len 8192 --batch 1 --device cpu --out never-written"


@contextmanager
def broadcasts_kept() -> Iterator[None]:
    """Has this thread free what is broadcast. The profiler would not see gloo's thread do it."""
    kept, send = [], torch.distributed.broadcast

    def broadcast(tensor: torch.Tensor, *arguments: object) -> object:
        kept.append(tensor)
        return send(tensor, *arguments)

    with patch.object(torch.distributed, "broadcast", broadcast):
        yield
    kept.clear()


def measured_peak(arguments: list[str], mesh: shoal.Mesh) -> int:
    spec = specify_command(arguments, Place.from_environment())
    gc.collect()  # The profiler would count what is freed, and had not seen it made.
    with torch.profiler.profile(profile_memory=True) as profile:
        with broadcasts_kept():
            trainer = Trainer(spec, mesh)
            trainer.step(1)
        with torch.profiler.record_function("second"):
            for step in range(1, trainer.spec.steps + 1):
                trainer.step(step)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "second")
    changes = [event for event in events if event.name() == "[memory]"]
    held = itertools.accumulate(event.nbytes() for event in changes)
    peak = max(size for size, event in zip(held, changes, strict=True) if event.start_ns() > start)
    return int(shoal.all_reduce(torch.tensor(peak), "max")) if mesh.size > 1 else peak


def activations(arguments: list[str], layout: str) -> int:
    """The bytes that a forward pass saves for backward, other than the weights."""
    spec = specify_command([*arguments, "--layout", layout], Place.from_environment())
    trainer, sizes = Trainer(spec, shoal.init(layout, device="cpu", dtensor_rules=False)), {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.model(**trainer._batch(1)[0])
    weights = {local(parameter).untyped_storage() for parameter in trainer.model.parameters()}
    return sum(size for storage, size in sizes.items() if storage not in weights)


def on_each_rank(path: Path, rounds: int) -> None:
    keep_freed_memory()
    share_threads(2)
    commands, peaks, steps = json.loads(path.read_text()), {}, {}
    for layout, arguments in commands.items():
        mesh = shoal.init(layout, device="cpu", dtensor_rules=False)
        peaks[layout] = measured_peak(arguments, mesh)
        trainer = Trainer(specify_command(arguments, Place.from_environment()), mesh)
        steps[layout] = lambda trainer=trainer: trainer.step(1)
    seconds = turns_together(steps, rounds, 2)
    if mesh.rank == 0:
        path.write_text(json.dumps({k: [peaks[k], statistics.median(seconds[k])] for k in peaks}))


def compare(title: str, arguments: list[str], folder: Path, rounds: int) -> None:
    kind, config = parse_recipe(arguments, "plan")
    spec = specify_run(kind, replace(config, dry_run=True), None, planned=True)
    estimator = Estimator(spec, hardware_named("cpu", 2))
    fixed = {"recompute": config.recompute} if config.recompute else {}
    first = str(Search(estimator, fixed).ranked(2)[0].choice.layout)
    estimates, commands = {}, {}
    for layout in filter(estimator.takes, Layout.every(2)):
        found = estimates[str(layout)] = Search(estimator, fixed | {"layout": layout}).ranked(2)[0]
        chosen = f"--layout {layout} --micro-batch {found.choice.micro_batch}"
        commands[str(layout)] = [*arguments, *chosen.split()]
    (path := folder / "commands.json").write_text(json.dumps(commands))
    if failure := launch([*sys.argv, "--commands", str(path)], 2, {}):
        sys.exit(failure.message)
    measured = json.loads(path.read_text())
    fastest = min(seconds for _, seconds in measured.values())
    for layout, (peak, seconds) in measured.items():
        found, mark = estimates[layout], " (first)" * (layout == first)
        print(
            f"| {title} | `{layout}`{mark} | {peak / 2**20:,.0f} | {found.peak / peak - 1:+.1%} | "
            f"{1000 * seconds:,.0f} | {seconds / fastest:.2f}× |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="", help="the runs whose titles have this")
    parser.add_argument("--commands", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--alone", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "RANK" in os.environ and options.alone:
        share = activations(LONG.split(), "cp=2") / options.alone
        print(f"Rank {os.environ['RANK']} of cp=2 saves {share:.2f}× of {options.alone >> 20} MiB")
        return None
    if "RANK" in os.environ:
        return on_each_rank(options.commands, options.rounds)
    print(describe_machine("torch"))
    print("| Run | Layout | Peak (MiB) | Estimate | Step (ms) | Against the fastest |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN))
        for title, run in RUNS.items():
            if options.only in title:
                arguments = [*run.format(folder=folder).split(), "--device", "cpu", "--steps", "3"]
                compare(title, [*arguments, "--out", f"{folder}/run"], Path(folder), options.rounds)
    if failure := launch([*sys.argv, "--alone", str(activations(LONG.split(), "dp=1"))], 2, {}):
        sys.exit(failure.message)


if __name__ == "__main__":
    main()
