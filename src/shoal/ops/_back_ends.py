"""Which back end takes an operation. Where none does, its reference runs."""

import logging
import os
import platform
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor, nn

from shoal.devices import device_of, has_lists
from shoal.ops._frozen import is_narrow
from shoal.ops.numba import HAS_MATRIX_UNIT

_DTYPES = {"numba": (torch.float32,), "triton": (torch.bfloat16, torch.float16)}
_PLAIN = (Tensor, nn.Parameter)
# On Apple silicon torch's products run on a matrix unit that vector code cannot reach.
_DEFAULT = "0" if sys.platform == "darwin" and platform.machine() == "arm64" else "1"


def _takes(back_end: str, device: torch.device, dtype: torch.dtype) -> bool:
    return (
        dtype in _DTYPES[back_end]
        and device_of(device)._back_end == back_end
        and os.environ.get("SHOAL_KERNELS", _DEFAULT) != "0"
    )


def rounds_products(x: Tensor) -> bool:
    """Whether the CPU's kernels serve autocast to bf16, by rounding their operands themselves."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
        and not (HAS_MATRIX_UNIT or has_lists(x))
        and _takes("numba", x.device, torch.float32)
    )


def widened(x: Tensor) -> Tensor:
    """In float32, if it is in bfloat16 and the CPU's kernels could then take it."""
    return x.float() if x.dtype == torch.bfloat16 and rounds_products(x) else x


def on_numba(x: Tensor, *others: Tensor | None, matrices: Sequence[Tensor] = ()) -> bool:
    """`matrices` are those of `others` that may be in bfloat16, if frozen or if products round."""
    rounds = rounds_products(x)
    if torch.compiler.is_compiling() or (torch.is_autocast_enabled("cpu") and not rounds):
        return False
    narrow = [
        id(matrix)
        for matrix in matrices
        if is_narrow(matrix, x.dtype) or (rounds and matrix.dtype == torch.bfloat16)
    ]
    fit = all(
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and (tensor.dtype == x.dtype or id(tensor) in narrow)
        and tensor.numel() > 0
        for tensor in (x, *others)
        if tensor is not None
    )
    return fit and _takes("numba", x.device, x.dtype)


def on_triton(operation: str, device: torch.device, dtype: torch.dtype, *variant: int) -> bool:
    """`variant` is what else, of the arguments, changes the kernels' code."""
    return _takes("triton", device, dtype) and _is_sound(operation, device, dtype, *variant)


# What `torch.compiler.assume_constant_result` sets. Calling that would add seconds to each import.
on_triton._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _is_sound(operation: str, device: torch.device, dtype: torch.dtype, *variant: int) -> bool:
    from shoal.ops._cases import TOLERANCE, error_of

    try:
        # A new thread is outside the caller's autocast, no_grad, checkpoint and compiler.
        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(error_of, operation, device, dtype, *variant).result()
    except Exception as failure:  # Triton may be missing, or lack a C compiler or this card.
        problem = f"does not run on {device} ({failure!r:.200})"
    else:
        if error <= TOLERANCE[dtype]:
            return True
        problem = f"differs from its reference by {error:.1%} on {device}"
    logging.getLogger("shoal").warning(
        f"The Triton kernel for {operation} {problem}, so the slower reference runs in its place"
    )
    return False
