"""A calculation, and no measurement: the large preset's traffic and efficiency on many GPUs."""

import math

import torch

from shoal.recipes.gpt._config import ModelConfig
from shoal.recipes.gpt._model import GPT
from shoal.recipes.gpt._presets import PRESETS
from shoal.training._dry_run import active_parameters

# For each GPU: sustained FLOP/s in bf16, and bytes a second within a machine and between machines.
FLOPS, WITHIN, BETWEEN, PER_MACHINE = 400e12, 300e9, 50e9, 8
TOKEN_BYTES, GRADIENT_BYTES = 2, 4


def ring(size: int, ranks: int) -> float:
    """The bytes that each rank sends in an all-reduce."""
    return 2 * (ranks - 1) / ranks * size * GRADIENT_BYTES


def main() -> None:
    preset = PRESETS["large"]
    shape, seq = ModelConfig(**preset["model"]).settled(), preset["seq_len"]
    with torch.device("meta"):
        model = GPT(shape, preset["vocab_size"], seq)
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    dense = sum(p.numel() for p in model.parameters()) - experts
    used = active_parameters(model) - model.embedding.weight.numel()
    per_token = 6 * (used + shape.layers * seq * shape.hidden)
    # A token goes once to each other rank that has any of its experts, chosen evenly.
    elsewhere = shape.experts - shape.experts // PER_MACHINE
    missed = math.comb(elsewhere, shape.top_k) / math.comb(shape.experts, shape.top_k)
    copies = (PER_MACHINE - 1) * (1 - missed)
    print("| GPUs | Layout | Compute (s) | All-to-all (GB) | Gradients (GB) | Efficiency |")
    print("|---" * 6 + "|")
    for gpus in (8, 64, 512):
        tokens, machines = preset["batch"] * seq / gpus, gpus // PER_MACHINE
        exchanged = 4 * shape.layers * tokens * copies * shape.hidden * TOKEN_BYTES
        reduced = ring(dense, gpus) + ring(experts // PER_MACHINE, machines)
        compute = tokens * per_token / FLOPS
        waiting = exchanged / WITHIN + reduced / (BETWEEN if machines > 1 else WITHIN)
        figures = f"{compute:.2f} | {exchanged / 1e9:,.0f} | {reduced / 1e9:.1f}"
        print(
            f"| {gpus} | `dp={machines},ep=8` | {figures} | {compute / (compute + waiting):.0%} |"
        )


if __name__ == "__main__":
    main()
