"""Runs a family's rotary positions on Shoal's kernel, if they are found to compute the same.

transformers has no registry for them: its attention layers call a function of their module. So a
layer that trains runs its own code with that one name bound anew, and the module stays as it is.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from shoal.ops import rotate
from shoal.subclass import extend, original_class

_NAME = "apply_rotary_pos_emb"
# The homes of decorators that only rename options, or put another kernel in this very place.
_SKIPPED = ("transformers.utils.deprecation", "kernels.")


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
    """For queries and keys (batch, heads, seq, size), and cos and sin (batch or 1, seq, any)."""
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
