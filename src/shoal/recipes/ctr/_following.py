"""Keeps a predictor up to date with the deltas that appear in a folder."""

import logging
from contextlib import suppress
from pathlib import Path

from shoal.data import stamps
from shoal.errors import ShoalError
from shoal.recipes.ctr._deltas import DELTA, Delta
from shoal.recipes.ctr._predictor import ClickPredictor

log = logging.getLogger("shoal")


class Follower:
    """Each delta is a folder inside `folder`. Their bases give their order, and not their names."""

    def __init__(self, predictor: ClickPredictor, folder: Path) -> None:
        self._predictor, self._folder = predictor, folder
        self._known: dict[object, Delta | None] = {}
        """By the stamp of each one's last file; None once it is applied, or if it is unreadable."""
        self._refused: dict[Path, object] = {}

    def catch_up(self) -> None:
        new = self._look()
        while self._apply_next():
            pass
        waiting = [delta for delta in self._known.values() if delta]
        earlier, links = {self._predictor.identity}, {d.identity: d.base for d in waiting}
        while not earlier >= (more := {links[each] for each in earlier & links.keys()}):
            earlier |= more
        for delta in (d for d in waiting if d in new and d.identity not in earlier):
            if delta.base != self._predictor.identity:
                log.warning(f"{delta.folder} waits for the model {delta.base}, which is its base")

    def _look(self) -> list[Delta]:
        known, new = dict[object, Delta | None](), []
        with suppress(OSError):
            for path in sorted(self._folder.glob(f"[!.]*/{DELTA}")):
                if (stamp := stamps([path])[0]) not in self._known:
                    self._known[stamp] = None
                    try:
                        new.append(delta := Delta.read(path.parent))
                        self._known[stamp] = delta
                    except ShoalError as error:
                        log.warning(str(error))
                known[stamp] = self._known[stamp]
            self._known = known
        return new

    def _apply_next(self) -> bool:
        for stamp, delta in self._known.items():
            if delta and delta.base == self._predictor.identity and self._applies(delta.folder):
                self._known[stamp] = None
                return True
        return False

    def _applies(self, folder: Path) -> bool:
        """One that is still being copied fails its checksums, and is retried once it changes."""
        try:
            files = stamps(sorted(folder.iterdir()))
        except OSError:
            return False
        if self._refused.get(folder) == files:
            return False
        try:
            self._predictor.apply(folder)
        except ShoalError as error:
            self._refused[folder] = files
            log.warning(str(error))
            return False
        log.info(f"Applied {folder}; the model is now {self._predictor.identity}")
        return True
