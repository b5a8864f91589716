"""Runs a family's RMSNorm and rotary positions on Shoal's kernels, where they compute the same.

transformers has no registry for rotary positions: its attention layers call a function of their
module. So a layer that trains runs its own code with that one name bound anew.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.ops import rms_norm, rotate
from shoal.subclass import extend, original_class

_NAME = "apply_rotary_pos_emb"
# The homes of decorators that only rename options, or put another kernel in this very place.
_SKIPPED = ("transformers.utils.deprecation", "kernels.")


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


def fuse_rotary(model: nn.Module) -> None:
    for module in model.modules():
        kind: Any = original_class(module)
        # The rebound code would bypass what an earlier subclass adds.
        if _rebound(kind) is not None and kind is type(module):
            extend(module, _FusedRotary)


@cache
def _rebound(kind: Any) -> Callable[..., Any] | None:
    """Return the class's `forward`, with the name bound anew, if it calls that function."""
    forward: Any = kind.forward
    while hasattr(forward, "__wrapped__") and forward.__globals__["__name__"].startswith(_SKIPPED):
        forward = forward.__wrapped__
    if not (inspect.isfunction(forward) and _NAME in forward.__code__.co_names):
        return None
    names = {**forward.__globals__, _NAME: partial(_rotated, forward.__globals__.get(_NAME))}
    fused = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    fused.__kwdefaults__ = forward.__kwdefaults__
    return fused


class _FusedRotary(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the family's own code, and generation may use a renamed option.
        if torch.compiler.is_compiling() or "packed_batch" not in kwargs:
            return super().forward(*args, **kwargs)
        kind: Any = original_class(self)
        fused: Any = _rebound(kind)
        return fused(self, *args, **kwargs)


def _rotated(theirs: Any, *args: Any, **kwargs: Any) -> Any:
    """Rotate queries and keys (batch, heads, seq, size) by cos and sin (batch or 1, seq, any)."""
    if not kwargs and [getattr(x, "ndim", None) for x in args] == [4, 4, 3, 3]:
        query, key, cos, sin = args
        fits = query.shape[2:] == key.shape[2:] and cos.shape[1] == query.shape[2]
        if (
            fits
            and not cos.requires_grad
            and (halves := _halves(theirs, key.shape[3], cos.shape[2]))
        ):
            return _ours(halves, query, key, cos, sin)
    return theirs(*args, **kwargs)


def _ours(halves: int, query: Tensor, key: Tensor, *angles: Tensor) -> tuple[Tensor, ...]:
    cos, sin = (x.reshape(-1, halves, x.shape[2] // halves) for x in angles)
    return tuple(rotate(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (query, key))


@cache
def _halves(theirs: Any, size: int, angles: int) -> int:
    """Return 2 if each element of a pair has an angle, 1 if they share it, and else 0."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    given = [draw(1, 2, 3, size), draw(1, 1, 3, size), draw(1, 3, angles), draw(1, 3, angles)]
    for halves in (2, 1):
        try:
            ours = _ours(halves, *(x.double() for x in given))
            torch.testing.assert_close(theirs(*given), tuple(x.float() for x in ours))
        except (AssertionError, RuntimeError, TypeError):
            continue
        return halves
    return 0
