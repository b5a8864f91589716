"""Keeps a predictor up to date with the deltas that appear in a folder, and knows if it is not."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from shoal.data import stamps
from shoal.errors import ShoalError
from shoal.recipes.recsys.deltas import DELTA, Delta, History, Link
from shoal.recipes.recsys.export import SETTINGS, TABLE
from shoal.recipes.recsys.predictor import Predictor

log = logging.getLogger("shoal")

_MOST_LISTED = 100


class Follower:
    """Each delta is a folder inside `folder`. Their bases give their order, and not their names."""

    def __init__(self, predictor: Predictor, folder: Path) -> None:
        self._predictor, self._folder = predictor, folder
        self._found: dict[Path, tuple[object, Delta | str]] = {}
        """For each folder, the stamp of its last file, and the delta or why there is none."""
        self._seen: dict[Link, tuple[str, float]] = {}
        """The name and the time of every delta so far, even if it has been taken away."""
        self._applied = set[Link]()
        self._refused: dict[Path, tuple[object, str]] = {}
        self._last: Link | None = None
        self._waiting: dict[Path, str] = {}

    def health(self) -> dict[str, Any]:
        """Return the last delta, its age, and those that wait. Any thread may ask."""
        name, written = self._seen[last] if (last := self._last) else (None, None)
        waiting = [*self._waiting.items()][:_MOST_LISTED]
        return {
            "last_delta": name,
            "last_delta_age_seconds": written and round(max(0, time.time() - written), 1),
            "waiting": [{"delta": path.name, "reason": reason} for path, reason in waiting],
        }

    def catch_up(self) -> bool:
        """Apply all that can be, and return whether the model has changed."""
        before = self._predictor.identity
        if not self._look() and not self._refused:
            return False
        deltas = [each for _, each in self._found.values() if isinstance(each, Delta)]
        history = History(self._seen)
        deltas = [each for each in deltas if not history.is_undone(each.link)]
        while self._apply_next(deltas, history):
            pass
        now = self._predictor.identity
        waiting = {path: each for path, (_, each) in self._found.items() if isinstance(each, str)}
        done = self._applied | history.past_of(now)
        unused = {d.folder for d in deltas if d.base == now and d.link not in self._applied}
        self._refused = {path: why for path, why in self._refused.items() if path in unused}
        waiting |= {d.folder: _lacks_base(d, now) for d in deltas if d.link not in done}
        waiting |= {path: reason for path, (_, reason) in self._refused.items()}
        for _, reason in sorted(waiting.items() - self._waiting.items()):
            log.warning(reason)
        self._last, self._waiting = history.last_to(now), dict(sorted(waiting.items()))
        return now != before

    def _look(self) -> bool:
        """Return whether anything has come, gone or changed."""
        found: dict[Path, tuple[object, Delta | str]] = {}
        try:
            folders = sorted(path for path in self._folder.iterdir() if path.name[0] != ".")
        except OSError as error:
            problem = f"--deltas {self._folder} cannot be read ({error.strerror}); restore it."
            folders, found[self._folder] = [], (None, problem)
        for folder in folders:
            try:
                stamp, earlier = stamps([folder / DELTA]), self._found.get(folder, (None, ""))
                found[folder] = earlier if stamp == earlier[0] else (stamp, self._read(folder))
            except (FileNotFoundError, NotADirectoryError):
                if os.path.exists(folder / TABLE) and not os.path.exists(folder / SETTINGS):
                    found[folder] = None, f"{folder} has no {DELTA} yet; copy all of it."
            except OSError as error:
                found[folder] = None, f"{folder} cannot be read ({error.strerror}); copy it again."
        has_changed, self._found = found != self._found, found
        return has_changed

    def _read(self, folder: Path) -> Delta | str:
        try:
            delta = Delta.read(folder)
        except ShoalError as error:
            return str(error)
        self._seen[delta.link] = folder.name, delta.link.written or (folder / DELTA).stat().st_mtime
        return delta

    def _apply_next(self, deltas: list[Delta], history: History) -> bool:
        """Apply, of those that could be next, the one that leads to the latest model."""
        now = self._predictor.identity
        ready = [each for each in deltas if each.base == now and each.link not in self._applied]
        if ready[1:]:
            ready.sort(key=lambda each: -history.leads_until(each.link))
        return any(map(self._applies, ready))

    def _applies(self, delta: Delta) -> bool:
        """Try a delta. One that is still being copied is refused, and retried once it changes."""
        folder, files = delta.folder, None
        with suppress(OSError):
            files = stamps(sorted(folder.iterdir()))
        if folder in self._refused and self._refused[folder][0] == files:
            return False
        try:
            self._predictor.apply(folder)
        except Exception as error:  # Whatever it is, the old model goes on, and is known as stale.
            reason = str(error) if isinstance(error, ShoalError) else f"{folder} failed: {error!r}"
            self._refused[folder] = files, reason
            return False
        self._applied.add(delta.link)
        log.info(f"Applied {folder}; the model is now {self._predictor.identity}")
        return True


def _lacks_base(delta: Delta, now: str) -> str:
    return (
        f"{delta.folder} waits for its base, the model {delta.base}, and this is {now}; add the "
        "deltas between them, or remove it and export again --since the last one that was applied."
    )
