"""Paddle's three slot formats, with one sample on each line. A slot becomes a column of lists."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.data.tabular.blocks import Block, TextFile, column_name, whole_records
from shoal.errors import ShoalError
from shoal.ops.numba import Array

_MOST_SLOTS = 4096


class _Lines(NamedTuple):
    """The words of some lines that are not blank."""

    path: Path
    numbers: Array
    bounds: Array
    words: pa.Array
    blank: int

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.numbers[row]}"

    def block(self, slots: dict[str, tuple[Array, pa.Array]]) -> Block:
        """Make a block from each slot's count on every line, and its values."""
        columns = {
            name: pa.ListArray.from_arrays(np.append(0, counts.cumsum()).astype(np.int32), values)
            for name, (counts, values) in slots.items()
        }
        return Block(len(self.numbers), columns, self.where, sparse=True, passed_over=self.blank)


def _lines(file: TextFile) -> Iterator[_Lines]:
    for first, data in whole_records(file):
        lines = pc.ascii_trim_whitespace(
            pc.split_pattern(pa.array([data], pa.string()), "\n").values
        )
        filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
        if len(filled):
            words = pc.ascii_split_whitespace(lines.take(filled))
            blank = len(lines) - 1 - len(filled)
            yield _Lines(file.path, first + filled, words.offsets.to_numpy(), words.values, blank)


def read_pairs(file: TextFile, slot_first: bool) -> Iterator[Block]:
    """Words of the form slot:value, or else id:slot."""
    for lines in _lines(file):
        rows = np.repeat(np.arange(len(lines.numbers)), np.diff(lines.bounds))
        pairs = pc.split_pattern(lines.words, ":", max_splits=1, reverse=not slot_first)
        if len(bad := np.flatnonzero(np.diff(pairs.offsets.to_numpy()) != 2)):
            raise ShoalError(
                f"{lines.where(rows[bad[0]])} has the word {lines.words[bad[0]].as_py()!r:.40}; "
                f"write each as {'slot:value' if slot_first else 'id:slot'}."
            )
        coded = pc.list_element(pairs, int(not slot_first)).dictionary_encode()
        if len(coded.dictionary) > _MOST_SLOTS:
            raise ShoalError(
                f"{lines.where(0)} and those after it name over {_MOST_SLOTS:,} slots; if the two "
                f"sides are swapped, give --format {'id-slot' if slot_first else 'slot'}."
            )
        names, renamed = np.unique(
            [column_name(name) for name in coded.dictionary.to_pylist()], return_inverse=True
        )
        slots = renamed.astype(np.int16)[coded.indices.to_numpy()]
        places = np.split(slots.argsort(kind="stable"), np.bincount(slots).cumsum()[:-1])
        values = pc.list_element(pairs, int(slot_first))
        found = {
            str(name): (np.bincount(rows[at], minlength=len(lines.numbers)), values.take(at))
            for name, at in zip(names, places, strict=True)
        }
        yield lines.block(dict(sorted(found.items(), key=lambda item: (len(item[0]), item[0]))))


def multislot_count(line: str) -> int | None:
    """Return how many slots the line has, if it reads as MultiSlot."""
    words, place, slots = line.split(), 0, 0
    while place < len(words) and words[place].isdecimal() and len(words[place]) < 10:
        place, slots = place + 1 + int(words[place]), slots + 1
    return slots if place == len(words) and 1 < slots <= _MOST_SLOTS else None


def read_multislot(file: TextFile, names: Sequence[str]) -> Iterator[Block]:
    """Read lines that have, for each slot in turn, a count and then that many values."""
    for lines in _lines(file):
        places, ends, slots = lines.bounds[:-1].astype(np.int64), lines.bounds[1:], {}
        for name in names:
            _require(places < ends, lines, f"ends before the slot {name}")
            texts = lines.words.take(places)
            whole = pc.match_substring_regex(texts, "^[0-9]{1,9}$").to_numpy(zero_copy_only=False)
            _require(whole, lines, f"has no count where the slot {name} starts")
            counts = texts.cast(pa.int64()).to_numpy()
            _require(places + counts < ends, lines, f"ends within the slot {name}")
            at = np.arange(counts.sum()) + np.repeat(places + 1 + counts - counts.cumsum(), counts)
            slots[name], places = (counts, lines.words.take(at)), places + 1 + counts
        _require(places == ends, lines, f"goes on after its {len(names)} slots")
        yield lines.block(slots)


def _require(sound: Array, lines: _Lines, problem: str) -> None:
    if not sound.all():
        raise ShoalError(
            f"{lines.where(int(sound.argmin()))} {problem}; mend the line, or list the file's "
            "slots in order with --slots."
        )
