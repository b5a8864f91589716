"""How kernels are compiled, and how they reach every core."""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numba
import numpy as np
import torch
from torch import Tensor

from shoal.compat import core_library

Array: TypeAlias = np.ndarray[Any, Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered so that they vectorise. NaN and infinity keep their meaning, or a
# diverged run would go unnoticed.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
# Waking the other threads costs about as long as this many multiply-adds.
_WORK_PER_THREAD = 1 << 22
# What one element of a pass over memory costs, in multiply-adds.
ELEMENT_WORK = 48
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_known = threading.local()


def kernel(function: Function) -> Function:
    """Compile `function` on first use, free of the GIL, and keep the machine code on disk."""
    return _compiled(function, **_OPTIONS)


def lean_kernel(function: Function) -> Function:
    """Compile a kernel that makes no array, and is inlined where another calls it.

    Numba counts references to an array atomically each time that one is passed on, which costs
    more than a table lookup does. `_nrt` is its private switch for that.
    """
    return _compiled(function, _nrt=False, forceinline=True, **_OPTIONS)


def _compiled(function: Function, **options: Any) -> Function:
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the home folder can be written.
        return numba.njit(**options)(function)


def array(tensor: Tensor) -> Array:
    """Return the tensor as a C-ordered array, which shares its memory if it is contiguous."""
    values = tensor.detach().contiguous()
    # `numpy()` pins a storage's size for good, and FSDP2 frees a weight by resizing its storage.
    return torch.from_dlpack(values).numpy()


def strided_array(tensor: Tensor) -> Array:
    """Return the tensor's memory as it lies, for `multiply`.

    NumPy lacks bfloat16, so that is int16.
    """
    values = tensor.detach()
    return torch.from_dlpack(values.view(torch.int16) if values.itemsize == 2 else values).numpy()


def split(count: int, work_each: int, multiple: int = 1) -> list[int]:
    """Bounds that cut `count` items into one even run for each thread that is worth waking."""
    blocks = -(-count // multiple)
    parts = max(1, min(torch.get_num_threads(), blocks, count * work_each // _WORK_PER_THREAD))
    return [min(count, blocks * part // parts * multiple) for part in range(parts + 1)]


def run_parts(bounds: list[int], job: Callable[[int, int, int], None]) -> None:
    """Call `job(part, start, stop)` for every run of `bounds` at once, and wait for all."""
    parts = len(bounds) - 1
    if parts == 1:
        job(0, *bounds)
        return
    # OpenMP would start a team for each calling thread, and a server has many.
    openmp = _torch_openmp() if threading.current_thread() is threading.main_thread() else None
    if openmp is None:
        others = [_own_threads().submit(job, n, bounds[n], bounds[n + 1]) for n in range(1, parts)]
        try:
            job(0, *bounds[:2])
        finally:
            wait(others)
        for other in others:
            other.result()
        return
    failures: list[BaseException] = []

    def on_each_thread(_: object) -> None:
        if not vars(_known) and openmp.omp_get_thread_num():
            # Python would otherwise make and free this thread's state, and its locals, each time.
            _known.state = ctypes.pythonapi.PyGILState_Ensure()
        try:
            for part in range(openmp.omp_get_thread_num(), parts, openmp.omp_get_num_threads()):
                job(part, bounds[part], bounds[part + 1])
        except BaseException as failure:  # ctypes would print it and carry on.
            failures.append(failure)

    # The team keeps torch's size even for fewer parts: OpenMP ends the threads it leaves out.
    openmp.GOMP_parallel(_Callback(on_each_thread), None, torch.get_num_threads(), 0)
    if failures:
        raise failures[0]


@cache
def _torch_openmp() -> ctypes.CDLL | None:
    """Return the OpenMP runtime that torch is linked to.

    Its idle threads spin for milliseconds after each torch operator, so a second pool would
    fight them for the cores.
    """
    library = ctypes.CDLL(core_library())
    return library if hasattr(library, "GOMP_parallel") else None


@cache
def _own_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="shoal-kernel")
