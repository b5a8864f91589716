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

from shoal.devices import device_of
from shoal.ops._frozen import is_narrow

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


def on_numba(x: Tensor, *others: Tensor | None, matrices: Sequence[Tensor] = ()) -> bool:
    """`matrices` are those of `others` that may be frozen in bfloat16."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    narrow = [id(matrix) for matrix in matrices if is_narrow(matrix, x.dtype)]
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
