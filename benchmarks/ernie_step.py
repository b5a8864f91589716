"""The whole ERNIE training step, through Shoal's trainer, against ErnieForPreTraining.

Both sides start from the same weights and train on the same batches, with dropout, clipping and
fused AdamW. Only Shoal's time includes building and masking the batch.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import describe_machine, speedup, take_turns
from workloads import shoal_step

import shoal
from shoal.cli.train import specify_command
from shoal.data.order import shuffled
from shoal.devices.host import keep_freed_memory
from shoal.training.trainer import Trainer

WORKLOAD = (
    "ernie --device cpu --batch 16 --seq-len 128 --vocab-size 18000 --model.hidden 256 "
    "--model.layers 4 --model.heads 4 --model.ffn-hidden 1024 --model.dropout 0.1"
)


def transformers_step(
    arguments: list[str], folder: str, tuned: bool, steps: int
) -> Callable[[], object]:
    from transformers import ErnieForPreTraining, logging

    if tuned:
        keep_freed_memory()
    logging.disable_progress_bar()
    spec = specify_command(arguments, None)
    order = shuffled(0, steps * spec.config.batch, len(spec.training), 0).reshape(steps, -1)
    batches = iter([spec.training.batch(row, np.zeros_like(row)) for row in order])
    model = ErnieForPreTraining.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> float:
        (tokens, types, lengths, labels), targets = next(batches)
        visible = torch.arange(tokens.shape[1]) < lengths[:, None]
        optimizer.zero_grad()
        loss = model(
            tokens, visible, types, labels=labels, next_sentence_label=targets["order"]
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="text to train on; by default the built-in data")
    parser.add_argument("--rounds", type=int, default=7)
    options, repeats, warmup = parser.parse_args(), 2, 2
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*WORKLOAD.split(), "--out", f"{folder}/run"]
        arguments += ["--data", options.data] if options.data else []
        spec = specify_command(arguments, None)
        model = Trainer(spec, shoal.init(device="cpu")).model
        spec.recipe.write_export(dict(model.named_parameters()), Path(folder))
        peer = partial(
            transformers_step, arguments, folder, steps=warmup + options.rounds * repeats
        )
        contenders = {
            "Shoal": partial(shoal_step, arguments),
            "transformers": partial(peer, False),
            "transformers, Shoal's allocator": partial(peer, True),
        }
        seconds = take_turns(contenders, options.rounds, repeats, warmup)
    print(describe_machine("torch", "transformers", "numba"))
    print("| Contender | Step (ms) | Shoal's speed-up |\n|---|---|---|")
    for name, times in seconds.items():
        ratio = "" if name == "Shoal" else speedup(seconds["Shoal"], times)
        print(f"| {name} | {1000 * statistics.median(times):.0f} | {ratio} |")


if __name__ == "__main__":
    main()
