"""Decodes strips of a quantized weight for the matmul's packing step, and finds NF4's codes."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from torch import Tensor

from shoal.ops.frozen import E8M0, FP32, NF4, STEP_BITS, FrozenWeight
from shoal.ops.numba.runtime import ELEMENT_WORK, Array, array, helper, kernel, run_parts, split
from shoal.ops.numba.vectors import emit_shuffle, emit_store
from shoal.ops.numba.words import prefetch

Codes = tuple[int, int, int, int, int, int, int, int, int, int]
"""The addresses of the codes, the scales and the table; the inputs and the scales' bytes in a row;
the first column; the format's per_byte, block and scales; and the bits that rounding drops."""
NO_CODES: Codes = (0, 0, 0, 0, 0, 0, 0, 0, 0, 0)

_RUN, _ROWS_AHEAD = 8, 8
_DROPPED = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}
_BYTE, _INT32, _FLOAT = ir.IntType(8), ir.IntType(32), ir.FloatType()
_MIDPOINTS = np.convolve(NF4, [0.5, 0.5], "valid").astype(np.float32)


def codes_of(weight: FrozenWeight) -> Codes:
    """Describe a quantized weight, whose tensors are contiguous, to `decode_strip`."""
    data, scales, form = weight.data, weight.scales, weight.format
    assert form is not None and data.is_contiguous() and scales.is_contiguous()
    return (
        data.data_ptr(), scales.data_ptr(), weight.table.data_ptr(),
        data.shape[-1] * form.per_byte, scales.shape[-1], weight.first,
        form.per_byte, form.block, form.scales, _DROPPED[form.dtype],
    )  # fmt: skip


def _load(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _reader(kind: Any) -> Any:
    @intrinsic
    def read(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.zext(_load(builder, kind, arguments[0]), arguments[0].type)

        return types.intp(types.intp), generate

    return read


def _decoder(per_byte: int, count: int) -> Any:
    """Return an instruction that writes `count` values, given the bits of their scale."""
    floats, words = ir.VectorType(_FLOAT, count), ir.VectorType(_INT32, count)
    entry = ir.IntType(32 * per_byte)

    @intrinsic
    def decode(_: Any, codes: Any, table: Any, scale: Any, dropped: Any, out: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            codes, table, scale, dropped, out = arguments

            def spread(number: Any) -> Any:
                lane = builder.insert_element(words(None), builder.trunc(number, _INT32), _INT32(0))
                return emit_shuffle(builder, lane, lane, [0] * count)

            entries = ir.VectorType(entry, count // per_byte)(None)
            for place in range(count // per_byte):
                byte = _load(builder, _BYTE, builder.add(codes, codes.type(place)))
                offset = builder.mul(builder.zext(byte, table.type), table.type(4 * per_byte))
                found = _load(builder, entry, builder.add(table, offset))
                entries = builder.insert_element(entries, found, _INT32(place))
            factors = (builder.bitcast(x, floats) for x in (entries, spread(scale)))
            bits = builder.bitcast(builder.fmul(*factors), words)
            # To the nearest, and in a tie to the even one. With no bits to drop, both masks are 0.
            one = dropped.type(1)
            lost = builder.sub(builder.shl(one, dropped), one)
            is_odd = builder.and_(
                builder.lshr(bits, spread(dropped)), spread(builder.and_(lost, one))
            )
            raised = builder.add(builder.add(bits, spread(builder.lshr(lost, one))), is_odd)
            emit_store(builder, builder.and_(raised, spread(builder.not_(lost))), out)

        return types.void(*[types.intp] * 5), generate

    return decode


_byte_at, _word_at = _reader(_BYTE), _reader(_INT32)
_run_of_nibbles, _two_nibbles = _decoder(2, _RUN), _decoder(2, 2)
_run_of_bytes, _one_byte = _decoder(1, _RUN), _decoder(1, 1)


@helper
def decode_strip(codes: Codes, start: int, rows: int, columns: int, out: int, pitch: int) -> None:
    """Write fp32 rows, `pitch` bytes apart, of the strip that begins at element `start`."""
    data, scales, table, inputs, scale_bytes, first, per_byte, block, kind, dropped = codes
    top, left = divmod(start, inputs)
    first_block, skipped = divmod(first + left, block)
    source, row_bytes = data + start // per_byte, inputs // per_byte
    for row in range(rows):
        own, column, number = scales + (top + row) * scale_bytes, 0, first_block
        byte, line = source + row * row_bytes, out + row * pitch
        for ahead in range(0, columns, 64 * per_byte):
            prefetch(byte + _ROWS_AHEAD * row_bytes + (ahead >> per_byte - 1))
        while column < columns:
            if kind == FP32:
                scale = _word_at(own + 4 * number)
            elif kind == E8M0:
                scale = _byte_at(own + number) << 23
            else:
                steps = _byte_at(own + 4 + number)
                scale = _word_at(own) - (steps >> 1 << STEP_BITS) | steps << 31
            number += 1
            end = min(columns, (number - first_block) * block - skipped)
            if per_byte == 2:
                while column + _RUN <= end:
                    _run_of_nibbles(byte + (column >> 1), table, scale, dropped, line + 4 * column)
                    column += _RUN
                while column < end:
                    _two_nibbles(byte + (column >> 1), table, scale, dropped, line + 4 * column)
                    column += 2
            else:
                while column + _RUN <= end:
                    _run_of_bytes(byte + column, table, scale, dropped, line + 4 * column)
                    column += _RUN
                while column < end:
                    _one_byte(byte + column, table, scale, dropped, line + 4 * column)
                    column += 1


@kernel
def _nearest(blocks: Array, scales: Array, out: Array) -> None:
    codes = np.empty(blocks.shape[1], np.int32)
    for block in range(len(blocks)):
        values, sign = blocks[block], np.sign(scales[block])
        codes[:] = 0
        for midpoint in _MIDPOINTS:
            bound = midpoint * abs(scales[block])
            for place in range(len(values)):
                codes[place] += np.int32(sign * values[place] > bound)
        for place in range(out.shape[1]):
            out[block, place] = codes[2 * place] << 4 | codes[2 * place + 1]


def nearest_nf4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Return (..., size / 2) bytes of codes, for fp32 blocks (..., size) and scales (...)."""
    size = blocks.shape[-1]
    out = blocks.new_empty(*scales.shape, size // 2, dtype=torch.uint8)
    given = (
        array(blocks).reshape(-1, size),
        array(scales).ravel(),
        array(out).reshape(-1, size // 2),
    )
    bounds = split(scales.numel(), ELEMENT_WORK * size)
    run_parts(bounds, lambda _, start, stop: _nearest(*(each[start:stop] for each in given)))
    return out
