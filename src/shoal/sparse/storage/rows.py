"""Loops over one short row of float32 or float64, given by pointers that do not overlap.

LLVM's own vector loops check for overlap first, and want more elements than a row has.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_LANES = 8


class _Lanes:
    """The same few elements of each row: a vector of them, or one."""

    def __init__(self, builder: Any, element: Any, place: Any, lanes: int) -> None:
        self.builder, self._place, self._lanes = builder, place, lanes
        self._kind = ir.VectorType(element, lanes)
        self._suffix = f"v{lanes}f{32 if isinstance(element, ir.FloatType) else 64}"

    def _at(self, row: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(row, [self._place]), self._kind.as_pointer())

    def __getitem__(self, row: Any) -> Any:
        return self.builder.load(self._at(row), align=4)

    def __setitem__(self, row: Any, values: Any) -> None:
        self.builder.store(values, self._at(row), align=4)

    def spread(self, number: Any) -> Any:
        first = self.builder.insert_element(self._kind(None), number, ir.IntType(32)(0))
        zeros = ir.VectorType(ir.IntType(32), self._lanes)(None)
        return self.builder.shuffle_vector(first, first, zeros)

    def call(self, name: str, *values: Any) -> Any:
        kind = ir.FunctionType(self._kind, [self._kind] * len(values))
        full_name = f"llvm.{name}.{self._suffix}"
        function = cgutils.get_or_insert_function(self.builder.module, kind, full_name)
        return self.builder.call(function, values)


def _looped(body: Callable[..., None], *kinds: Any) -> Any:
    """Return an intrinsic's signature and code.

    Its arguments start with a row and end in a length.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *rest, length = arguments
        element = context.get_value_type(kinds[0].dtype)
        whole = builder.and_(length, length.type(-_LANES))
        for start, stop, lanes in ((length.type(0), whole, _LANES), (whole, length, 1)):
            with cgutils.for_range_slice(builder, start, stop, length.type(lanes)) as (place, _):
                body(_Lanes(builder, element, place, lanes), *rest)

    return types.void(*kinds, types.intp), generate


@intrinsic
def copy_row(_: Any, out: Any, source: Any, length: Any) -> Any:
    def body(lanes: _Lanes, out: Any, source: Any) -> None:
        lanes[out] = lanes[source]

    return _looped(body, out, source)


@intrinsic
def add_row(_: Any, out: Any, source: Any, weight: Any, length: Any) -> Any:
    """out += weight * source."""

    def body(lanes: _Lanes, out: Any, source: Any, weight: Any) -> None:
        lanes[out] = lanes.call("fmuladd", lanes.spread(weight), lanes[source], lanes[out])

    return _looped(body, out, source, out.dtype)


@intrinsic
def adagrad_row(_: Any, weights: Any, squares: Any, grad: Any, lr: Any, eps: Any, size: Any) -> Any:
    def body(lanes: _Lanes, weights: Any, squares: Any, grad: Any, lr: Any, eps: Any) -> None:
        builder, value = lanes.builder, lanes[grad]
        lanes[squares] = total = lanes.call("fmuladd", value, value, lanes[squares])
        spread = builder.fadd(lanes.call("sqrt", total), lanes.spread(eps))
        change = builder.fdiv(builder.fmul(lanes.spread(lr), value), spread)
        lanes[weights] = builder.fsub(lanes[weights], change)

    return _looped(body, weights, squares, grad, weights.dtype, weights.dtype)


@intrinsic
def row_of(_: Any, matrix: Any, number: Any) -> Any:
    """Return a pointer to a row of a matrix whose rows are contiguous."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(matrix)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(array.strides, 0))
        return cgutils.pointer_add(builder, array.data, offset)

    return (
        (types.CPointer(matrix.dtype)(matrix, types.intp), generate)
        if matrix.layout == "C"
        else None
    )
