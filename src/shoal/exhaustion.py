"""Tells a full disk and a lack of memory from other errors, whichever library met them."""

import errno
import os
import re
from collections.abc import Iterator

_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "No usable temporary directory")
# Torch's CPU allocator, C++ and the devices' libraries all raise a plain RuntimeError.
_NO_MEMORY = re.compile(
    "out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.I
)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def disk_was_full(error: BaseException) -> bool:
    return any(phrase in str(cause) for cause in _causes(error) for phrase in _FULL)


def memory_ran_out(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError)
        or (isinstance(cause, RuntimeError | OSError) and _NO_MEMORY.search(str(cause)))
        for cause in _causes(error)
    )
