"""Machine words as addresses and as hashes, for tables and for keyed draws."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from shoal.ops.numba.runtime import Array, kernel, lean_kernel

# How many items ahead a loop asks for memory, so that it has arrived by its turn.
AHEAD = 96
# What a visit to a random place in memory costs, in multiply-adds.
MISS_WORK = 512
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64


def emit_prefetch(builder: Any, address: Any, locality: int = 3) -> None:
    """Locality 3 asks for the level-1 cache, and 2 for the level-2."""
    pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, pointer), word(0), word(locality), word(1)])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, arguments[0])

    return types.void(types.intp), generate


@intrinsic
def pointer_like(_: Any, address: Any, like: Any) -> Any:
    """Return the address as a pointer to elements of the array `like`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.intp, like), generate


@intrinsic
def word_at(_: Any, data: Any, place: Any) -> Any:
    """Return the 8 bytes from `place` in contiguous data, as x86 and Arm read them: the first
    lowest.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(data)(context, builder, arguments[0]).data
        address = cgutils.pointer_add(builder, start, arguments[1], ir.IntType(64).as_pointer())
        return builder.load(address, align=1)

    return (types.uint64(data, types.intp), generate) if data.layout == "C" else None


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """Return the place of the lowest set bit."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate


@intrinsic
def scaled(_: Any, word: Any, size: Any) -> Any:
    """word * size / 2**64 for an unsigned word: a place in range(size) that keeps their order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.int64(types.int64, types.int64), generate


@lean_kernel
def mix(value: int) -> Any:
    """SplitMix64's finalizer: a one-to-one scrambling of an int64."""
    word = np.uint64(value)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(word ^ (word >> np.uint64(31)))


@lean_kernel
def _share(state: int) -> Any:
    return (np.int64(np.uint64(mix(state)) >> np.uint64(12)) + 0.5) * 2.0**-52


@lean_kernel
def next_uniform(state: Array) -> float:
    """Return the next draw from (0, 1) of the stream whose int64 state is state[0]."""
    state[0] += _INCREMENT
    return _share(state[0])


@kernel
def uniforms(ids: Array, key: int, columns: int) -> Array:
    """Return (len(ids), columns) float64 draws from (0, 1), from each id's SplitMix64 stream."""
    out = np.empty((len(ids), columns), np.float64)
    for row in range(len(ids)):
        state = mix(mix(ids[row]) ^ key)
        for column in range(columns):
            out[row, column] = _share(state + (column + 1) * _INCREMENT)
    return out


@kernel
def permute(indices: Array, size: int, half: int, keys: Array) -> Array:
    """Return where a keyed permutation of range(size) sends `indices`.

    A Feistel network permutes the numbers of 2 * `half` bits, and is applied again to whatever
    lands beyond `size`, which keeps it one to one.
    """
    out, mask = indices.copy(), (1 << half) - 1
    for place in range(len(out)):
        while True:
            left, right = out[place] >> half, out[place] & mask
            for key in keys:
                left, right = right, left ^ (mix((right + 1) * _INCREMENT + key) & mask)
            out[place] = (left << half) | right
            if out[place] < size:
                break
    return out
