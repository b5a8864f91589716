"""The whole MoE training step, through Shoal's trainer, against transformers' Mixtral.

Both sides start from the same weights and train on the same batches, with clipping and fused
AdamW. Only Shoal's time includes building the batch, the balance loss and the load metrics.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import torch
from harness import describe_machine, speedup, take_turns

import shoal
from shoal.cli._train import plan_command
from shoal.data._order import shuffled
from shoal.devices._host import keep_freed_memory
from shoal.training._trainer import Trainer

COMMON = (
    "gpt --device cpu --batch 8 --seq-len 256 --vocab-size 4096 "
    "--model.hidden 256 --model.layers 4 --model.heads 4"
)
WORKLOADS = {
    "A": "--model.experts 8 --model.top-k 2 --model.expert-hidden 512",
    "B": "--model.experts 64 --model.top-k 8 --model.expert-hidden 128",
}


def shoal_step(arguments: list[str]) -> Callable[[], object]:
    keep_freed_memory()
    trainer, steps = Trainer(plan_command(arguments, None), shoal.init(device="cpu")), count(1)
    return lambda: trainer.step(next(steps))


def transformers_step(
    arguments: list[str], folder: str, experts: str, tuned: bool, steps: int
) -> Callable[[], object]:
    from transformers import MixtralForCausalLM, logging

    if tuned:
        keep_freed_memory()
    logging.disable_progress_bar()
    plan = plan_command(arguments, None)
    config = plan.config
    order = shuffled(0, steps * config.batch, len(plan.training), config.seed)
    batches = enumerate([plan.training.batch(row)[0] for row in order.reshape(steps, -1)], 1)
    model = MixtralForCausalLM.from_pretrained(folder, experts_implementation=experts).train()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def step() -> float:
        number, (tokens, targets) = next(batches)
        optimizer.zero_grad()
        loss = model(tokens, labels=targets, shift_labels=targets, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optim.clip)
        optimizer.param_groups[0]["lr"] = config.optim.learning_rate(number, plan.steps)
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    repeats, warmup = 3, 3
    print(describe_machine("torch", "transformers", "numba"))
    print("| Workload | Contender | Step (ms) | Shoal's speed-up |\n|---|---|---|---|")
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            arguments = [*COMMON.split(), *WORKLOADS[workload].split(), "--out", f"{folder}/run"]
            arguments += ["--data", options.data] if options.data else []
            plan = plan_command(arguments, None)
            model = Trainer(plan, shoal.init(device="cpu")).model
            plan.recipe._export(dict(model.named_parameters()), Path(folder))
            steps = warmup + options.rounds * repeats
            peer = partial(transformers_step, arguments, folder, steps=steps)
            contenders = {
                "Shoal": partial(shoal_step, arguments),
                "transformers, `grouped_mm` (stock)": partial(peer, "grouped_mm", False),
                "transformers, expert loop": partial(peer, "eager", False),
                "transformers, `grouped_mm`, Shoal's allocator": partial(peer, "grouped_mm", True),
            }
            seconds = take_turns(contenders, options.rounds, repeats, warmup)
        for name, times in seconds.items():
            ratio = "" if name == "Shoal" else speedup(seconds["Shoal"], times)
            print(f"| {workload} | {name} | {1000 * statistics.median(times):.0f} | {ratio} |")


if __name__ == "__main__":
    main()
