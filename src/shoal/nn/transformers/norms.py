"""Runs a family's RMSNorm on Shoal's kernel, if it is found to compute the same."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.ops import rms_norm
from shoal.subclass import extend


def fuse_norms(model: nn.Module) -> None:
    for module in model.modules():
        if (form := _form_of(module)) is not None:
            extend(module, _FusedNorm)
            vars(module)["_rms_form"] = form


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
    theirs = torch.func.functional_call(norm, {"weight": weight}, x).float()
    for offset in (0, 1):
        if torch.allclose(theirs, F.rms_norm(x, weight.shape, weight + offset, eps)):
            return eps, offset
    return None


class _FusedNorm(nn.Module):
    """Its result has the input's dtype, so a weight in fp32 does not upcast a stream in bf16."""

    weight: Tensor
    _rms_form: tuple[float, int]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        (x,), weight, (eps, offset) = (*args, *kwargs.values()), self.weight, self._rms_form
        if x.dtype == torch.float64 or x.shape[-1:] != weight.shape:
            return super().forward(x)
        return rms_norm(x, weight + offset if offset else weight, eps)
