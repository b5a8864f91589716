"""Kernels for a trace: they take fake tensors, allocate what they would, and compute nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from shoal.ops import attend, backends, work
from shoal.ops.numba import Array
from shoal.ops.sequences import Attending, pairs_seen


class _IdleFlex(torch.autograd.Function):
    """The memory and the work of `flex_attention`, which a trace cannot compile."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, how: Attending
    ) -> Tensor:
        lengths = zip(how.queries.lengths, how.keys.lengths, strict=True)
        pairs = sum(pairs_seen(*each, how.causal, how.window) for each in lengths)
        ctx.multiplications, out = (
            pairs * query[0].numel(),
            query.new_empty(*query.shape[:2], value.shape[2]),
        )
        work.count_matmul(2 * ctx.multiplications, query.dtype)
        ctx.save_for_backward(query.clone(), key.clone(), value.clone(), out)  # It pads them.
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        work.count_matmul(7 * ctx.multiplications, grad.dtype)
        return *(x.clone() for x in ctx.saved_tensors[:3]), None, None


@contextmanager
def idle_kernels(
    kind: type, stand_in: Callable[[Tensor], Array], count: Callable[[int, torch.dtype], None]
) -> Iterator[None]:
    """Idle the kernels for tensors of `kind`, which loops see as `stand_in` gives them.

    Tables' loops still run.
    """
    changes = {
        "run_parts": lambda *_: None,
        "run_native": lambda *_: None,
        "array": lambda tensor: stand_in(tensor.detach().contiguous()),
        "strided_array": stand_in,
    }
    loops = [module for name, module in sys.modules.items() if name.startswith("shoal.ops.numba.")]
    with ExitStack() as stack:
        for module in loops:
            for name in changes.keys() & vars(module):
                stack.enter_context(patch.object(module, name, changes[name]))
        stack.enter_context(patch.object(backends, "_PLAIN", (kind,)))
        stack.enter_context(patch.object(backends, "_is_sound", lambda *_: True))
        stack.enter_context(patch.object(attend, "flex_attention", _IdleFlex.apply))
        stack.enter_context(patch.object(work, "listeners", [count]))
        yield
