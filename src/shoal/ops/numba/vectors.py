"""The vector instructions that Numba does not find by itself, written as portable LLVM.

Addresses and strides are in bytes. Every element is a float32, but a source whose `size` is 2 has
bfloat16, which is widened as it is read.
"""

import math
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from shoal.ops.numba.words import emit_prefetch

FEATURES = numba.config.CPU_FEATURES
if FEATURES is None:
    FEATURES = binding.get_host_cpu_features().flatten()


def _tile_shape() -> tuple[int, int, int]:
    """Return (rows, vectors per row, lanes per vector) of the largest tile that fits registers."""
    if "+avx512f" in FEATURES:
        return 6, 4, 16
    return (6, 2, 8) if "+avx" in FEATURES else (6, 4, 4)


TILE_ROWS, _VECTORS, LANES = _tile_shape()
TILE_COLUMNS = _VECTORS * LANES
SQUARE = 8
_UNROLL = 4

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def emit_load(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=4)


def load_upcast(builder: Any, count: int, address: Any, size: Any) -> Any:
    """Load `count` elements of `size` bytes as float32, whose upper half a bfloat16 is."""
    words, floats = ir.VectorType(_INT32, count), ir.VectorType(_FLOAT, count)
    values = cgutils.alloca_once(builder, floats)
    with builder.if_else(builder.icmp_signed("==", size, size.type(2))) as (narrow, wide):
        with narrow:
            halves = builder.load(
                builder.inttoptr(address, ir.VectorType(ir.IntType(16), count).as_pointer()),
                align=2,
            )
            shifted = builder.shl(builder.zext(halves, words), words([16] * count))
            builder.store(builder.bitcast(shifted, floats), values)
        with wide:
            builder.store(emit_load(builder, floats, address), values)
    return builder.load(values)


def emit_store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=4)


def _step(builder: Any, address: Any, stride: Any, count: Any) -> Any:
    stride, count = (address.type(x) if isinstance(x, int) else x for x in (stride, count))
    return builder.add(address, builder.mul(stride, count))


def _call(builder: Any, name: str, arguments: Any, **options: Any) -> Any:
    """Call an LLVM intrinsic whose arguments and result all have one type."""
    kind = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, **options)


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", [left, right, total])


def _add_products(
    builder: Any, product: Any, sums: dict[Any, Any], lefts: list[Any], line: Any
) -> None:
    """sums[row, vector] += the word at lefts[row] times that vector of the panel's `line`."""
    rights = [
        emit_load(builder, _VECTOR, _step(builder, line, 4 * LANES, n)) for n in range(_VECTORS)
    ]
    for row, address in enumerate(lefts):
        scalar = emit_load(builder, _FLOAT, address)
        first_lane = builder.insert_element(_VECTOR(None), scalar, _INT32(0))
        spread = emit_shuffle(builder, first_lane, first_lane, [0] * LANES)
        for column, right in enumerate(rights):
            total = product(builder, spread, right, builder.load(sums[row, column]))
            builder.store(total, sums[row, column])


