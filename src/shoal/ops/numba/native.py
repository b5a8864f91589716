"""Kernels that are called by their address, from other kernels and from torch's threads.

Numba copies a function into each of its callers and optimizes it there again, which for the matmul
would take a minute. And a thread that runs no Python has no wait for the GIL.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from shoal.ops.graph import launch
from shoal.ops.numba.runtime import await_compiling, compiled, run_parts, usable_openmp

Native = Callable[[], Any]
"""Compiles on its first call, and gives what has the code's `address`."""

# Waking threads that run no Python costs about this share of what waking others does.
CHEAPER_WAKING = 16


def native(function: Callable[[int], None]) -> Native:
    """Make a kernel of a function that takes the address of its job: some integers."""

    @cache
    @wraps(function)
    def kernel() -> Any:
        await_compiling(kernel)
        return compiled(numba.cfunc, function, types.void(types.intp), _nrt=False)

    return kernel


def _emit_call(builder: Any, address: Any, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def job_of(*counts: int) -> tuple[Any, Any]:
    """Return instructions for a job that is a tuple of tuples with `counts` integers.

    The first reads the job at an address. The second calls a native kernel's address with a job.
    """
    kind = types.Tuple([types.UniTuple(types.intp, count) for count in counts])

    @intrinsic
    def read(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = context.get_value_type(kind).as_pointer()
            return builder.load(builder.inttoptr(arguments[0], pointer), align=1)

        return kind(types.intp), generate

    @intrinsic
    def call(_: Any, address: Any, job: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            address, job = arguments
            place = builder.ptrtoint(cgutils.alloca_once_value(builder, job), address.type)
            _emit_call(builder, address, ir.VoidType(), place)

        return types.void(types.intp, kind), generate

    return read, call


@intrinsic
def _ask(_: Any, address: Any) -> Any:
    """Call a C function that takes nothing and returns an int."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_call(builder, arguments[0], ir.IntType(32))

    return types.int32(types.intp), generate


@intrinsic
def _call(_: Any, address: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _emit_call(builder, arguments[0], ir.VoidType(), arguments[1])

    return types.void(types.intp, types.intp), generate


_HEADER_BYTES = 5 * 8
_header_at = job_of(2, 3)[0]


@native
def _on_each_thread(address: int) -> None:
    (own_number, threads), (function, jobs, job_bytes) = _header_at(address)
    for job in range(_ask(own_number), jobs, _ask(threads)):
        _call(function, address + _HEADER_BYTES + job * job_bytes)


@cache
def _addresses(openmp: ctypes.CDLL) -> tuple[ctypes.c_void_p, bytes]:
    asked = openmp.omp_get_thread_num, openmp.omp_get_num_threads
    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in asked)
    return ctypes.c_void_p(_on_each_thread().address), struct.pack("2q", *addresses)


@cache
def _callable(function: Native) -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(function().address)


def run_native(function: Native, jobs: Sequence[Sequence[int]]) -> None:
    """Call the kernel for each job at once, and wait for all."""
    packed = [struct.pack(f"{len(job)}q", *job) for job in jobs]
    if len(jobs) == 1:
        launch(partial(_callable(function), packed[0]))
    elif (openmp := usable_openmp()) is None:
        run_parts([*range(len(jobs) + 1)], lambda part, *_: _callable(function)(packed[part]))
    else:
        entry, questions = _addresses(openmp)
        header = questions + struct.pack("3q", function().address, len(jobs), len(packed[0]))
        everything = b"".join([header, *packed])
        launch(partial(openmp.GOMP_parallel, entry, everything, torch.get_num_threads(), 0))
