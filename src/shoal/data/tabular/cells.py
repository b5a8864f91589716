"""Reads a column of any Arrow type as ids, as numbers or as labels."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.data.tabular.blocks import Block
from shoal.data.tabular.scanning import ids_of_cells
from shoal.data.tabular.spellings import (
    DATES,
    ISO_DATE,
    MIDNIGHT,
    RESHAPED,
    SPAN,
    THOUSANDS_POINTS,
    UNUSUAL,
    Spelling,
    of_a_usual_type,
    one_text,
    readings,
    unbracketed,
    usual_spelling,
)
from shoal.data.tabular.times import seconds_of
from shoal.errors import ShoalError
from shoal.ops.numba import Array

MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?", "-"])
_NO_TIME = pa.array([*MISSING.to_pylist(), "nat"])
PLAIN_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
_NO_TEXT = pa.scalar("")
_TRUTHS = {"true": "1", "false": "0"}
_LABELS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), 1.0),
    **dict.fromkeys(("0", "-1", "false", "f", "no", "n"), 0.0),
}


def flags(mask: pa.Array) -> Array:
    return (mask.fill_null(False) if mask.null_count else mask).to_numpy(zero_copy_only=False)


def _offsets(text: pa.Array) -> Array:
    return np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, 4 * text.offset)


def _bytes_of(text: pa.Array) -> bytes:
    """Return its texts, one after another. A slice's buffer has others' too."""
    offsets, data = _offsets(text), text.buffers()[2]
    return bytes(data[offsets[0] : offsets[-1]]) if data else b""


def _iso_seconds(text: pa.Array) -> Array | None:
    """Read ISO times that all have a zone, or all lack one."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            moments = text.cast(pa.timestamp("us", zone)).cast(pa.int64())
            return moments.to_numpy(zero_copy_only=False) / 1e6
    return None


