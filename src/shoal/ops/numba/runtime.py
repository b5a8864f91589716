"""How kernels are compiled, and how they reach every core."""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import numba
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from shoal.children import end_child
from shoal.compat import core_library
from shoal.ops.graph import is_recording, launch, preparing_launches

Array: TypeAlias = np.ndarray[Any, Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered so that they vectorise. NaN and infinity keep their meaning, or a
# diverged run would go unnoticed.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
# Waking the other threads costs about as long as this many multiply-adds.
_WORK_PER_THREAD = 1 << 22
# What one element of a pass over memory costs, in multiply-adds.
ELEMENT_WORK = 48
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_known = threading.local()
_PATIENCE_SECONDS = 10

compiling: dict[object, int | None] = {}
"""The child processes that are compiling ahead, by the last kernel of each."""


def kernel(function: Function) -> Function:
    """Compile `function` on first use, free of the GIL, and keep the machine code on disk.

    One that sums floats and that other kernels call must be lean. Otherwise each caller has its own
    copy, with its own order of sums, and all use whichever copy the process loads first.
    """
    return compiled(numba.njit, function, nogil=True, no_cfunc_wrapper=True)


def lean_kernel(function: Function) -> Function:
    """Compile a kernel that makes no array, and is inlined where another calls it.

    Numba counts references to an array atomically each time that one is passed on, which costs
    more than a table lookup does. `_nrt` is its private switch for that.
    """
    options = {"nogil": True, "no_cfunc_wrapper": True, "_nrt": False, "forceinline": True}
    return compiled(numba.njit, function, **options)


def helper(function: Function) -> Function:
    """Compile a function that makes no array. Only kernels may call it, never Python.

    Its callers hold its code, so it needs no cache. An entry for Python would double its cost.
    It counts no references, so only a lean kernel may take an array that it returns.
    """
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(**options, **_OPTIONS)(function)


def inlined(function: Function) -> Function:
    """Make a function part of each kernel that calls it.

    Numba optimizes a function again within each caller, so this suits one that has a single caller.
    """
    return numba.njit(inline="always")(function)


def compiled(compiler: Any, function: Function, *signature: Any, **options: Any) -> Function:
    try:
        return compiler(*signature, cache=True, **options, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package's folder nor the home folder can be written.
        return compiler(*signature, **options, **_OPTIONS)(function)


def await_compiling(kernel: object) -> None:
    """Give a process that is compiling this kernel a while to finish, which is sooner than anew."""
    if pid := compiling.pop(kernel, 0):
        end_child(pid, _PATIENCE_SECONDS)


def array(tensor: Tensor) -> Array:
    """Return the tensor as a C-ordered array, which shares its memory if it is contiguous."""
    values = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
    # `numpy()` pins a storage's size for good, and FSDP2 frees a weight by resizing its storage.
    return from_dlpack(to_dlpack(values)).numpy()


def strided_array(tensor: Tensor) -> Array:
    """Return the tensor's memory as it lies, for `multiply`.

    NumPy lacks bfloat16, so that is int16.
    """
    values = from_dlpack(to_dlpack(tensor))
    return (values.view(torch.int16) if values.itemsize == 2 else values).numpy()


class _NoGraph:
    """Stands in for autograd's context."""

    needs_input_grad = (False,) * 16

    def save_for_backward(self, *_: object) -> None:
        pass


class Fused(torch.autograd.Function):
    """Its `forward` looks at tensors' values only within launches, so a graph can replay it."""

    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """Apply it. Without gradients, spare autograd's work, which can outlast a small kernel."""
        if torch.is_grad_enabled():
            return cls.apply(*arguments)
        if not is_recording():
            return cls.forward(_NoGraph(), *arguments)
        with preparing_launches():
            return cls.forward(_NoGraph(), *arguments)


def split(count: int, work_each: int, multiple: int = 1) -> list[int]:
    """Bounds that cut `count` items into one even run for each thread that is worth waking."""
    blocks = -(-count // multiple)
    parts = max(1, min(torch.get_num_threads(), blocks, count * work_each // _WORK_PER_THREAD))
    return [min(count, blocks * part // parts * multiple) for part in range(parts + 1)]


def run_parts(bounds: list[int], job: Callable[[int, int, int], None]) -> None:
    """Call `job(part, start, stop)` for every run of `bounds` at once, and wait for all."""
    launch(partial(job, 0, *bounds) if len(bounds) == 2 else partial(_on_threads, bounds, job))


def _on_threads(bounds: list[int], job: Callable[[int, int, int], None]) -> None:
    parts = len(bounds) - 1
    if (openmp := usable_openmp()) is None:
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


def usable_openmp() -> ctypes.CDLL | None:
    # OpenMP would start a team for each calling thread, and a server has many.
    return _torch_openmp() if threading.current_thread() is threading.main_thread() else None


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
