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
        if _is_usual(module):
            wrap_forward(module, partial(_normed, module))


def _is_usual(norm: Any) -> bool:
    """Some add 1 to the weight, centre the values, or take a gate."""
    if not (
        isinstance(getattr(norm, "variance_epsilon", None), float)
        and [(name, p.dim()) for name, p in norm.named_parameters()] == [("weight", 1)]
        and list(inspect.signature(norm.forward).parameters) == ["hidden_states"]
    ):
        return False
    steps = torch.arange(len(norm.weight), dtype=torch.float32, device="cpu")
    x, weight = (steps.sqrt() * norm.variance_epsilon**0.5)[None, None], steps.cos()
    with swap_parameters(norm, weight=weight):
        theirs = norm.forward(x).float()
    return torch.allclose(theirs, F.rms_norm(x, weight.shape, weight, norm.variance_epsilon))


def _normed(norm: Any, forward: Any, hidden_states: Tensor) -> Tensor:
    """In other precisions, families differ in where they round."""
    x, weight = hidden_states, norm.weight
    if x.dtype == weight.dtype == torch.float32 and x.shape[-1:] == weight.shape:
        return rms_norm(x, weight, norm.variance_epsilon)
    return forward(x)
