"""Frozen weights, which are stored in fewer bits than their matmuls take, and decoded on use.

A quantized matrix is a row of codes and a row of scales for each output, both as bytes. A value is
its code's entry in a table times its block's scale, taken in fp32 and rounded to the format's
dtype. So any rows, and any run of columns, decode alone. Shapes: O outputs, I inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from shoal.opaque import opaque

# The quantiles of a normal distribution that QLoRA defines, as bitsandbytes has them.
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

FP32, E8M0, RELATIVE = range(3)
"""How a row stores its scales: each in fp32; each as the exponent byte of a power of two; or the
largest in fp32, and then a byte for each, whose lowest bit is the sign, and whose others count
sixteenths of an octave down from the largest."""
STEP_BITS = 19
"""Where such a sixteenth lies in the bits of an fp32 number."""


class Format(NamedTuple):
    name: Literal["nf4", "mxfp4", "fp8"]
    block: int
    """How many inputs share a scale. A row's last block may be short."""
    scales: int
    dtype: torch.dtype = torch.bfloat16
    """What decoded values are rounded to."""

    @property
    def per_byte(self) -> int:
        return 1 if self.name == "fp8" else 2

    def scale_bytes(self, inputs: int) -> int:
        """Return how many bytes the scales of a row take."""
        blocks = -(-inputs // self.block)
        return {FP32: 4 * blocks, E8M0: blocks, RELATIVE: 4 + blocks}[self.scales]

    def table(self) -> Tensor:
        """Return the (256, per_byte) values of each byte of codes."""
        each = torch.arange(256, device="cpu")
        if self.name == "fp8":
            return each.to(torch.uint8).view(torch.float8_e4m3fn).float()[:, None]
        is_nf4, halves = self.name == "nf4", [each % 16, each // 16]
        values = NF4 if is_nf4 else (*_E2M1, *(-value for value in _E2M1))
        codes = torch.stack(halves[::-1] if is_nf4 else halves, 1)
        return torch.tensor(values, dtype=torch.float32, device="cpu")[codes]

    def decoded_scales(self, scales: Tensor) -> Tensor:
        """Return (..., blocks) in fp32, for their bytes."""
        if self.scales == E8M0:
            return (scales.int() << 23).view(torch.float32)
        # A view as words needs aligned memory.
        words = scales if self.scales == FP32 else scales[..., :4]
        words = words.clone(memory_format=torch.contiguous_format).view(torch.int32)
        if self.scales == RELATIVE:
            own = scales[..., 4:].int()
            words = words - (own >> 1 << STEP_BITS) | own << 31
        return words.view(torch.float32)


@dataclass(frozen=True)
class FrozenWeight:
    """A matrix (O, I) or a stack (experts, O, I), in bf16 or in a quantized `format`."""

    data: Tensor
    """The values in bf16, or (..., O, I / per_byte) bytes of codes."""
    format: Format | None = None
    scales: Any = None
    """(..., O, bytes), for whole rows even if `data` has only some of their columns."""
    table: Any = None
    """The format's, on the same device."""
    first: int = 0
    """The column of the unsplit matrix at which `data` begins."""
    is_transposed: bool = False
    """Whether it stands for (..., I, O), as `mT` makes it."""

    @property
    def shape(self) -> torch.Size:
        *stack, outputs, columns = self.data.shape
        sizes = [outputs, columns * (self.format.per_byte if self.format else 1)]
        return torch.Size([*stack, *(sizes[::-1] if self.is_transposed else sizes)])

    @property
    def mT(self) -> "FrozenWeight":
        return replace(self, is_transposed=not self.is_transposed)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, experts: slice) -> "FrozenWeight":
        """Return some experts of a quantized stack."""
        return replace(self, data=self.data[experts], scales=self.scales[experts])


Weight: TypeAlias = Tensor | FrozenWeight


def as_frozen(weight: Weight, dtype: torch.dtype) -> FrozenWeight | None:
    """Return the weight as a frozen one, if matmuls in `dtype` have to decode it."""
    if isinstance(weight, FrozenWeight):
        return weight
    in_bf16 = weight.dtype == torch.bfloat16 and not weight.requires_grad
    return FrozenWeight(weight) if in_bf16 and dtype.itemsize > 2 else None


def save_weights(ctx: Any, *values: Weight | None) -> None:
    """Save values for the backward pass, of which some may be frozen weights."""
    ctx.frozen = [x if isinstance(x, FrozenWeight) else None for x in values]
    ctx.save_for_backward(*(None if isinstance(x, FrozenWeight) else x for x in values))


def saved_weights(ctx: Any, grad: Tensor) -> list[Any]:
    """Return what `save_weights` was given, in the backward pass that has got `grad`."""
    pairs = zip(ctx.saved_tensors, ctx.frozen, strict=True)
    return [tensor if frozen is None else _for_backward(frozen, grad) for tensor, frozen in pairs]


@opaque(lambda table, _: torch.empty_like(table))
def _table_after(table: Tensor, grad: Tensor) -> Tensor:
    return table.clone()


def _for_backward(weight: FrozenWeight, grad: Tensor) -> FrozenWeight:
    """Make its decoding wait for `grad`, or the compiler would keep the forward pass's values."""
    if weight.format is None or not torch.compiler.is_compiling():
        return weight
    return replace(weight, table=_table_after(weight.table, grad))


def plain_decode(weight: FrozenWeight, dtype: torch.dtype) -> Tensor:
    """Return its values in `dtype`."""
    values = weight.data
    if (form := weight.format) is not None:
        codes = weight.table.index_select(0, values.flatten().int())
        values = codes.view(*values.shape[:-1], values.shape[-1] * form.per_byte)
        skipped, scales = weight.first % form.block, form.decoded_scales(weight.scales)
        scales = scales[..., weight.first // form.block :].repeat_interleave(form.block, -1)
        values = values.mul_(scales.narrow(-1, skipped, values.shape[-1])).to(form.dtype)
    return values.to(dtype).mT if weight.is_transposed else values.to(dtype)


class FrozenMatmul(torch.autograd.Function):
    """`matmul(x, decode(weight, dtype))`, whose backward pass decodes again and keeps no copy."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: FrozenWeight, dtype: torch.dtype,
        decode: Callable[[FrozenWeight, torch.dtype], Tensor],
        matmul: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:  # fmt: skip
        ctx.weight, ctx.decode, ctx.matmul = weight, decode, matmul
        return matmul(x, decode(weight, dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values = ctx.decode(_for_backward(ctx.weight, grad).mT, grad.dtype)
        return ctx.matmul(grad, values), None, None, None, None