class Cells:
    """A column's values, one after another, and the bounds of each row's if it may have several.

    Unless `uniform`, some types and spellings of one value differ, as they did for older models.
    """

    def __init__(self, block: Block, name: str, uniform: bool = False) -> None:
        self.block, self.name, self._uniform = block, name, uniform
        values = block.columns[name] if name in block.columns else pa.nulls(block.rows)
        self.bounds: Array | None = None
        is_list = pa.types.is_nested(values.type) and not pa.types.is_map(values.type)
        if is_list and hasattr(values.type, "value_type"):
            sizes = pc.list_value_length(values).fill_null(0).to_numpy()
            self.bounds, values = np.append(0, sizes.cumsum()), values.flatten()
        self.values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        self.values = of_a_usual_type(self.values) if uniform else self.values
        kind = self.values.type
        self.numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)

    @property
    def sources(self) -> Array | None:
        """`Block.sources`, for each value."""
        sources = self.block.sources
        if sources is None or self.bounds is None:
            return sources
        return sources.repeat(np.diff(self.bounds))

    def refusal(self, place: int, problem: str) -> ShoalError:
        """Return the error for the value at `place`."""
        row = place if self.bounds is None else np.searchsorted(self.bounds, place, "right") - 1
        value = self.values[place].as_py()
        shown = "empty" if value is None else f"{value!r:.50}"
        return ShoalError(f"{self.block.where(int(row))}: {self.name} is {shown}, {problem}")

    def text(self) -> pa.Array:
        if pa.types.is_string((values := self.values).type):
            return values
        try:
            if pa.types.is_decimal(values.type):
                return pa.array(
                    [None if v is None else f"{v:f}" for v in values.to_pylist()], "string"
                )
            return values.cast(pa.string())
        except pa.ArrowException:
            problem = f"of type {values.type}; leave it out with --columns {self.name}=skip."
            raise self.refusal(0, problem) from None

    def _changed(
        self,
        text: pa.Array,
        chosen: pa.Array,
        change: Callable[[str], str | None],
        problem: str = "",
    ) -> pa.Array:
        """Make `change` to the chosen values. Where it gives None, the value is refused."""
        if not (mask := flags(chosen)).any():
            return text
        coded = text.filter(mask).dictionary_encode()
        changed = pa.array(map(change, coded.dictionary.to_pylist()), "string").take(coded.indices)
        if changed.null_count:
            raise self.refusal(np.flatnonzero(mask)[flags(changed.is_null()).argmax()], problem)
        return pc.replace_with_mask(text, pa.array(mask), changed)

    def usual_text(self, text: pa.Array) -> pa.Array:
        return self._changed(text, pc.invert(pc.string_is_ascii(text)), one_text)

    def split(self, separators: str) -> "Cells":
        """Cut each text at any of these characters, or read it as a list in brackets."""
        if self.numeric or not separators:
            return self
        text, cuts = self.text(), "".join(f"\\x{ord(each):02x}" for each in separators)
        data = _bytes_of(text)
        if data.isascii() and not any(byte in data for byte in f"[{separators}".encode()):
            return self
        listed = pc.match_substring_regex(text, r"(?s)^\s*\[.*\]\s*$")
        problem = "a list that was cut short when it was printed; save all of it."
        text = self._changed(text, listed, partial(unbracketed, separator=separators[0]), problem)
        text = self.usual_text(text)
        lists = pc.split_pattern_regex(pc.if_else(pc.equal(text, ""), None, text), f"[{cuts}]")
        ends = np.append(0, pc.list_value_length(lists).fill_null(0).to_numpy().cumsum())
        parts = copy.copy(self)
        parts.values, parts.bounds = (
            lists.flatten(),
            ends if self.bounds is None else ends[self.bounds],
        )
        return parts

    def _refuse_reshaped(self, text: pa.Array, pattern: str) -> None:
        if (odd := flags(pc.match_substring_regex(text, pattern))).any():
            problem = (
                "where a whole number belongs; save it with all its digits and nothing between."
            )
            raise self.refusal(int(odd.argmax()), problem)

    def _respelled(self, text: pa.Array, spelling: Spelling) -> pa.Array:
        data = _bytes_of(text)  # Each pattern below takes long to compile.
        is_plain = not data or (data.isalnum() if spelling == "text" else data.isdigit())
        if is_plain and spelling not in DATES:
            return text
        text = text if spelling == "exact" else self.usual_text(text)
        text = pc.ascii_trim_whitespace(text) if self._uniform else text
        if spelling == "whole":
            self._refuse_reshaped(
                text, RESHAPED + f"|{THOUSANDS_POINTS}" * self.block.decimal_comma
            )
        text = self._dates(text, spelling) if spelling in DATES else text
        if not self._uniform:
            return text
        if spelling != "text":  # Among names, NA may be one.
            text = pc.if_else(pc.is_in(pc.ascii_lower(text), MISSING), "", text)
        return self._changed(text, pc.match_substring_regex(text, UNUSUAL), usual_spelling)

    def _dates(self, text: pa.Array, spelling: Spelling) -> pa.Array:
        def one_date(value: str) -> str | None:
            return found[0] if len(found := readings(value, spelling)) == 1 else None

        usual = pc.and_not(pc.match_substring_regex(text, ISO_DATE), pc.ends_with(text, MIDNIGHT))
        problem = (
            "not one clear date; write it like 2024-01-31, or train with "
            f"--columns {self.name}=date:dmy, {self.name}=date:mdy or {self.name}=id."
        )
        unusual = pc.and_not(pc.match_substring_regex(text, "[0-9]"), usual)
        return self._changed(text, unusual, one_date, problem)

    def ids(self, separator: str | None, spelling: Spelling = "exact") -> tuple[Array, Array]:
        """Return the ids, and how many each row has.

        A value is the same id in any type of column.
        """
        if self._uniform and separator:
            return self.split(separator).ids(None, spelling)
        if pa.types.is_integer(self.values.type) and spelling not in DATES:
            ids = self.values.drop_null().to_numpy().astype(np.int64)
            counts = flags(self.values.is_valid()).astype(np.int32)
        else:
            text = self._float_text() if pa.types.is_floating(self.values.type) else self.text()
            text = self._respelled(text.fill_null(_NO_TEXT) if text.null_count else text, spelling)
            offsets, data = _offsets(text), np.frombuffer(text.buffers()[2] or b"", np.uint8)
            offsets.flags.writeable = data.flags.writeable = False
            ids, counts = ids_of_cells(offsets, data, ord(separator) if separator else -1)
        if self.bounds is not None:
            counts = np.diff(np.append(0, counts.cumsum())[self.bounds]).astype(np.int32)
        return ids, counts

    def _float_text(self) -> pa.Array:
        values = self.values.to_numpy(zero_copy_only=False)
        if (inexact := np.abs(values) > 2 ** (np.finfo(values.dtype).nmant + 1)).any():
            problem = "a float too large to be an exact id; store ids as integers or as text."
            raise self.refusal(int(inexact.argmax()), problem)
        whole = pa.array(np.nan_to_num(values).astype(np.int64), mask=np.isnan(values))
        return pc.if_else(np.mod(values, 1) > 0, self.text(), whole.cast(pa.string()))

    def numbers(self, width: int, spelling: Spelling = "exact") -> Array:
        """Return (rows, width) float64 values, with NaN for missing ones."""
        return self.split("|")._numbers(width, spelling)

    def _numbers(self, width: int, spelling: Spelling) -> Array:
        if spelling == "whole" and self.block.decimal_comma:
            self._refuse_reshaped(self.text(), THOUSANDS_POINTS)
        values = self._floats()
        if (infinite := np.isinf(values)).any():
            raise self.refusal(int(infinite.argmax()), "not a finite number; leave the cell empty.")
        if self.bounds is None and width == 1:
            return values[:, None]
        bounds = np.arange(len(values) + 1) if self.bounds is None else self.bounds
        sizes = np.diff(bounds)
        is_given = np.diff(np.append(0, (~np.isnan(values)).cumsum())[bounds]) > 0
        if (odd := is_given & (sizes != width)).any():
            raise ShoalError(
                f"{self.block.where(int(odd.argmax()))}: {self.name} has {sizes[odd.argmax()]} "
                f"number(s); give {width} or none, or read it with --columns {self.name}=id."
            )
        out = np.full((self.block.rows, width), np.nan)
        out[is_given] = values[is_given.repeat(sizes)].reshape(-1, width)
        return out

    def _floats(self) -> Array:
        values = self.values if self.numeric or self.values.type == pa.bool_() else self.text()
        try:
            floats = values.cast(pa.float64(), safe=False)
        except pa.ArrowInvalid:
            text = pc.utf8_lower(pc.utf8_trim_whitespace(values))
            text = pc.if_else(pc.is_in(text, MISSING), None, pc.replace_substring(text, "−", "-"))
            text = self._changed(text, pc.match_substring_regex(text, SPAN), usual_spelling)
            text = self._changed(text, pc.is_in(text, pa.array([*_TRUTHS])), _TRUTHS.get)
            if self.block.decimal_comma:
                text = pc.replace_substring(text, ",", ".")
            if (bad := flags(pc.invert(pc.match_substring_regex(text, PLAIN_NUMBER)))).any():
                problem = (
                    f"not a plain number; write it like 1234.5, or give --columns {self.name}=id."
                )
                raise self.refusal(int(bad.argmax()), problem) from None
            floats = text.cast(pa.float64())
        return floats.to_numpy(zero_copy_only=False)

    def times(self, spelling: Spelling) -> Array:
        """Return (rows,) seconds since 1970, with NaN for missing ones."""
        if self.bounds is not None:
            if ((sizes := np.diff(self.bounds)) > 1).any():
                raise self.refusal(self.bounds[sizes.argmax()] + 1, "a second time; keep one.")
            return np.where(
                sizes == 1, np.append(self._times(spelling), 0)[self.bounds[:-1]], np.nan
            )
        return self._times(spelling)

    def _times(self, spelling: Spelling) -> Array:
        text = self.text()
        if (usual := _iso_seconds(text)) is not None:
            return usual
        with suppress(pa.ArrowInvalid):
            numbers = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
            return seconds_of(numbers, spelling in DATES, self.sources)
        text = pc.ascii_trim_whitespace(self.usual_text(text))
        text = pc.if_else(pc.is_in(pc.ascii_lower(text), _NO_TIME), None, text)
        plain = pc.replace_substring(text, ",", ".") if self.block.decimal_comma else text
        is_number = pc.match_substring_regex(plain, PLAIN_NUMBER)
        numbers = pc.if_else(is_number, plain, None).cast(pa.float64())
        dates = self._dates(
            pc.if_else(is_number, None, text), spelling if spelling in DATES else "date"
        )
        if (seconds := _iso_seconds(dates := pc.replace_substring(dates, "+00:00", ""))) is None:
            odd = next(n for n in range(len(dates)) if _iso_seconds(dates[n : n + 1]) is None)
            problem = f"not a time; write it like 2024-01-31, or give --columns {self.name}=skip."
            raise self.refusal(odd, problem)
        numbers = numbers.to_numpy(zero_copy_only=False)
        return np.fmax(seconds, seconds_of(numbers, spelling in DATES, self.sources))

    def labels(self) -> Array:
        """Return (rows,) float32 zeros and ones, with NaN where a row has no label."""
        coded = self.text().fill_null("").dictionary_encode()
        words = (word.strip().lower().replace(",", ".") for word in coded.dictionary.to_pylist())
        plain = (word.rstrip("0").rstrip(".") if "." in word else word for word in words)
        known = np.array([_LABELS.get(word, -1 if word else np.nan) for word in plain], np.float32)
        labels = known[coded.indices.to_numpy()]
        if (labels < 0).any():
            problem = (
                "not a label; use 1 and 0, true and false, or yes and no, or another --label, "
                f'which may be a comparison like "{self.name}>=4".'
            )
            raise self.refusal(int((labels < 0).argmax()), problem)
        if self.bounds is None:
            return labels
        sizes = np.diff(self.bounds)
        if (sizes > 1).any():
            raise self.refusal(self.bounds[(sizes > 1).argmax()] + 1, "a second label; keep one.")
        return np.where(sizes == 1, np.append(labels, np.float32(0))[self.bounds[:-1]], np.nan)
