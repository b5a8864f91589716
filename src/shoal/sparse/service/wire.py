"""Messages between clients and servers: a JSON header, and columns as one Arrow record batch."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.row_parameters import Page

PROTOCOL = 1
TOKEN_VARIABLE = "SHOAL_TOKEN"


def to_batch(columns: Mapping[str, Array]) -> pa.RecordBatch:
    """Vectors become plain columns and matrices fixed-size lists, without a copy."""

    def wrap(values: Array) -> pa.Array:
        kind, data = pa.from_numpy_dtype(values.dtype), np.ascontiguousarray(values).reshape(-1)
        flat = pa.Array.from_buffers(kind, len(data), [None, pa.py_buffer(data)])
        return (
            flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])
        )

    return pa.RecordBatch.from_arrays(list(map(wrap, columns.values())), list(columns))


def from_batch(batch: pa.RecordBatch) -> Page:
    """Read-only views of the batch's memory."""
    batch.validate()
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        nested = pa.types.is_fixed_size_list(column.type)
        flat = column.flatten() if nested else column
        numeric = pa.types.is_integer(flat.type) or pa.types.is_floating(flat.type)
        if not numeric or flat.null_count or column.null_count:
            raise ShoalError(f"the column {name!r:.50} must hold numbers, and no nulls.")
        values = np.frombuffer(
            flat.buffers()[1] or b"",
            _DTYPES[flat.type],
            len(flat),
            flat.offset * flat.type.byte_width,
        )
        columns[name] = values.reshape(len(column), column.type.list_size) if nested else values
    return columns


_DTYPES = {pa.from_numpy_dtype(np.dtype(code)): np.dtype(code) for code in "bhiqBHIQefd"}


def owned(values: Array) -> Array:
    """Return the values aligned and writable, as kernels need and a received buffer may not be."""
    return np.require(values, requirements=["C", "A", "W"])


def checked_token(token: str | None) -> str | None:
    """Return the token less surrounding space.

    It travels in an HTTP header, which takes only ASCII.
    """
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ShoalError("the token has characters other than printable ASCII; choose another.")
    return token or None
