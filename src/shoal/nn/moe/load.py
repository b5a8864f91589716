"""How evenly each layer's experts are used."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from shoal.distributed import all_reduce
from shoal.nn.moe.layer import MoE
from shoal.parallel import mesh_of

_BARS = " ▁▂▃▄▅▆▇█"
_LAYERS_DRAWN = 8
_IDLE_BELOW = 0.1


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


def routing_metrics(tokens_per_expert: Sequence[Sequence[int]]) -> dict[str, float]:
    """Return the share of experts with under a tenth of an even load, and the load's entropy.

    Both are means over the layers that had tokens, and an even load has the entropy 1.
    """
    idle, entropy = [], []
    for counts in filter(any, tokens_per_expert):
        shares = np.array(counts) / sum(counts)
        idle.append(np.mean(shares * len(counts) < _IDLE_BELOW))
        used = shares[shares > 0]
        entropy.append(used @ np.log(1 / used) / np.log(len(counts)) if len(counts) > 1 else 1)
    means = {"idle_experts": idle, "routing_entropy": entropy}
    return {name: float(np.mean(values)) for name, values in means.items() if values}


def describe_load(tokens_per_expert: Sequence[Sequence[int]], dropped: Sequence[int]) -> list[str]:
    """Return a line on the whole model, then a row of bars for each of the first layers."""
    peaks = [max(counts) * len(counts) / max(1, sum(counts)) for counts in tokens_per_expert]
    lost = sum(dropped) / max(1, sum(map(sum, tokens_per_expert)))
    idle, entropy = routing_metrics(tokens_per_expert).values() or (0, 0)
    lines = [f"expert load: {idle:.0%} idle, entropy {entropy:.2f}, {lost:.1%} dropped"]
    for layer, counts in enumerate(tokens_per_expert[:_LAYERS_DRAWN]):
        bars = "".join(_BARS[-(-count * (len(_BARS) - 1) // max(1, *counts))] for count in counts)
        lines.append(f"  layer {layer}  {peaks[layer]:.2f}x  {bars}")
    return lines
