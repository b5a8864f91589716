"""Columns between a client and a server on one Linux machine, without gRPC's copies.

The request still travels by Flight, with its token and deadline, and says where its columns are.
"""

import fcntl
import mmap
import os
import re
import secrets
import weakref
from functools import lru_cache
from typing import Any

import numpy as np

from shoal.row_parameters import Page

Ticket = tuple[int, int, str]
Places = dict[str, tuple[str, tuple[int, ...], int]]
REQUEST, REPLY = 0, 1

_HALF_BYTES = 32 << 20


class SharedBuffer:
    """One half for a request, and one for its reply. Only written pages cost memory."""

    def __init__(self, file: int, ticket: Ticket) -> None:
        self._halves = np.frombuffer(mmap.mmap(file, 2 * _HALF_BYTES), np.uint8).reshape(2, -1)
        self.ticket, self.accepted = ticket, False

    @classmethod
    def make(cls) -> "SharedBuffer | None":
        if not hasattr(os, "memfd_create") or os.environ.get("SHOAL_SHARED_MEMORY") == "0":
            return None
        secret = secrets.token_hex(16)
        file = os.memfd_create(f"shoal-{secret}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(file, 2 * _HALF_BYTES)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        buffer = cls(file, (os.getpid(), file, secret))
        weakref.finalize(buffer, os.close, file)
        return buffer

    def put(self, columns: Page, half: int) -> Places | None:
        """Write the columns and return where they are, or None if they do not fit."""
        places, end = {}, 0
        for name, values in columns.items():
            places[name] = values.dtype.str, values.shape, end
            end += -(-values.nbytes // 64) * 64
        if end > _HALF_BYTES:
            return None
        for name, room in self.get(places, half).items():
            room[...] = columns[name]
        return places

    def get(self, places: Places, half: int) -> Page:
        """Views, which the next request overwrites."""
        columns = {}
        for name, (dtype, shape, start) in places.items():
            if not re.fullmatch(r"[<|][iuf][1248]", dtype) or len(shape) not in (1, 2) or start < 0:
                raise ValueError("a column must be a vector or a matrix of numbers")
            columns[name] = np.ndarray(shape, dtype, self._halves[half], start)
        if len({len(values) for values in columns.values()}) > 1:
            raise ValueError("the columns differ in length")
        return columns


@lru_cache(32)
def attach(pid: Any, file: Any, secret: Any) -> SharedBuffer | None:
    """Open a client's buffer, and no other file. Only its maker knows the secret in its name."""
    path = f"/proc/{int(pid)}/fd/{int(file)}"
    try:
        if os.readlink(path) != f"/memfd:shoal-{secret} (deleted)":
            return None
        with open(path, "r+b") as opened:
            # Reading a file that had shrunk would kill the server.
            if not fcntl.fcntl(opened, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                return None
            return SharedBuffer(opened.fileno(), (pid, file, secret))
    except (OSError, ValueError):
        return None
