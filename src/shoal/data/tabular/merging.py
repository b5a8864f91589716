"""Merges the blocks of small files, since each column of a block has a cost that no row adds to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa

from shoal.data.tabular.blocks import Block, merged_blocks
from shoal.data.tabular.delimited import Records
from shoal.errors import ShoalError

Part = TypeVar("Part", bound=Block | Records)
Result = TypeVar("Result")

_MOST_BYTES, _MOST_PARTS = 2 << 20, 256


def _form_and_size(part: Block | Records) -> tuple[object, int]:
    """Return what parts must share to be merged, and this one's bytes."""
    if isinstance(part, Records):
        return (part.header.names, part.header.delimiter), len(part.data)
    types = [(name, column.type) for name, column in part.columns.items()]
    size = sum(column.get_total_buffer_size() for column in part.columns.values())
    return (types, part.sparse, part.decimal_comma, part.keys, part.joined), size


def alike_runs(parts: Iterable[Part]) -> Iterator[list[Part]]:
    """Yield the parts in order, with small neighbours that have the same columns in one list."""
    run: list[Part] = []
    form, size = None, 0
    try:
        for part in parts:
            own, more = _form_and_size(part)
            if run and (own != form or size + more > _MOST_BYTES):
                yield run
                run, size = [], 0
            run.append(part)
            form, size = own, size + more
            if size >= _MOST_BYTES or len(run) == _MOST_PARTS:
                yield run
                run, size = [], 0
    except ShoalError:  # A mistake in an earlier file is named first.
        yield from [run] if run else ()
        raise
    yield from [run] if run else ()


def _merged(run: Sequence[Any]) -> Any:
    if isinstance(run[0], Block):
        return merged_blocks(run)
    return replace(run[0], data=b"".join(each.data for each in run), sources=tuple(run))


def at_once(work: Callable[[Part], Result], run: Sequence[Part]) -> list[Result]:
    """Do the work on a run as one part. If that fails, do it on each, for the first mistake."""
    if len(run) > 1:
        with suppress(ShoalError, pa.ArrowException):
            return [work(_merged(run))]
    return [work(part) for part in run]
