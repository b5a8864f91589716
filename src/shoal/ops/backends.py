"""The table of back ends: which implementation takes an operation on a device, in a dtype."""

import logging
import os
import platform
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from shoal.compat import constant_in_graphs
from shoal.devices import device_of, has_lists
from shoal.ops.frozen import FrozenWeight, Weight, as_frozen
from shoal.ops.numba import HAS_MATRIX_UNIT

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

CPU, GPU, ANY = "numba", "triton", "torch"
# The CPU's kernels take bf16 by rounding their operands, which `on_numba` decides.
_DTYPES = {CPU: (torch.float32, torch.bfloat16), GPU: (torch.bfloat16, torch.float16)}
_PLAIN = (Tensor, nn.Parameter)
# On Apple silicon torch's matmuls run on a matrix unit that vector code cannot reach.
_DEFAULT = "0" if sys.platform == "darwin" and platform.machine() == "arm64" else "1"


def _takes(back_end: str, device: torch.device, dtype: torch.dtype) -> bool:
    return (
        dtype in _DTYPES[back_end]
        and device_of(device)._back_end == back_end
        and os.environ.get("SHOAL_KERNELS", _DEFAULT) != "0"
    )


class Operation(Generic[Arguments, Result]):
    """An operation's row of the table. Its plain torch `reference` is the specification.

    The first implementation that suits the device and the dtype, and does not decline the
    arguments by returning None, gives the result. Where none does, the reference runs.
    """

    def __init__(self, reference: Callable[Arguments, Result]) -> None:
        self.reference = reference
        self._implementations: list[tuple[str, Callable[Arguments, Result | None]]] = []

    def on(self, back_end: str) -> Callable[[Function], Function]:
        """Return a decorator that adds an implementation."""

        def add(implementation: Function) -> Function:
            self._implementations.append((back_end, implementation))
            return implementation

        return add

    def __call__(
        self, device: torch.device, dtype: torch.dtype, /, *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:  # fmt: skip
        for back_end, implementation in self._implementations:
            suits = back_end == ANY or _takes(back_end, device, dtype)
            if suits and (out := implementation(*args, **kwargs)) is not None:
                return out
        return self.reference(*args, **kwargs)


def uses_bf16_matmul(x: Tensor) -> bool:
    """Return whether the CPU's kernels serve autocast to bf16, by rounding their operands."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
        and not (HAS_MATRIX_UNIT or has_lists(x))
        and _takes(CPU, x.device, torch.float32)
    )


def upcast(x: Tensor) -> Tensor:
    """Return x in float32, if it is in bfloat16 and the CPU's kernels could then take it."""
    return x.float() if x.dtype == torch.bfloat16 and uses_bf16_matmul(x) else x


def on_numba(x: Tensor, *others: Tensor | None, matrices: Sequence[Weight | None] = ()) -> bool:
    """Return whether the CPU's kernels take these tensors.

    The `matrices` may be frozen weights, or any in bfloat16 if the matmuls round to that.
    """
    rounds = uses_bf16_matmul(x)
    if torch.compiler.is_compiling() or (torch.is_autocast_enabled("cpu") and not rounds):
        return False

    def fits(tensor: Tensor, dtype: torch.dtype = x.dtype) -> bool:
        is_plain = type(tensor) in _PLAIN and tensor.is_cpu
        return is_plain and tensor.dtype == dtype and tensor.numel() > 0

    def fits_as_matrix(matrix: Weight) -> bool:
        if isinstance(matrix, FrozenWeight):
            return fits(matrix.data, torch.uint8)
        may_be_bf16 = rounds or as_frozen(matrix, x.dtype) is not None
        return fits(matrix) or (may_be_bf16 and fits(matrix, torch.bfloat16))

    return (
        all(fits(tensor) for tensor in (x, *others) if tensor is not None)
        and all(fits_as_matrix(matrix) for matrix in matrices if matrix is not None)
        and x.dtype == torch.float32
        and _takes(CPU, x.device, x.dtype)
    )


@constant_in_graphs
def on_triton(operation: str, device: torch.device, dtype: torch.dtype, *variant: int) -> bool:
    """Return whether a GPU kernel serves.

    `variant` is what else, of the arguments, changes its code.
    """
    return _takes(GPU, device, dtype) and _is_sound(operation, device, dtype, *variant)


@cache
def _is_sound(operation: str, device: torch.device, dtype: torch.dtype, *variant: int) -> bool:
    from shoal.ops.cases import TOLERANCE, error_of

    try:
        # A new thread is outside the caller's autocast, no_grad, checkpoint and compiler.
        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(error_of, operation, device, dtype, *variant).result()
    except Exception as failure:  # Triton may be missing, or lack a C compiler or this GPU.
        problem = f"does not run on {device} ({failure!r:.200})"
    else:
        if error <= TOLERANCE[dtype]:
            return True
        problem = f"differs from its reference by {error:.1%} on {device}"
    report_failure(operation, problem)
    return False


def report_failure(operation: str, problem: str) -> None:
    logging.getLogger("shoal").warning(
        f"The GPU kernel for {operation} {problem}, so a slower one runs in its place"
    )
