"""A softmax in place that also gives the logsumexp, for losses that take their own gradient."""

import torch
from torch import Tensor

from shoal.ops.backends import CPU, Operation, on_numba
from shoal.ops.numba import array, softmax_rows


def plain_softmax_(logits: Tensor) -> Tensor:
    totals = logits.logsumexp(1)
    logits.sub_(totals[:, None]).exp_()
    return totals


_SOFTMAX = Operation(plain_softmax_)


@_SOFTMAX.on(CPU)
def _by_numba(logits: Tensor) -> Tensor | None:
    fits = logits.is_contiguous() and logits.numel() and on_numba(logits)
    return torch.from_numpy(softmax_rows(array(logits))) if fits else None


def softmax_(logits: Tensor) -> Tensor:
    """Replace (rows, classes) logits by their softmax, and return the (rows,) logsumexps.

    Each row needs one finite logit. It takes no part in autograd.
    """
    return _SOFTMAX(logits.device, logits.dtype, logits)
