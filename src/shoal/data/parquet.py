"""Reads Parquet files a bounded number of rows at a time."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError

_MOST_ROWS = 1 << 15
# For a batch in which every value is the longest of its column's dictionary.
_WORST_TO_USUAL = 16


def batch_bytes(columns: int) -> int:
    """Return a batch's size. Each column costs by itself, so a wide table needs larger ones."""
    return max(4 << 20, columns << 12)


def _longest_entry(values: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(values.type):
        return pc.max(pc.binary_length(values.dictionary)).as_py() or 0
    if pa.types.is_struct(values.type):
        return max(map(_longest_entry, values.flatten()), default=0)
    return _longest_entry(values.values) if pa.types.is_nested(values.type) else 0


def _rows_at_once(coded: Any, number: int, wanted: list[str] | None) -> int:
    """Estimate the rows to read, from `coded`, as a row group states only its encoded size."""
    group = coded.metadata.row_group(number)
    chunks = [group.column(place) for place in range(group.num_columns)]
    budget, count = batch_bytes(len(chunks)) * group.num_rows, max(1, group.num_rows)
    size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
    rows = min(max(budget // max(1, size), 1), _MOST_ROWS)
    if any(chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page for chunk in chunks):
        values = Counter[str]()
        for chunk in chunks:
            values[chunk.path_in_schema.partition(".")[0]] += chunk.num_values
        may_swell = size * max(count, *values.values()) > _WORST_TO_USUAL * budget // count
        for first in islice(coded.iter_batches(rows, [number], wanted), 1) if may_swell else ():
            columns = zip(first.schema.names, first.columns, strict=True)
            worst = sum(_longest_entry(c) * max(count, values[name]) for name, c in columns)
            rows = min(rows, max(_WORST_TO_USUAL * budget // max(1, worst), 1))
    return rows


def parquet_batches(
    path: Path, choose: Callable[[list[str]], list[str]] = list
) -> Iterator[tuple[int, Any]]:
    """Record batches of the columns that `choose` picks, each with the number of rows before it."""
    import pyarrow as pa  # Only here: it would add 50 MB to the reading of any text file.
    from pyarrow import parquet

    done, opened = 0, partial(parquet.ParquetFile, path, pre_buffer=False, buffer_size=1 << 20)
    try:
        with opened() as file, opened(read_dictionary=range(len(file.schema))) as coded:
            columns = choose(names := file.schema_arrow.names)
            wanted = None if columns == names else columns
            for number in range(file.num_row_groups):
                rows = _rows_at_once(coded, number, wanted)
                for batch in file.iter_batches(rows, [number], wanted):
                    batch.validate(full=True)
                    yield done, batch
                    done += len(batch)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ShoalError(f"{path} is not sound Parquet ({error!s:.100}); copy it again.") from None
