"""The two passes over a chunk of logits (rows, classes), neither of which copies it."""

import torch
from torch import Tensor

from shoal.ops.triton.launch import launch, tiles

_COLUMNS = 4096


def summarize_logits(logits: Tensor, targets: Tensor) -> Tensor:
    rows, classes = logits.shape
    out = logits.new_empty(2, rows, dtype=torch.float32)
    launch("summarize", [rows], [logits, targets], [out], [rows, classes, _COLUMNS], warps=8)
    return out


def to_gradients(logits: Tensor, targets: Tensor, totals: Tensor, factors: Tensor) -> Tensor:
    rows, classes = logits.shape
    grid, reads = [rows, tiles(classes, _COLUMNS)], [targets, totals.contiguous(), factors]
    launch("to_gradients", grid, reads, [logits], [classes, _COLUMNS], warps=8)
    return logits
