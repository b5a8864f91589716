"""Follows an accelerator's progress through collectives, whose calls return before they run."""

from collections import deque
from typing import Any

# So many marks may wait before the passed ones are added up.
_MOST_MARKS = 256


class DeviceClock:
    """Puts an event in the device's stream wherever it begins or stops waiting for its peers."""

    def __init__(self, module: Any) -> None:
        """Follow the device whose module this is, such as `torch.cuda`."""
        self._module, self._seconds, self._dropped = module, 0.0, 0
        self._marks: deque[tuple[Any, bool]] = deque()

    def mark(self, waits: bool) -> None:
        is_capturing = getattr(self._module, "is_current_stream_capturing", bool)()
        if not is_capturing and not (self._marks and self._marks[-1][1] == waits):
            event = self._module.Event(enable_timing=True)
            event.record()
            self._marks.append((event, waits))
        if len(self._marks) > _MOST_MARKS and not is_capturing:
            self.seconds()

    def seconds(self) -> float:
        """Return how long the device has waited so far. This never blocks the host."""
        while len(self._marks) > 1 and self._marks[1][0].query():
            (event, waits), self._dropped = self._marks.popleft(), self._dropped + 1
            self._seconds += event.elapsed_time(self._marks[0][0]) / 1000 if waits else 0.0
        return self._seconds

    def lag(self) -> tuple[bool, int] | None:
        """Return whether it waits and how many marks it has passed, if it is behind the host."""
        marks = list(self._marks)
        for passed, (event, _) in enumerate(marks):
            if not event.query():
                return passed > 0 and marks[passed - 1][1], self._dropped + passed
        return None
