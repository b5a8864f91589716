"""The output projection and its cross-entropy, a few rows of logits at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shoal.ops.numba.matmul import matmul
from shoal.ops.numba.runtime import ELEMENT_WORK, Array, array, kernel, run_parts, split
from shoal.ops.numba.softmax import softmax_row

IGNORED = -100
_ROWS_AT_ONCE = 512


@kernel
def _to_gradients(logits: Array, targets: Array, losses: Array) -> None:
    """Fill `losses`, and replace each row of logits by its loss's gradient."""
    for row in range(len(logits)):
        if targets[row] == IGNORED:
            losses[row] = 0
            logits[row] = 0
        else:
            chosen = logits[row, targets[row]]
            losses[row] = softmax_row(logits[row], np.float32(1)) - chosen
            logits[row, targets[row]] -= 1


def _score(logits: Array, targets: Array, losses: Array) -> None:
    run_parts(
        split(len(logits), ELEMENT_WORK * logits.shape[1]),
        lambda _, a, b: _to_gradients(logits[a:b], targets[a:b], losses[a:b]),
    )


class FusedCrossEntropy(torch.autograd.Function):
    """Takes the gradients during the forward pass, while each chunk of logits is in the cache."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, wanted: bool,
        rounds: bool,
    ) -> Tensor:  # fmt: skip
        losses = x.new_empty(len(x))
        scratch = x.new_empty(min(len(x), _ROWS_AT_ONCE), len(weight))
        if wanted:
            grad_x = x.new_empty(x.shape)
            grad_weight = x.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
            grad_bias = None if bias is None else torch.zeros_like(bias)
            ctx.save_for_backward(grad_x, grad_weight, grad_bias)
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            logits = matmul(x[rows], weight.T, scratch[: len(x[rows])], rounds=rounds)
            if bias is not None:
                logits += bias
            _score(array(logits), array(targets[rows]), array(losses[rows]))
            if wanted:
                matmul(logits, weight, grad_x[rows], rounds=rounds)
                if grad_weight is not None:
                    matmul(logits.T, x[rows], grad_weight, start > 0, rounds)
                if grad_bias is not None:
                    grad_bias += logits.sum(0)
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if each is None else each * grad for each in ctx.saved_tensors), *[None] * 3
