"""Reads Parquet files a bounded number of rows at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError

_BATCH_BYTES = 4 << 20
_MOST_ROWS = 1 << 15


def parquet_batches(
    path: Path, choose: Callable[[list[str]], list[str]] = list
) -> Iterator[tuple[int, Any]]:
    """Record batches of the columns that `choose` picks, each with the number of rows before it."""
    import pyarrow as pa  # Only here: it would add 50 MB to the reading of any text file.
    from pyarrow import parquet

    done = 0
    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            columns = choose(names := file.schema_arrow.names)
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
                wanted = None if columns == names else columns
                for batch in file.iter_batches(min(max(rows, 1), _MOST_ROWS), [number], wanted):
                    batch.validate(full=True)
                    yield done, batch
                    done += len(batch)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ShoalError(f"{path} is not sound Parquet ({error!s:.100}); copy it again.") from None
