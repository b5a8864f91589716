"""Output that is only a log: it is dropped when it cannot be written."""

import io
import select
from contextlib import suppress
from typing import Any, TextIO

from shoal.launch.signals import requests

_POLL_SECONDS = 0.2


class _Expendable(io.FileIO):
    def write(self, data: Any) -> int:
        """Write the text. A reader that is slow is waited for, until the run is told to stop."""
        with suppress(OSError):
            while not select.select([], [self], [], 0 if requests.signal else _POLL_SECONDS)[1]:
                if requests.signal:
                    return len(data)
            return super().write(data[: select.PIPE_BUF]) or 0
        return len(data)


def as_log(stream: TextIO | None) -> TextIO | None:
    """Return the stream, on which a closed pipe, a closed terminal or a full disk
    raises nothing.
    """
    if stream is None:
        return None
    buffer = io.BufferedWriter(_Expendable(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)
