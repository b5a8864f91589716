"""A worker hands its error to the launcher, through a pipe, which works on a full disk."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

from shoal.children import PIPE_VARIABLE

# The smallest pipe, macOS's, takes this much before anybody reads.
_PIPE_BYTES = 16384


@dataclass(frozen=True)
class Failure:
    code: int
    message: str


def has_launcher() -> bool:
    """Say whether Shoal's own launcher started this process."""
    return PIPE_VARIABLE in os.environ


def hand_over(failure: Failure) -> None:
    """Leave the failure for the launcher, which shows only the first of them."""
    text, half = failure.message.encode(errors="replace"), _PIPE_BYTES // 2 - 64
    text = text if len(text) <= 2 * half else b"\n...\n".join([text[:half], text[-half:]])
    with suppress(OSError):
        os.write(int(os.environ[PIPE_VARIABLE]), b"%d %d %s" % (time.time_ns(), failure.code, text))


def first_failure(pipes: list[int]) -> Failure | None:
    """Return the earliest failure that the workers have handed over so far."""
    reports = []
    for pipe in pipes:
        with suppress(BlockingIOError):
            if data := os.read(pipe, _PIPE_BYTES):
                moment, code, message = data.decode(errors="replace").split(" ", 2)
                reports.append((int(moment), int(code), message))
    return Failure(*min(reports)[1:]) if reports else None
