"""Readers of CSV, Parquet, JSON and Paddle's slot files."""

from shoal.data.tabular._blocks import Block, column_name, column_names, count_lines, lacking
from shoal.data.tabular._cells import (
    DATE_ID,
    ID,
    LABEL,
    NUMBER,
    SKIPPED,
    WHOLE_ID,
    close_gaps,
    deal,
    ids_of_cells,
    plain_rows,
)
from shoal.data.tabular._delimited import Records
from shoal.data.tabular._formats import (
    Format,
    TabularFile,
    open_tabular,
    tabular_files,
)
from shoal.data.tabular._objects import block_of, forget_names, require_keys
from shoal.data.tabular._partitions import partition_keys
from shoal.data.tabular._rows import Row, rows_in
from shoal.data.tabular._writers import write_table

__all__: list[str] = []
