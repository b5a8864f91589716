"""A small problem for each GPU kernel, on which a GPU checks it against the reference.

Sizes leave tiles partly empty. Nothing here draws from torch's own generator.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.ops import triton
from shoal.ops.attend import keyed_attention
from shoal.ops.cross_entropy import TRITON, ChunkedCrossEntropy, plain_linear_cross_entropy
from shoal.ops.expert_weights import GELU, Activation, ExpertWeights, Formula, Lora
from shoal.ops.experts import Routed, plain_experts
from shoal.ops.flash import flash_attention as by_flash
from shoal.ops.flex import flex_attention as by_flex
from shoal.ops.frozen import E8M0, FP32, RELATIVE, Format, FrozenWeight, plain_decode
from shoal.ops.keyed_dropout import plain_dropout
from shoal.ops.norms import plain_rms_norm
from shoal.ops.numba import IGNORED
from shoal.ops.padded_attention import plain_attention
from shoal.ops.rotary import plain_rotate
from shoal.ops.rows import plain_collect
from shoal.ops.sequences import Attending, Drop, Sequences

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


def experts(
    draw: Draws, layout: int, transposed: int = 0, biased: int = 0, adapted: int = 0,
    squared: int = 0, hidden: int = 144, width: int = 160, count: int = 150, rank: int = 20,
) -> Case:  # fmt: skip
    """Return the experts' case.

    `layout` is 0 without a gate, 1 for a joined one, 2 if interleaved and 3 if it lies apart.
    """
    choices = draw.integers(-1, 3, count, 3)
    choices = choices.masked_fill(choices == 1, 3)  # One expert is idle.
    outputs = width * (2 if layout in (1, 2) else 1)
    shapes: dict[str, tuple[int, ...]] = {"up": (outputs, hidden), "down": (hidden, width)}
    shapes |= {"gate": (width, hidden)} if layout == 3 else {}
    shapes |= {"up_bias": (outputs,), "down_bias": (hidden,)} if biased else {}
    if adapted:
        shapes |= {"in_a": (rank, hidden), "up_b": (outputs, rank), "down_a": (rank, width)}
        shapes |= {"down_b": (hidden, rank)} | ({"gate_b": (width, rank)} if layout == 3 else {})
    stacks = [draw.normal(4, *shape) * shape[-1] ** -0.5 for shape in shapes.values()]
    stacks[:2] = [stack.mT.contiguous().mT if transposed else stack for stack in stacks[:2]]
    # At a limit, rounding would decide between a gradient and none.
    formula = Formula(1.702, shift=1.0) if layout else GELU.formula
    activation = Activation(Formula(squared=True) if squared else formula, layout == 2)

    def parts(stacks: tuple[Tensor, ...]) -> tuple[ExpertWeights, Activation, Lora | None]:
        named: Any = dict(zip(shapes, stacks, strict=True))
        weights = ExpertWeights._make(map(named.get, ExpertWeights._fields))
        lora = Lora._make([*map(named.get, Lora._fields[:5]), 0.5]) if adapted else None
        return weights, activation, lora

    def kernel(x: Tensor, weights: Tensor, *stacks: Tensor) -> Tensor:
        given = x, choices, weights.float(), *parts(stacks)
        return triton.grouped_experts(*given, choices.numel(), x.dtype)

    def reference(x: Tensor, weights: Tensor, *stacks: Tensor) -> Tensor:
        return plain_experts(x, Routed(choices, weights), *parts(stacks))

    return Case(kernel, reference, [draw.normal(count, hidden), draw.normal(count, 3), *stacks])


def quantized(draw: Draws, form: Format, *shape: int, first: int = 0) -> FrozenWeight:
    """Return a weight of any codes, whose values are small, from its `first` column on."""
    *rows, inputs = shape
    codes = draw.integers(0, 256, *rows, (inputs - first) // form.per_byte)
    codes = codes.masked_fill(codes % 128 == 127, 0) if form.name == "fp8" else codes  # Those: NaN.
    largest, blocks = form.table().nan_to_num().max(), -(-inputs // form.block)
    scales = (1 + draw.normal(*rows, blocks).abs()) / float(largest * inputs**0.5)
    if form.scales == FP32:
        scales = scales.view(torch.uint8)
    elif form.scales == E8M0:
        scales = scales.view(torch.int32) >> 23
    else:
        steps = draw.integers(0, 40, *rows, blocks)
        scales = torch.cat([scales[..., :1].contiguous().view(torch.uint8), steps], -1)
    given = codes.to(torch.uint8), form, scales.to(torch.uint8), form.table().to(draw.device)
    return FrozenWeight(*given, first)


def decode(draw: Draws, per_byte: int = 2, scales: int = RELATIVE) -> Case:
    form = Format("nf4" if per_byte == 2 else "fp8", 64, scales)
    weight = quantized(draw, form, 3, 37, 208, first=48)
    return Case(
        lambda x: x * triton.decode(weight, x.dtype),
        lambda x: x * plain_decode(weight, x.dtype),
        [draw.normal(3, 37, 160)],
    )


def rms_norm(draw: Draws, width: int = 144) -> Case:
    inputs = [draw.normal(37, width), draw.normal(width)]
    return Case(
        lambda x, w: triton.RMSNorm.apply(x, w, 0.1), partial(plain_rms_norm, eps=0.1), inputs
    )


def rotary(draw: Draws, size: int = 56, pairs: int = 20, halves: int = 2) -> Case:
    cos, sin = draw.normal(2, 7, halves, pairs)
    return Case(
        lambda x: triton.Rotation.apply(x, cos, sin, False),
        lambda x: plain_rotate(x, cos, sin),
        [draw.normal(3, 7, 5, size)],
    )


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


def attention(draw: Draws, size: int) -> Case:
    queries, keys = (Sequences.of(n, draw.device) for n in ([3, 1, 70], [40, 1, 75]))
    drop = Drop(0.2, draw.integers(-(2**63), 2**63 - 1, 74), 3)
    how = Attending(queries, keys, True, False, None, size**-0.5, None, drop)
    kernel, reference = (
        partial(f, sinks=None, how=how) for f in (keyed_attention, plain_attention)
    )
    return Case(kernel, reference, [draw.normal(74, 2, size), *draw.normal(2, 116, 2, size)])


def _causal(draw: Draws, kernel: Callable[..., Tensor], *sizes: int, cap: float | None) -> Case:
    packed = Sequences.of([150, 1, 70], draw.device)
    how = Attending(packed, packed, True, True, 40, 0.8 * sizes[0] ** -0.5, cap, None)
    inputs = [
        draw.normal(221, n, size) for n, size in ((4, sizes[0]), (2, sizes[0]), (2, sizes[1]))
    ]
    inputs.append(draw.normal(4) + 3)
    return Case(partial(kernel, how=how), partial(plain_attention, how=how), inputs)


def flash_attention(draw: Draws, size: int) -> Case:
    return _causal(draw, by_flash, size, size, cap=None)


def flex_attention(draw: Draws, key_size: int, value_size: int) -> Case:
    return _causal(draw, by_flex, key_size, value_size, cap=2.0)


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
    case.__name__: case
    for case in (
        *(experts, decode, rows, dropout, rms_norm, rotary, cross_entropy),
        *(attention, flash_attention, flex_attention),
    )
}


def outcome(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Return the result, and the inputs' gradients."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    pull = Draws(out.device).normal(*out.shape).bfloat16().to(out.dtype)
    # The caller may be the GPU's own backward thread, which would wait for itself.
    with torch.autograd.set_multithreading_enabled(False):
        return [out.detach(), *torch.autograd.grad(out, leaves, pull)]


def error_of(operation: str, device: torch.device, dtype: torch.dtype, *variant: int) -> float:
    """Return the largest relative difference from the reference, which runs in fp32."""
    case = CASES[operation](Draws(device), *variant)
    inputs = [x.to(dtype) for x in case.inputs]
    expected = outcome(case.reference, [x.float() for x in inputs])
    pairs = zip(outcome(case.kernel, inputs), expected, strict=True)
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())
