"""Folders named like country=DE, whose keys are columns of the files in them."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from shoal.data.tabular.blocks import Block, column_name

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_keys(parent: Path, named: Collection[Path]) -> dict[str, str | None]:
    """Return the keys of the files in `parent`.

    They are those below a folder that the user has `named`, and any leading straight to it.
    """
    keys: dict[str, str | None] = {}
    for folder in (full := Path(os.path.abspath(parent)), *full.parents):
        if match := re.fullmatch(r"([^=]+)=(.*)", folder.name):
            value = None if match[2] in (_NULL, "") else unquote(match[2])
            keys.setdefault(column_name(unquote(match[1])), value)
        elif not any(above in named for above in folder.parents):
            break
    return keys


def with_keys(block: Block, keys: Mapping[str, str | None]) -> Block:
    """Add the keys as columns. One that the file itself has stays as it is."""
    added = {
        name: pa.repeat(pa.scalar(value, pa.string()), block.rows)
        for name, value in keys.items()
        if name not in block.columns
    }
    return replace(block, columns=block.columns | added, keys=frozenset(added))
