"""How soon Shoal reaches the validation loss that transformers reaches in a given time.

The model's size, the tokenizer, the split and the batches are the same. transformers starts from
its own initial weights, with AdamW, the tuned allocator, and a cosine schedule that ends with its
time, at each of three learning rates. Each side's time is that of its training steps.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import describe_machine
from moe_peers import loss_of
from transformers import AutoConfig, AutoModelForCausalLM
from workloads import WORKLOADS, arguments_of, publish

from shoal.devices._host import keep_freed_memory

RECIPE = (
    "--model.init-std 0.05 --optim.lr 0.0025 --optim.beta1 0.8 --optim.beta2 0.97 "
    "--optim.embedding-ratio 15 --optim.schedule wsd --optim.decay-share 0.6 --optim.final-ratio 0"
)


def transformers_run(folder: Path, trainer: Any, lr: float, seconds: float) -> tuple[int, float]:
    """Its steps, and its validation loss after them."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm").train()
    groups = [
        {
            "params": [p for p in model.parameters() if (p.dim() > 1) == decayed],
            "weight_decay": rate,
        }
        for decayed, rate in ((True, 0.1), (False, 0.0))
    ]
    optimizer, spent = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True), 0.0
    for step in count(1):
        batch, done, began = trainer._batch(step)[0], spent / seconds, time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = lr * min(
                done / 0.05, 0.55 + 0.45 * math.cos(math.pi * (done - 0.05) / 0.95)
            )
        optimizer.zero_grad()
        loss_of(model, *batch.values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if (spent := spent + time.perf_counter() - began) >= seconds:
            break
    held_out, total, tokens = trainer.spec.validation, 0.0, 0
    with torch.no_grad():
        for indices in np.array_split(np.arange(len(held_out)), len(held_out) // 8):
            batch, targets = held_out.batch(indices)
            total += float(loss_of(model.eval(), *batch.values())) * int((targets >= 0).sum())
            tokens += int((targets >= 0).sum())
    return step, total / tokens


def shoal_run(arguments: list[str], folder: Path, steps: int) -> tuple[float, float]:
    """Its seconds, and its validation loss after them."""
    options = [*RECIPE.split(), "--steps", str(steps), "--out", str(folder)]
    command = [sys.executable, "-m", "shoal", "train", *arguments, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    lines = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    return sum(line.get("step_seconds", 0) for line in lines), lines[-1]["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2e-3, 5e-4])
    parser.add_argument(
        "--shares",
        type=float,
        nargs="+",
        default=[0.55, 0.68, 0.85],
        help="lengths to try for Shoal's run, as shares of the best peer's steps",
    )
    options = parser.parse_args()
    keep_freed_memory()
    print(describe_machine("torch", "transformers"))
    print(f"| Trainer | Steps | Seconds | Validation loss |\n{'|---' * 4}|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        arguments = arguments_of(WORKLOADS["A"], options.data, folder := Path(name))
        trainer, runs = publish(arguments, folder, 0), []
        for lr in options.rates:
            steps, loss = transformers_run(folder, trainer, lr, options.seconds)
            runs.append((loss, steps))
            print(
                f"| transformers at {lr:g} | {steps} | {options.seconds:.0f} | {loss:.3f} |",
                flush=True,
            )
        target, their_steps = min(runs)
        for steps in (round(share * their_steps) for share in options.shares):
            seconds, ours = shoal_run(arguments, folder / f"run-{steps}", steps)
            print(f"| Shoal | {steps} | {seconds:.0f} | {ours:.3f} |", flush=True)
            if ours <= target:
                print(f"Shoal gets there {options.seconds / seconds:.2f}× sooner")
                return
    print("Shoal falls short at all of these lengths; raise --shares")


if __name__ == "__main__":
    main()
