"""Readers of CSV, Parquet, JSON and Paddle's slot files."""

from shoal.data.tabular.blocks import Block, column_name, column_names, count_lines, lacking
from shoal.data.tabular.cells import (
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
from shoal.data.tabular.delimited import Records
from shoal.data.tabular.formats import (
    Format,
    TabularFile,
    open_tabular,
    tabular_files,
)
from shoal.data.tabular.objects import block_of, forget_names, require_keys
from shoal.data.tabular.partitions import partition_keys
from shoal.data.tabular.rows import Row, rows_in
from shoal.data.tabular.writers import write_table

__all__: list[str] = []
