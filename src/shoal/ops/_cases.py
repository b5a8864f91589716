"""A small problem for each Triton operation, on which a card checks it against the reference.

Sizes leave tiles partly empty. Nothing here draws from torch's own generator.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.ops import triton
from shoal.ops._cross_entropy import TRITON, ChunkedCrossEntropy, plain_linear_cross_entropy
from shoal.ops._dropout import plain_dropout
from shoal.ops._experts import plain_experts
from shoal.ops._packed_attention import Lengths, flash_packed_attention, plain_packed_attention
from shoal.ops._rows import plain_collect
from shoal.ops.numba import IGNORED, Drop, ExpertWeights

# Of a result's or a gradient's norm: five roundings' worth.
TOLERANCE = {dtype: 5 * torch.finfo(dtype).eps for dtype in (torch.bfloat16, torch.float16)}


class Draws:
    def __init__(self, device: torch.device) -> None:
        self.device, self._source = device, torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._source, device="cpu").to(self.device)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._source, device="cpu").to(self.device)


class Case(NamedTuple):
    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    inputs: list[Tensor]


def experts(draw: Draws, gated: int, hidden: int = 144, width: int = 160, count: int = 150) -> Case:
    choices = draw.integers(-1, 3, count, 3)
    choices = choices.masked_fill(choices == 1, 3)  # One expert is idle.
    shapes: dict[str, tuple[int, ...]] = {"up": (width, hidden), "down": (hidden, width)}
    shapes |= {"gate": (width, hidden)} if gated else {"up_bias": (width,), "down_bias": (hidden,)}
    stacks = [draw.normal(4, *shape) * shape[-1] ** -0.5 for shape in shapes.values()]

    def run(function: Callable[..., Tensor], x: Tensor, weights: Tensor, *stacks: Tensor) -> Tensor:
        named = ExpertWeights(**dict(zip(shapes, stacks, strict=True)))
        return function(x, choices, weights.float(), named, routes=choices.numel())

    inputs = [draw.normal(count, hidden), draw.normal(count, 3), *stacks]
    return Case(partial(run, triton.grouped_experts), partial(run, plain_experts), inputs)


def rows(draw: Draws, hidden: int = 144) -> Case:
    wanted = draw.integers(0, 2, 3, 19).bool()
    places = torch.where(wanted, wanted.flatten().cumsum(0).view(3, 19) - 1, -1).T
    routes = wanted.nonzero()[:, 1], places
    return Case(
        lambda x: triton.Collect.apply(x, *routes, x.dtype),
        lambda x: plain_collect(x, *routes, x.dtype),
        [draw.normal(len(routes[0]), hidden)],
    )


def dropout(draw: Draws, width: int = 144) -> Case:
    keys = draw.integers(-(2**63), 2**63 - 1, 19)
    return Case(
        lambda x: triton.KeyedDropout.apply(x, keys, 0.3),
        lambda x: plain_dropout(x, keys, 0.3),
        [draw.normal(19, width)],
    )


def attention(draw: Draws, size: int, drops: int) -> Case:
    queries, keys = (
        Lengths(torch.tensor(counts, device=draw.device), max(counts))
        for counts in ([3, 1, 70], [40, 1, 75])
    )
    drop = Drop(0.2, draw.integers(-(2**63), 2**63 - 1, 74), 3) if drops else None
    return Case(
        partial(flash_packed_attention, queries=queries, keys=keys, drop=drop),
        partial(plain_packed_attention, queries=queries, keys=keys, drop=drop),
        [draw.normal(74, 2, size), *draw.normal(2, 116, 2, size)],
    )


def cross_entropy(draw: Draws, classes: int = 4112) -> Case:
    targets = draw.integers(0, classes, 6)
    targets[::3] = IGNORED
    return Case(
        lambda x, w, b: ChunkedCrossEntropy.apply(
            x, w, b, targets, x.dtype, TRITON, None, True, True
        ),
        lambda x, w, b: plain_linear_cross_entropy(x, w, targets, b),
        [draw.normal(6, 16), draw.normal(classes, 16) / 4, draw.normal(classes)],
    )


CASES: dict[str, Callable[..., Case]] = {
    case.__name__: case for case in (experts, rows, dropout, attention, cross_entropy)
}


def outcome(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The result, and the inputs' gradients."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    pull = Draws(out.device).normal(*out.shape).bfloat16().to(out.dtype)
    # The caller may be the card's own backward thread, which would wait for itself.
    with torch.autograd.set_multithreading_enabled(False):
        return [out.detach(), *torch.autograd.grad(out, leaves, pull)]


def error_of(operation: str, device: torch.device, dtype: torch.dtype, *variant: int) -> float:
    """The largest relative difference from the reference, which runs in fp32."""
    case = CASES[operation](Draws(device), *variant)
    inputs = [x.to(dtype) for x in case.inputs]
    expected = outcome(case.reference, [x.float() for x in inputs])
    pairs = zip(outcome(case.kernel, inputs), expected, strict=True)
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())
