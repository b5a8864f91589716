"""The grouped matmul of a device that has no better one.

Shapes: N rows, G groups, I inputs, O outputs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.devices.precision import matmul_dtype


def looped_matmul(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Map the first counts[0] of rows (N, I) by weight[0] (O, I), and so on.

    Rows past the last group give unspecified values, here and in every `grouped_matmul`.
    """
    if not torch.compiler.is_compiling():
        return _loop(rows, weight, counts)
    # The groups' sizes would end the graph, so it gets one opaque operator.
    dtype = matmul_dtype(rows)
    return torch.ops.shoal.looped_matmul(rows.to(dtype), weight.to(dtype), counts)


def _groups(rows: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    return rows.split([*sizes, len(rows) - sum(sizes)])


def _loop(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    *groups, rest = _groups(rows, counts.tolist())
    parts = [F.linear(group, matrix) for group, matrix in zip(groups, weight, strict=True)]
    return torch.cat([*parts, parts[0].new_zeros(len(rest), weight.shape[1])])


def _outer(grad: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    """Return the weight's gradient, (G, O, I)."""
    sizes = counts.tolist()
    pairs = zip(_groups(grad, sizes)[:-1], _groups(rows, sizes), strict=False)
    return torch.stack([left.T @ right for left, right in pairs])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weight, counts = ctx.saved_tensors
    for_rows = torch.ops.shoal.looped_matmul(grad, weight.mT, counts)
    return for_rows, torch.ops.shoal.looped_outer(grad, rows, counts), None


_product = torch.library.custom_op("shoal::looped_matmul", _loop, mutates_args=())
_product.register_fake(lambda rows, weight, _: rows.new_empty(rows.shape[0], weight.shape[1]))
_product.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
torch.library.custom_op("shoal::looped_outer", _outer, mutates_args=()).register_fake(
    lambda grad, rows, counts: rows.new_empty(counts.shape[0], grad.shape[1], rows.shape[1])
)
