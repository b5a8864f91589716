"""Qwen3-30B-A3B's expert layer, forward and backward in bf16, with its routes given."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from gpu_turns import SHOAL, Row, compare
from torch import Tensor

from shoal.ops import ExpertWeights, Routed, grouped_experts
from shoal.ops.cases import TOLERANCE

# Tokens, choices for each, hidden size, expert width, and experts.
SIZES = {"cuda": (16_384, 8, 2048, 768, 128), "cpu": (24, 2, 32, 16, 4)}
TARGET = 450  # TFLOP/s


def _shoal(x: Tensor, up: Tensor, down: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    return grouped_experts(x, Routed(choices, weights), ExpertWeights(up, down))


def _liger(x: Tensor, up: Tensor, down: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, up, down, choices.int(), weights)


def _grouped(x: Tensor, up: Tensor, down: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    owners, order = choices.flatten().sort()
    ends = torch.searchsorted(owners, torch.arange(len(up), device=x.device), right=True).int()
    gate, linear = F.grouped_mm(x[order // choices.shape[1]], up.mT, offs=ends).chunk(2, -1)
    rows = F.grouped_mm(F.silu(gate) * linear, down.mT, offs=ends)[order.argsort()]
    return (rows.unflatten(0, choices.shape) * weights[..., None]).sum(1)


def _step(layer: Callable[..., Tensor], device: str, compiled: bool = False) -> Callable[[], float]:
    """The mean square of a few outputs stands for a loss, and waits for the step's end."""
    tokens, top_k, hidden, width, experts = SIZES[device]
    torch.manual_seed(0)
    with torch.device(device):
        x, pull = torch.randn(2, tokens, hidden).bfloat16()
        shapes = (2 * width, hidden), (hidden, width)
        up, down = ((torch.randn(experts, n, k) * k**-0.5).bfloat16() for n, k in shapes)
        scores, choices = torch.randn(tokens, experts).topk(top_k)
    weights, layer = scores.softmax(-1).bfloat16(), torch.compile(layer) if compiled else layer
    leaves = [each.requires_grad_() for each in (x, up, down, weights)]

    def step() -> float:
        out = layer(x, up, down, choices, weights)
        torch.autograd.grad(out, leaves, pull)
        return out[:64].detach().float().square().mean().item()

    return step


def rows(device: str) -> Iterator[Row]:
    """Liger comes last and by itself, as it may tune its kernels for minutes. It needs a GPU."""
    ours = {SHOAL: partial(_step, _shoal, device)}
    beside = partial(compare, "expert layer", device=device, speed=1, gap=TOLERANCE[torch.bfloat16])
    compiled = partial(_step, _grouped, device, compiled=True)
    if seconds := (yield from beside(ours | {"grouped_mm, compiled": compiled})):
        # Three matrices, three products with each, and two operations for a multiplication.
        rate = 18 * math.prod(SIZES[device][:4]) / seconds / 1e12
        met = rate >= TARGET if device == "cuda" else None
        yield Row("expert layer: rate", f"{rate:.0f} TFLOP/s", str(TARGET), met)
    if device == "cuda":
        yield from beside(ours | {"Liger": partial(_step, _liger, device)})
