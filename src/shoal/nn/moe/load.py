"""How evenly each layer's experts are used."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from shoal.distributed import all_reduce
from shoal.nn.moe.layer import MoE
from shoal.parallel import mesh_of

_BARS = " ▁▂▃▄▅▆▇█"
_LAYERS_DRAWN = 8


@dataclass(frozen=True)
class ExpertLoad:
    """One layer's routing in training, summed over all ranks."""

    tokens_per_expert: list[int]
    """How many tokens chose each expert, dropped ones included."""
    dropped: int
    """How many of those choices found their expert full."""


def expert_load(model: nn.Module) -> dict[str, ExpertLoad]:
    """Return each `MoE` layer's load since the previous call, by name. Every rank calls it."""
    routers = {name: m.router for name, m in model.named_modules() if isinstance(m, MoE)}
    if not routers:
        return {}
    tallies = [router.take_tally() for router in routers.values()]
    total = torch.cat(tallies)
    if (mesh := mesh_of(model)) is not None:
        all_reduce(total, group=mesh._loss_group, check=False)
    parts = [part.tolist() for part in total.cpu().split([len(tally) for tally in tallies])]
    return {
        name: ExpertLoad(part[:-1], part[-1]) for name, part in zip(routers, parts, strict=True)
    }


def describe_load(tokens_per_expert: Sequence[Sequence[int]], dropped: Sequence[int]) -> list[str]:
    """Return a line on the whole model, then a row of bars for each of the first layers."""
    peaks = [max(counts) * len(counts) / max(1, sum(counts)) for counts in tokens_per_expert]
    lost = sum(dropped) / max(1, sum(map(sum, tokens_per_expert)))
    lines = [f"expert load: busiest {max(peaks):.2f}x the mean, {lost:.1%} dropped"]
    for layer, counts in enumerate(tokens_per_expert[:_LAYERS_DRAWN]):
        bars = "".join(_BARS[-(-count * (len(_BARS) - 1) // max(1, *counts))] for count in counts)
        lines.append(f"  layer {layer}  {peaks[layer]:.2f}x  {bars}")
    return lines
