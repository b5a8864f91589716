"""The output projection and its cross-entropy, without ever holding all the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.ops.numba import IGNORED, FusedCrossEntropy, applies


def plain_linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None
) -> Tensor:
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None
) -> Tensor:
    """The summed loss of x (tokens, hidden) @ weight (classes, hidden).T on targets (tokens,)."""
    if not applies(x, weight, bias):
        return plain_linear_cross_entropy(x, weight, targets, bias)
    known = (targets == IGNORED) | ((targets >= 0) & (targets < len(weight)))
    if targets.shape != x.shape[:1] or not known.all():
        raise IndexError(f"expected {len(x)} targets from 0 to {len(weight) - 1}")
    wanted = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, weight, bias)
    )
    return FusedCrossEntropy.apply(x, weight, bias, targets, wanted)
