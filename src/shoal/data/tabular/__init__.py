"""Tabular files: their readers, and how their columns become ids, numbers, times and labels."""

from shoal.data.tabular.batches import unpadded
from shoal.data.tabular.blocks import Block, column_name, column_names, lacking
from shoal.data.tabular.cells import Cells
from shoal.data.tabular.events import (
    EVENT,
    Events,
    Names,
    as_typed,
    in_order,
    key_column,
    places_in,
    single_ids,
    sort_events,
    spans,
    stored_events,
)
from shoal.data.tabular.formats import Format, TabularFile, open_tabular, tabular_files
from shoal.data.tabular.inference import (
    NEVER_REPEATS,
    OF_DAYS,
    SHARE_OF_NEW,
    Corrections,
    describe,
    infer_schema,
    measured_columns,
    require_targets,
    revised_schema,
    survey_files,
    with_sorted,
)
from shoal.data.tabular.joins import SideTable, parse_join, read_sides
from shoal.data.tabular.objects import as_text, block_of, forget_names, names_in, require_keys
from shoal.data.tabular.parsing import (
    DTYPES,
    Targets,
    labels_of,
    parse_comparison,
    shape_of_targets,
    write_rows,
)
from shoal.data.tabular.partitions import partition_keys
from shoal.data.tabular.rows import Row, rows_in
from shoal.data.tabular.schema import COLUMNS, Column, Rows, Schema
from shoal.data.tabular.spellings import DATES
from shoal.data.tabular.times import covered, joined, latest, ordering
from shoal.data.tabular.writers import write_table

__all__: list[str] = []
