"""The output projection and its cross-entropy, without ever holding all the logits.

Shapes: T tokens, R of them in a chunk, H hidden, V classes on this rank.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.devices import matmul_dtype, without_autocast
from shoal.ops import triton
from shoal.ops.backends import on_numba, on_triton, upcast, uses_bf16_matmul
from shoal.ops.numba import IGNORED, FusedCrossEntropy, matmul

# A chunk stays in a CPU's cache. On a GPU it must outweigh a pass over the weight's gradient.
_ROWS_ON_HOST, _ROWS_ON_GPU = 512, 4096


class ClassShare(NamedTuple):
    """For a weight that has only some of the classes, while other ranks have the rest."""

    first: int
    classes: int
    gather: Callable[[Tensor], Tensor]
    """Stacks all ranks' tensors."""


class Kernels(NamedTuple):
    """A back end. Targets (R,) outside the V classes belong to none of them."""

    matmul: Callable[[Tensor, Tensor], Tensor]
    summarize: Callable[[Tensor, Tensor], Tensor]
    """(2, R) for logits and targets: each row's logsumexp, and its target's logit or 0."""
    to_gradients: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """Also takes the logsumexps over all ranks, and rows' factors. It may overwrite the logits."""


def _at_least_fp32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _summarize(logits: Tensor, targets: Tensor) -> Tensor:
    logits, places = _at_least_fp32(logits), targets.clamp(0, logits.shape[1] - 1)
    chosen = logits.gather(1, places[:, None])[:, 0].where(places == targets, 0)
    return torch.stack([logits.logsumexp(1), chosen])


def _to_gradients(logits: Tensor, targets: Tensor, totals: Tensor, factors: Tensor) -> Tensor:
    shares, places = _at_least_fp32(logits).sub_(totals[:, None]).exp_(), targets.clamp(min=0)
    places = places.clamp(max=logits.shape[1] - 1)
    shares.scatter_add_(1, places[:, None], -(places == targets).to(shares.dtype)[:, None])
    return shares.mul_(factors[:, None]).to(logits.dtype)


PLAIN = Kernels(torch.mm, _summarize, _to_gradients)
NUMBA = PLAIN._replace(matmul=matmul)
ROUNDING = PLAIN._replace(matmul=partial(matmul, rounds=True))
TRITON = Kernels(torch.mm, triton.summarize_logits, triton.to_gradients)


def plain_linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None
) -> Tensor:
    logits = _at_least_fp32(F.linear(x, weight, bias))
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    share: ClassShare | None = None,
    summed: bool = True,
) -> Tensor:
    """Return the loss of x (T, H) @ weight (V, H).T on targets (T,): its sum, or each token's."""
    _require_known(targets, len(x), share.classes if share else len(weight))
    wanted = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, weight, bias)
    )
    x, bias, rounds = upcast(x), bias if bias is None else upcast(bias), uses_bf16_matmul(x)
    if not on_numba(x, bias, matrices=[weight]):
        dtype = matmul_dtype(x)
        kernels = TRITON if on_triton("cross_entropy", x.device, dtype) else PLAIN
    elif share is None and summed:
        return FusedCrossEntropy.apply(x, weight, bias, targets, wanted, rounds)
    else:
        dtype, kernels = x.dtype, ROUNDING if rounds else NUMBA
    return ChunkedCrossEntropy.apply(
        x, weight, bias, targets, dtype, kernels, share, wanted, summed
    )


def chunks_of(x: Tensor) -> list[slice]:
    """Runs of rows whose logits are few enough to hold."""
    each = _ROWS_ON_HOST if x.is_cpu else _ROWS_ON_GPU
    return [slice(start, start + each) for start in range(0, len(x), each)]


def _require_known(targets: Tensor, count: int, classes: int) -> None:
    known = (targets == IGNORED) | ((targets >= 0) & (targets < classes))
    if targets.shape != (count,) or (targets.is_cpu and not known.all()):
        raise IndexError(f"expected {count} targets from 0 to {classes - 1}")
    if not targets.is_cpu:  # The GPU checks an index itself, and the host need not wait.
        known.new_ones(1).index_select(0, (~known).long())


class ChunkedCrossEntropy(torch.autograd.Function):
    """Takes the gradients during the forward pass, so that no logit is computed twice.

    In fp16 they would underflow there, so they wait for the backward pass and its loss scale.
    Those of losses that are not summed wait too, for the factor that each gets.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        dtype: torch.dtype, kernels: Kernels, share: ClassShare | None, wanted: bool, summed: bool,
    ) -> Tensor:  # fmt: skip
        matrix = weight if kernels in (NUMBA, ROUNDING) else weight.to(dtype)
        inputs = [x.to(dtype), matrix, None if bias is None else bias.to(dtype)]
        inputs += [targets - (share.first if share else 0), targets != IGNORED]
        ctx.kernels, ctx.later = kernels, dtype == torch.float16 or not summed
        head = _Head(kernels, ctx.needs_input_grad[:3] if wanted and not ctx.later else (), *inputs)
        summaries = x.new_empty(2, len(x), dtype=head.wide)
        with without_autocast(x.device):
            for rows, logits in head.chunks():
                summary = kernels.summarize(logits, head.targets[rows])
                if share is not None:
                    totals, chosen = share.gather(summary).unbind(1)
                    summary = torch.stack([totals.logsumexp(0), chosen.sum(0)])
                summaries[:, rows] = summary
                head.add_gradients(rows, logits, summary[0], 1.0)
        ctx.save_for_backward(*([summaries[0], *inputs] if ctx.later else head.grads))
        losses = (summaries[0] - summaries[1]) * head.counted
        return losses.sum() if summed else losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.later:
            return *(None if t is None else t * grad for t in ctx.saved_tensors), *[None] * 6
        totals, *inputs = ctx.saved_tensors
        head = _Head(ctx.kernels, ctx.needs_input_grad[:3], *inputs)
        with without_autocast(grad.device):
            for rows, logits in head.chunks():
                head.add_gradients(rows, logits, totals[rows], grad.expand(len(totals))[rows])
        return *head.grads, *[None] * 6


class _Head:
    """One sweep over the chunks, which sums the `wanted` gradients of x, weight and bias."""

    def __init__(self, kernels: Kernels, wanted: tuple[bool, ...], *inputs: Any) -> None:
        self.kernels, (self.x, self.weight, self.bias, self.targets, self.counted) = kernels, inputs
        self.wide = torch.promote_types(self.x.dtype, torch.float32)
        self.grads = [
            tensor.new_zeros(tensor.shape, dtype=self.wide) if needed else None
            for tensor, needed in zip(inputs, wanted or [False] * 3, strict=False)
        ]

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        for rows in chunks_of(self.x):
            logits = self.kernels.matmul(self.x[rows], self.weight.T)
            yield rows, logits if self.bias is None else logits.add_(self.bias)

    def add_gradients(
        self, rows: slice, logits: Tensor, totals: Tensor, factor: Tensor | float
    ) -> None:
        for_x, for_weight, for_bias = self.grads
        if for_x is None and for_weight is None and for_bias is None:
            return
        factors = self.counted[rows].to(self.wide) * factor
        grad = self.kernels.to_gradients(logits, self.targets[rows], totals, factors)
        if for_x is not None:
            for_x[rows] = self.kernels.matmul(grad, self.weight)
        if for_weight is not None:
            for_weight += self.kernels.matmul(grad.T, self.x[rows])
        if for_bias is not None:
            for_bias += grad.sum(0, dtype=self.wide)
