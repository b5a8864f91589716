"""The matmul of a few rows, as in generation, by dot products with a weight's rows as they lie.

Packing a weight costs as much as multiplying a dozen rows by it, so here nothing is packed.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from shoal.ops.numba.packing import Matrix, at
from shoal.ops.numba.runtime import helper
from shoal.ops.numba.vectors import LANES, emit_load, emit_store, load_upcast, multiply_add
from shoal.ops.numba.words import emit_prefetch

_MOST_ROWS = 30
# A tile's sums, and two vectors of the weight, fit in 16 registers.
_ROWS, _COLUMNS = 6, 2
# Each turn of the loop takes this many elements, which in bfloat16 are one cache line.
_RUN = 32
_BYTES_AHEAD = 4096

_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)


def _offset(builder: Any, address: Any, stride: Any, count: int) -> Any:
    return builder.add(address, builder.mul(stride, stride.type(count)))


def _emit_tile(builder: Any, rows: int, size: int, arguments: Any) -> None:
    """Emit out (rows, _COLUMNS) (+)= left (rows, depth) @ weight (_COLUMNS, depth).T."""
    left, left_stride, weight, weight_stride, depth, out, out_stride, add = arguments
    cells = [(row, column) for row in range(rows) for column in range(_COLUMNS)]
    sums = {cell: cgutils.alloca_once_value(builder, _VECTOR(None)) for cell in cells}
    lefts = [_offset(builder, left, left_stride, row) for row in range(rows)]
    weights = [_offset(builder, weight, weight_stride, column) for column in range(_COLUMNS)]
    number = depth.type
    with cgutils.for_range_slice(builder, number(0), depth, number(_RUN)) as (first, _):
        for lane in range(0, _RUN, LANES):
            index = builder.add(first, number(lane))
            places = [_offset(builder, start, index, size) for start in weights]
            for place in places if lane * size % 64 == 0 else ():
                emit_prefetch(builder, builder.add(place, number(_BYTES_AHEAD)))
            loaded = [load_upcast(builder, LANES, place, number(size)) for place in places]
            for row, start in enumerate(lefts):
                values = emit_load(builder, _VECTOR, _offset(builder, start, index, 4))
                for column, theirs in enumerate(loaded):
                    total = multiply_add(builder, values, theirs, builder.load(sums[row, column]))
                    builder.store(total, sums[row, column])
    kind, name = ir.FunctionType(_FLOAT, [_FLOAT, _VECTOR]), f"llvm.vector.reduce.fadd.v{LANES}f32"
    reduce = cgutils.get_or_insert_function(builder.module, kind, name)
    for (row, column), lanes in sums.items():
        target = builder.add(_offset(builder, out, out_stride, row), number(4 * column))
        before = builder.select(add, emit_load(builder, _FLOAT, target), _FLOAT(0))
        total = builder.call(reduce, [before, builder.load(lanes)], fastmath=("reassoc",))
        emit_store(builder, total, target)


@intrinsic
def _tile(
    _: Any, rows: Any, size: Any, left: Any, left_stride: Any, weight: Any, weight_stride: Any,
    depth: Any, out: Any, out_stride: Any, add: Any,
) -> Any:  # fmt: skip
    """Jump to the loop for that many rows, and for elements of that size."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, size, *rest = arguments
        done = builder.append_basic_block()
        switch = builder.switch(_offset(builder, size, rows, 8), done)
        for count, width in ((count, width) for count in range(1, _ROWS + 1) for width in (2, 4)):
            switch.add_case(rows.type(8 * count + width), block := builder.append_basic_block())
            builder.position_at_end(block)
            _emit_tile(builder, count, width, rest)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(*[types.intp] * 9, types.boolean), generate


@helper
def suits_dots(left: Matrix, right: Matrix, shape: tuple[int, int, int], size: int) -> bool:
    """Return whether the rows are few, and both operands lie along their common dimension."""
    height, depth, width = shape
    is_even = depth % _RUN == 0 and width % _COLUMNS == 0
    return 0 < height <= _MOST_ROWS and is_even and left[2] == 4 and right[1] == size


@helper
def multiply_by_dots(
    left: Matrix, right: Matrix, out: Matrix, shape: tuple[int, int, int], add: Any, size: int
) -> None:
    """out (height, width) (+)= left (height, depth) @ right (depth, width), if it `suits_dots`."""
    height, depth, width = shape
    each = -(-height // -(-height // _ROWS))
    for column in range(0, width, _COLUMNS):
        weight = at(right, 0, column)[0]
        for row in range(0, height, each):
            rows, start, into = min(each, height - row), at(left, row, 0), at(out, row, column)
            _tile(rows, size, start[0], left[1], weight, right[2], depth, into[0], out[1], add)