def tile_product(product: Any) -> Any:
    """out (+)= left (TILE_ROWS, depth) @ panel (depth, TILE_COLUMNS), the panel contiguous.

    Give `depth_stride` as a constant, which spares the loop its arithmetic on addresses.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, row_stride, depth_stride, panel, depth, out, out_stride, add = arguments
        cells = [(row, column) for row in range(TILE_ROWS) for column in range(_VECTORS)]
        sums = {cell: cgutils.alloca_once_value(builder, _VECTOR(None)) for cell in cells}
        targets = {
            (row, column): _step(builder, _step(builder, out, out_stride, row), 4 * LANES, column)
            for row, column in cells
        }
        # The tile of `out` is seldom in the cache, and has the whole loop to get there.
        for target in list(targets.values())[:: max(1, 16 // LANES)]:
            emit_prefetch(builder, target)
        whole = builder.and_(depth, depth.type(-_UNROLL))
        for start, stop, count in ((depth.type(0), whole, _UNROLL), (whole, depth, 1)):
            with cgutils.for_range_slice(builder, start, stop, depth.type(count)) as (first, _):
                for index in (_step(builder, first, 1, n) for n in range(count)):
                    top = _step(builder, left, depth_stride, index)
                    lefts = [_step(builder, top, row_stride, row) for row in range(TILE_ROWS)]
                    line = _step(builder, panel, 4 * TILE_COLUMNS, index)
                    _add_products(builder, product, sums, lefts, line)
        with builder.if_then(add):
            for cell, total in sums.items():
                before = emit_load(builder, _VECTOR, targets[cell])
                builder.store(builder.fadd(builder.load(total), before), total)
        for cell, total in sums.items():
            emit_store(builder, builder.load(total), targets[cell])

    @intrinsic
    def multiply(
        _: Any, left: Any, row_stride: Any, depth_stride: Any, panel: Any, depth: Any,
        out: Any, out_stride: Any, add: Any,
    ) -> Any:  # fmt: skip
        return types.void(*[types.intp] * 7, types.boolean), generate

    return multiply


def square_transposer(load: Any) -> Any:
    """Writes the transpose of a (SQUARE, SQUARE) block of words, whose rows `load` reads."""

    @intrinsic
    def transpose(_: Any, source: Any, stride: Any, out: Any, out_stride: Any, size: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            source, stride, out, out_stride, size = arguments
            half = SQUARE // 2
            rows = [
                load(builder, SQUARE, _step(builder, source, stride, row), size)
                for row in range(SQUARE)
            ]
            low = [lane + side for lane in range(half) for side in (0, SQUARE)]
            high = [lane + half for lane in low]
            # Interleaving the top half of the rows with the bottom half, log2(SQUARE) times over.
            for _ in range(SQUARE.bit_length() - 1):
                rows = [
                    emit_shuffle(builder, rows[row], rows[row + half], lanes)
                    for row in range(half)
                    for lanes in (low, high)
                ]
            for row, values in enumerate(rows):
                emit_store(builder, values, _step(builder, out, out_stride, row))

        return types.void(*[types.intp] * 5), generate

    return transpose


def copier(count: int, load: Any = load_upcast) -> Any:
    @intrinsic
    def copy(_: Any, source: Any, out: Any, size: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            source, out, size = arguments
            emit_store(builder, load(builder, count, source, size), out)

        return types.void(*[types.intp] * 3), generate

    return copy


multiply_tile = tile_product(multiply_add)
transpose_square = square_transposer(load_upcast)
copy_tile_row = copier(TILE_COLUMNS)
copy_tile_column = copier(TILE_ROWS)
copy_run = copier(SQUARE)
copy_element = copier(1)


@intrinsic
def exp(_: Any, value: Any) -> Any:
    """e**value for a float32, within 3 units in the last place, in a form that vectorises.

    It is 0 below -87 and stops growing at 88, so it is never subnormal or infinite. NaN stays NaN.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def fused(*terms: Any) -> Any:
            return _call(builder, "llvm.fma.f32", terms)

        x = arguments[0]
        vanishes = builder.fcmp_ordered("<", x, _FLOAT(-87.0))
        x = builder.select(vanishes, _FLOAT(0.0), x)
        x = builder.select(builder.fcmp_ordered(">", x, _FLOAT(88.0)), _FLOAT(88.0), x)
        # x = whole * ln 2 + rest, with ln 2 in two parts to keep the rest exact.
        whole = _call(builder, "llvm.rint.f32", [builder.fmul(x, _FLOAT(1 / math.log(2)))])
        rest = fused(whole, _FLOAT(-0.693359375), x)
        rest = fused(whole, _FLOAT(0.693359375 - math.log(2)), rest)
        series = _FLOAT(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = fused(series, rest, _FLOAT(1 / math.factorial(power)))
        # Adding 2**23 leaves the biased exponent in the low bits, whence it is shifted into place.
        biased = builder.bitcast(builder.fadd(whole, _FLOAT(2.0**23 + 127)), _INT32)
        power_of_two = builder.bitcast(builder.shl(biased, _INT32(23)), _FLOAT)
        return builder.select(vanishes, _FLOAT(0.0), builder.fmul(series, power_of_two))

    return types.float32(types.float32), generate


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Any:
    """Return the larger of two float32 numbers, in a form whose running maximum vectorises.

    With a NaN either may come back, so the caller must let NaN through by another path.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "llvm.maxnum.f32", arguments, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate
