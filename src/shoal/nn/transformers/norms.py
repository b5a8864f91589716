"""Runs a family's RMSNorm on Shoal's kernel, if it is found to compute the same."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.ops import rms_norm
from shoal.parallel import swap_parameters, wrap_forward


def fuse_norms(model: nn.Module) -> None:
    for module in model.modules():
        if (form := _form_of(module)) is not None:
            wrap_forward(module, partial(_normed, module, *form))


def _form_of(norm: Any) -> tuple[float, int] | None:
    """Return its epsilon and what it adds to its weight, unless it centres or takes a gate."""
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if not (
        isinstance(eps, float)
        and type(norm).__module__.startswith("transformers.")
        and [(name, p.dim()) for name, p in norm.named_parameters()] == [("weight", 1)]
        and list(inspect.signature(norm.forward).parameters) in (["hidden_states"], ["x"])
    ):
        return None
    steps = torch.arange(len(norm.weight), dtype=torch.float32, device="cpu")
    x, weight = (steps.sqrt() * eps**0.5)[None, None], steps.cos()
    with swap_parameters(norm, weight=weight):
        theirs = norm.forward(x).float()
    for offset in (0, 1):
        if torch.allclose(theirs, F.rms_norm(x, weight.shape, weight + offset, eps)):
            return eps, offset
    return None


def _normed(
    norm: Any, eps: float, offset: int, forward: Any, /, *args: Any, **kwargs: Any
) -> Tensor:
    """The result has the input's dtype, so a weight in fp32 does not widen a stream in bf16."""
    (x,), weight = (*args, *kwargs.values()), norm.weight
    if x.dtype == torch.float64 or x.shape[-1:] != weight.shape:
        return forward(x)
    return rms_norm(x, weight + offset if offset else weight, eps)
