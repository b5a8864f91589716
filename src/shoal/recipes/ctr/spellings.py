"""One spelling for an id, however a spreadsheet or a keyboard has written it."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from functools import lru_cache
from typing import Literal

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


def one_text(text: str) -> str:
    """Accents, wide letters, odd spaces, quotes and dashes in their usual form."""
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
    """The dates that the text may be, like 2024-01-31, or 2024-01-31 09:30:00 with a time."""
    with suppress(ValueError, OverflowError):
        if match := _MOMENT.fullmatch(text.strip().upper().replace(" UTC", "Z")):
            day, hour, rest, half, zone = match.groups("")
            hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour or 0)
            clock = time.fromisoformat(f"{hours:02}{rest}{zone}")
            moments = [datetime.combine(each, clock) for each in _days(day, order)]
            texts = (str(each.astimezone(UTC) if zone else each) for each in moments)
            return sorted(each.removesuffix(MIDNIGHT) for each in texts)
    return []
