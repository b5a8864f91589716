"""The errors that users see, and the phrases that their messages share."""

import difflib
from collections import Counter
from collections.abc import Iterable

__all__ = ["PeerError", "ShoalError"]

_RESUME = "run the same command again to resume from the last checkpoint."


class ShoalError(Exception):
    """A mistake that the user can mend. The message names the cause and the cure."""


class PeerError(ShoalError):
    """A process or server that the run needs has died or stalled. The run can be resumed."""


def _one_of(choices: Iterable[object]) -> str:
    """Write `[2, 4, 8]` as "2, 4 or 8"."""
    *first, last = map(str, choices)
    return f"{', '.join(first)} or {last}" if first else last


def _nearest(word: str, choices: Iterable[str], likeness: float = 0.75) -> str | None:
    """Return the choice that `word` may be a slip for, and none that only resembles it."""
    for choice in difflib.get_close_matches(word, list(choices), n=5):
        # A short word with two letters swapped, or one missing, has a low ratio.
        stray = (Counter(word) - Counter(choice)) + (Counter(choice) - Counter(word))
        if stray.total() <= 1 or difflib.SequenceMatcher(None, choice, word).ratio() >= likeness:
            return choice
    return None


def _suggest(word: str, choices: Iterable[str]) -> str:
    """Return the cure for an unknown name: the nearest known one, or else all of them."""
    known = list(choices)
    longer = (choice for choice in known if len(word) > 2 and choice.startswith(word))
    nearest = _nearest(word, known) or min(longer, key=len, default=None)
    return f"did you mean {nearest}?" if nearest else f"use {_one_of(known)}."


def _require_at_least(minimum: float, values: dict[str, float | None]) -> None:
    """Refuse any named value that is set and is below `minimum` or not finite."""
    for name, value in values.items():
        if value is not None and not minimum <= value < float("inf"):
            raise ShoalError(f"{name} is {value}; use a number that is at least {minimum}.")


def _require_version(path: object, found: object, newest: int) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int) or found < 1:
        raise ShoalError(f"{path} has no valid format version; restore it from a copy.")
    if found > newest:
        raise ShoalError(
            f"{path} has format version {found}, and this Shoal reads up to version {newest}; "
            "upgrade Shoal."
        )
