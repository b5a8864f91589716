"""Kernels for a trace: they take fake tensors, allocate what they would, and compute nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

from shoal.ops import _back_ends, _work
from shoal.ops.numba import Array


@contextmanager
def idle_kernels(
    kind: type, stand_in: Callable[[Tensor], Array], count: Callable[[int, torch.dtype], None]
) -> Iterator[None]:
    """For tensors of `kind`, which loops see as `stand_in` gives them. Tables' loops still run."""
    changes = {
        "run_parts": lambda *_: None,
        "array": lambda tensor: stand_in(tensor.detach().contiguous()),
        "strided_array": stand_in,
    }
    loops = [module for name, module in sys.modules.items() if name.startswith("shoal.ops.numba._")]
    with ExitStack() as stack:
        for module in loops:
            for name in changes.keys() & vars(module):
                stack.enter_context(patch.object(module, name, changes[name]))
        stack.enter_context(patch.object(_back_ends, "_PLAIN", (kind,)))
        stack.enter_context(patch.object(_back_ends, "_is_sound", lambda *_: True))
        stack.enter_context(patch.object(_work, "listeners", [count]))
        yield
