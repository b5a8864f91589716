"""One text for a value, whichever type held it and whichever program or keyboard wrote it."""

import ast
import json
import re
import unicodedata
import warnings
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Spelling = Literal["exact", "text", "whole", "date", "dmy", "mdy"]
"""exact is that of format version 1. The last two are dates that put the day or month first."""
DATES = ("date", "dmy", "mdy")

ISO_DATE = r"^.{4}-..-..( .{8})?$"
MIDNIGHT = " 00:00:00"
# What spreadsheets make of dates and of whole numbers.
SERIAL_DAY = r"^[3-5][0-9]{4}(\.0*)?$"
THOUSANDS_POINTS = r"^-?[1-9][0-9]{0,2}(\.[0-9]{3})+$"
ROUNDED = r"^-?[0-9]([.,][0-9]+)?[eE]\+1[1-9]$"
RESHAPED = rf"^-?[1-9][0-9]{{0,2}}([, '][0-9]{{3}})+$|{ROUNDED}"

_TYPED = str.maketrans("‘’“”‐–—−", "''\"\"----")
_SERIAL_ZERO = datetime(1899, 12, 30)
_PLAIN_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日", "%d.%m.%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
_ORDERED_DAYS = {
    "dmy": ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"),
    "mdy": ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"),
}
_MOMENT = re.compile(
    r"(.{,20}?)(?:[T ,]+([0-9]{1,2})(:[0-9:.,]+) ?([AP]M)? ?(Z|[-+][0-9:]+)?)?", re.I | re.S
)
_ISO_MOMENT = r"[0-9]{4}-..-..([T ]..:..|T..:.*| ..:..:...+| ..:..[^:].*| 00:00:00)"
_LONG = r"(0|[1-9][0-9]*)\.[0-9]{4,}[1-9]|[1-9][0-9]{3,}\.[0-9]+[1-9]"
_FRACTION = rf"-?({_LONG}|(0|[1-9][0-9]*)\.[0-9]*[1-9]0+|[0-9](\.[0-9]+)?[eE][-+][0-9]{{1,3}})"
_CLOCK = r"[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]*0"
_SPAN = r"(-?[0-9]{1,9}) days?(?:,? \+?([0-9]{1,2}):([0-9]{2}):([0-9]{2}(?:\.[0-9]{1,9})?))?"
UNUSUAL = f"^({_ISO_MOMENT}|{_FRACTION}|{_CLOCK}|{_SPAN})$"
SPAN = f"^{_SPAN}$"

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def one_text(text: str) -> str:
    """Put accents, wide letters, odd spaces, quotes and dashes in their usual form."""
    return unicodedata.normalize("NFKC", text).translate(_TYPED)


@lru_cache(1 << 12)
def _days(text: str, order: Spelling) -> frozenset[datetime]:
    if re.fullmatch(SERIAL_DAY, text):
        return frozenset([_SERIAL_ZERO + timedelta(float(text))])
    ordered = (f for name, forms in _ORDERED_DAYS.items() if order in (name, "date") for f in forms)
    found = set()
    for form in (*_PLAIN_DAYS, *ordered):
        with suppress(ValueError):
            found.add(datetime.strptime(text, form))
    return frozenset(found)


def readings(text: str, order: Spelling) -> list[str]:
    """Return the dates that the text may be, like 2024-01-31 or 2024-01-31 09:30:00."""
    with suppress(ValueError, OverflowError):
        if match := _MOMENT.fullmatch(text.strip().upper().replace(" UTC", "Z")):
            day, hour, rest, half, zone = match.groups("")
            hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour or 0)
            clock = time.fromisoformat(f"{hours:02}{rest}{zone}")
            moments = [datetime.combine(each, clock) for each in _days(day, order)]
            texts = (str(each.astimezone(UTC) if zone else each) for each in moments)
            return sorted(each.removesuffix(MIDNIGHT) for each in texts)
    return []


def of_a_usual_type(values: pa.Array) -> pa.Array:
    """Convert types that few readers have. A span of time becomes its seconds."""
    kind = values.type
    if pa.types.is_duration(kind):
        return pc.divide(values.cast(pa.int64()).cast("f8", safe=False), _PER_SECOND[kind.unit])
    if pa.types.is_float16(kind):
        return pa.array(values.to_numpy(zero_copy_only=False).astype(str)).cast(pa.float64())
    if isinstance(kind, pa.BaseExtensionType) and kind.extension_name == "arrow.uuid":
        return pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    return values


def usual_spelling(text: str) -> str:
    """Respell a text that matches UNUSUAL. A time without a zone is taken for UTC."""
    if re.fullmatch(_FRACTION, text):
        # A float32 that has passed through a Python float is printed with more digits.
        if 0 < (number := abs(float(text))) < 2**23 and number == float(np.float32(number)):
            text = str(np.float32(text))
        return f"{Decimal(text).normalize():f}"
    if re.fullmatch(_CLOCK, text):
        return text.rstrip("0").rstrip(".")
    if span := re.fullmatch(_SPAN, text):
        days, hours, minutes, seconds = map(Decimal, span.groups("0"))
        return f"{(((days * 24 + hours) * 60 + minutes) * 60 + seconds).normalize():f}"
    moment = next(iter(readings(text, "date")), text)
    return moment.removesuffix("+00:00").removesuffix(MIDNIGHT)


def _unquoted(word: str) -> str:
    if word[0] not in "'\"":
        return "" if word in ("None", "null", "NULL", "nan", "NaN", "<NA>") else word.strip()
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        if "\\" in word:
            text = json.loads(word) if word[0] == '"' else ast.literal_eval(word)
            return str(text.encode().decode())
    return word[1:-1]


def unbracketed(text: str, separator: str) -> str | None:
    """Join a list as JSON, Python, NumPy or Spark prints it; None if a part is left out."""
    inner = re.sub(rf"np\.\w+\(({_QUOTED}|[^()]*)\)", r"\1", text.strip()[1:-1])
    bare = re.sub(_QUOTED, "", inner)
    if "[" in bare or "]" in bare:
        return text
    words = re.findall(_QUOTED + (r"|[^,\s][^,]*" if "," in bare else r"|\S+"), inner)
    return None if "..." in words[1:-1] else separator.join(map(_unquoted, words))
