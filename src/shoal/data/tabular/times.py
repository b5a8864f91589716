"""Times as seconds since 1970, the column that orders a log, and the log's latest rows."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.data.order import Indices
from shoal.ops.numba import Array

NAMED_AS_TIME = re.compile(r"(.*_)?(date|day|dt|ds|ts|hour|epoch|at)(_.*)?|.*time(stamp)?(_.*)?")
CALENDAR = ("year", "month", "day")
"""Folders that together name a day."""
PERIODS = {"hour": (3600, 24), "weekday": (86_400, 7)}
"""What comes round again: the seconds of one, and how many there are."""

_OF_EVENTS = re.compile(
    r"((event|log|impression|request|click|view|unix|created|utc|local)_?)*"
    r"(time|timestamp|ts|datetime|date|day|dt|ds|hour|epoch|at)(_(s|ms|us|ns|utc))?"
)
_OF_THINGS = re.compile(r".*(birth|dob|sign_?up|regist|join|release|publish|launch|expir).*")
_SERIAL_DAYS, _SERIAL_OF_1970 = (30_000, 60_000), 25_569
_PLAIN_DAYS = 19_000_101, 21_001_231
_ROWS_AT_ONCE = 1 << 20


def seconds_of(numbers: Array, are_dates: bool, sources: Array | None = None) -> Array:
    """Read epoch numbers in any unit, and days like 20240131. Small ones stay as they are.

    Those of a column that has dates are a spreadsheet's serial days. Numbers like 20240131 are days
    only if all such from the same one of the `sources` are.
    """
    units = 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.nan_to_num(numbers), "right")
    seconds = numbers / units
    is_serial = are_dates & (numbers >= _SERIAL_DAYS[0]) & (numbers < _SERIAL_DAYS[1])
    seconds[is_serial] = ((numbers[is_serial] - _SERIAL_OF_1970) * 86_400).round()
    if (is_day := (numbers >= _PLAIN_DAYS[0]) & (numbers <= _PLAIN_DAYS[1])).any():
        texts = pa.array(numbers[is_day].astype(np.int64)).cast(pa.string())
        days = pc.strptime(texts, "%Y%m%d", "s", error_is_null=True).cast(pa.int64())
        read = days.to_numpy(zero_copy_only=False)
        own = np.zeros(len(read)) if sources is None else sources[is_day]
        seconds[is_day] = np.where(np.isin(own, own[np.isnan(read)]), seconds[is_day], read)
    return seconds


def place_in(period: str, seconds: Array) -> Array:
    """Return the hour or the weekday in UTC, as a number. NaN stays."""
    length, count = PERIODS[period]
    return np.floor(seconds / length) % count


def covered(seconds: Array) -> tuple[str, ...]:
    """Return the periods of which these times have every one, as a model must to learn them."""
    known = seconds[~np.isnan(seconds)]
    return tuple(p for p, (_, n) in PERIODS.items() if len(np.unique(place_in(p, known))) == n)


def ordering(times: dict[str, Array]) -> tuple[str, ...]:
    """Guess which of the columns say when a row was logged, from a sample of each."""
    names = [name for name in times if not _OF_THINGS.fullmatch(name)]
    names = [name for name in names if np.isnan(times[name]).mean() < 0.5]
    choices: list[tuple[str, ...]] = [
        (name,) for name in names if not names[1:] or _OF_EVENTS.fullmatch(name)
    ]
    if len(calendar := tuple(name for name in CALENDAR if name in names)) > 1:
        choices = [*(each for each in choices if each[0] not in calendar), calendar]

    def moments(choice: tuple[str, ...]) -> int:
        return len(np.unique(joined([times[name] for name in choice])))

    return max(choices, key=moments, default=())


def joined(columns: Sequence[Array]) -> Array:
    """Return one number for a year, a month and a day. A row without a time is the earliest."""
    total = sum(column * 100.0**place for place, column in enumerate(reversed(columns)))
    return np.nan_to_num(np.asarray(total), nan=-np.inf)


def latest(times_of: Callable[[slice], Array], rows: int, count: int) -> Indices | None:
    """Return the latest rows, the oldest first, or None if all have one time.

    Rows of the same time count in the order of the files.
    """
    places, times, earliest = np.empty(0, np.int64), np.empty(0), np.inf
    for start in reversed(range(0, rows, _ROWS_AT_ONCE)):
        more = times_of(slice(start, start + _ROWS_AT_ONCE))
        earliest = min(earliest, more.min())
        later = np.flatnonzero(more > times[0]) if len(times) == count else np.arange(len(more))
        places, times = np.append(start + later, places), np.append(more[later], times)
        kept = times.argsort(kind="stable")[-count:]
        places, times = places[kept], times[kept]
    return places if earliest < times[-1] else None
