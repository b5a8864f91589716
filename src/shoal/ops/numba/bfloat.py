"""Vector instructions for products whose operands are rounded to bfloat16, and summed in float32.

With AVX512-BF16 a 32-bit word holds two neighbours along the depth, and one instruction multiplies
and adds both. Without it a word is one rounded float32, which gives the same products.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from shoal.ops.numba.vectors import (
    FEATURES,
    SQUARE,
    TILE_COLUMNS,
    TILE_ROWS,
    copier,
    emit_load,
    emit_shuffle,
    emit_store,
    multiply_add,
    square_transposer,
    tile_product,
)

PER_WORD = 2 if "+avx512bf16" in FEATURES else 1
# Such a processor's matrix unit, which torch uses, outruns any vector code in bfloat16.
HAS_MATRIX_UNIT = "+amx-bf16" in FEATURES
RUN = 16

_FLOAT, _INT16, _INT32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)


def _instruction(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """llvmlite has no bfloat16, so these are the older signatures on integers, which LLVM reads."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    name = f"llvm.x86.avx512bf16.{name}.512"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _round(builder: Any, values: Any) -> Any:
    """Round float32 values to their upper halves: to the nearest, and in a tie to the even one."""
    count = values.type.count
    if PER_WORD == 2:
        filled = emit_shuffle(builder, values, values, [lane % count for lane in range(RUN)])
        halves = _instruction(builder, "cvtneps2bf16", ir.VectorType(_INT16, RUN), filled)
        return emit_shuffle(builder, halves, halves, list(range(count)))
    return _round_by_bits(builder, values, *(ir.VectorType(n, count) for n in (_INT32, _INT16)))


def _round_by_bits(builder: Any, values: Any, words: Any, halves: Any) -> Any:
    bits = builder.bitcast(values, words)
    is_odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    raised = builder.add(builder.add(bits, words(0x7FFF)), is_odd)
    # The carry could turn a NaN into a number, and all ones are a NaN.
    is_nan = builder.sext(builder.fcmp_unordered("uno", values, values), words)
    return builder.trunc(builder.lshr(builder.or_(raised, is_nan), words(16)), halves)


@intrinsic
def to_bfloat(_: Any, value: Any) -> Any:
    """Return the bits of the nearest bfloat16, in a form that vectorises."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _round_by_bits(builder, arguments[0], _INT32, _INT16)

    return types.int16(types.float32), generate


@intrinsic
def from_bfloat(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.shl(builder.zext(arguments[0], _INT32), _INT32(16)), _FLOAT)

    return types.float32(types.int16), generate


def _load_halves(builder: Any, count: int, address: Any, size: Any) -> Any:
    """Load up to RUN elements of `size` bytes, as bfloat16."""
    kind = ir.VectorType(_INT16, count)
    halves = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed("==", size, size.type(2))) as (narrow, wide):
        with narrow:
            builder.store(
                builder.load(builder.inttoptr(address, kind.as_pointer()), align=2), halves
            )
        with wide:
            values = emit_load(builder, ir.VectorType(_FLOAT, count), address)
            builder.store(_round(builder, values), halves)
    return builder.load(halves)


def _as_words(builder: Any, halves: Any) -> Any:
    count = halves.type.count // PER_WORD
    if PER_WORD == 1:
        words = ir.VectorType(_INT32, count)
        halves = builder.shl(builder.zext(halves, words), words([16] * count))
    return builder.bitcast(halves, ir.VectorType(_FLOAT, count))


def _load_words(builder: Any, count: int, address: Any, size: Any) -> Any:
    """Load words from elements that lie along the depth."""
    return _as_words(builder, _load_halves(builder, PER_WORD * count, address, size))


def _line_rounder(count: int) -> Any:
    """Writes `count` words, from elements that lie across the depth.

    A word's second half is `stride` further on, unless the depth ends first.
    """

    @intrinsic
    def round_line(_: Any, source: Any, stride: Any, ends: Any, out: Any, size: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            source, stride, ends, out, size = arguments
            run = min(count, RUN)
            for start in map(source.type, range(0, count, run)):
                first = builder.add(source, builder.mul(start, size))
                halves = _load_halves(builder, run, first, size)
                if PER_WORD == 2:
                    second = builder.select(ends, first, builder.add(first, stride))
                    others = _load_halves(builder, run, second, size)
                    others = builder.select(ends, others.type(None), others)
                    lanes = [lane + side for lane in range(run) for side in (0, run)]
                    halves = emit_shuffle(builder, halves, others, lanes)
                place = builder.add(out, builder.mul(start, start.type(4)))
                emit_store(builder, _as_words(builder, halves), place)

        return types.void(types.intp, types.intp, types.boolean, types.intp, types.intp), generate

    return round_line


def _multiply_add_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
    pairs = (builder.bitcast(side, ir.VectorType(_INT32, RUN)) for side in (left, right))
    return _instruction(builder, "dpbf16ps", total.type, total, *pairs)


multiply_words = tile_product(_multiply_add_pairs if PER_WORD == 2 else multiply_add)
round_square = square_transposer(_load_words)
round_run = copier(RUN // PER_WORD, _load_words)
round_tile_row = _line_rounder(TILE_COLUMNS)
round_tile_column = _line_rounder(TILE_ROWS)
round_short_row = _line_rounder(SQUARE)
round_word = _line_rounder(1)
