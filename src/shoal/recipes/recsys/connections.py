"""Keeps idle, slow and surplus connections from shutting other clients out.

uvicorn times a connection only between its requests, and learns of one only after TLS's handshake.
So they are timed here, from when they are accepted, and ended as if the client had hung up.
"""

import asyncio
import resource
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_PATIENCE_SECONDS = 10.0
_MOST_CONNECTIONS, _OTHER_FILES, _MOST_CLOSING = 4096, 48, 8
_LONGEST_HEAD = 64 << 10

# The client's address and the server's.
_Ends = tuple[tuple[Any, ...], tuple[Any, ...]]


class _Connection(socket.socket):
    forget: Callable[[], None]

    def close(self) -> None:
        if self.fileno() >= 0:
            self.forget()
        super().close()


class Listener(socket.socket):
    """A server's socket, for asyncio's own event loop, which calls `accept`."""

    def __init__(self, bound: socket.socket) -> None:
        super().__init__(bound.family, bound.type, bound.proto, bound.detach())
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        room = _MOST_CONNECTIONS if files == resource.RLIM_INFINITY else files - _OTHER_FILES
        self._most = max(1, min(room, _MOST_CONNECTIONS))
        self._open: dict[_Ends, _Connection] = {}
        self._deadlines: dict[_Ends, float] = {}
        """Of those whose clients are waited for, from the earliest."""
        self._closing = set[_Connection]()
        self._timer: asyncio.TimerHandle | None = None

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._closing) >= _MOST_CLOSING:
            raise BlockingIOError  # The loop closes them, and comes back.
        plain, address = super().accept()
        ends = address[:2], plain.getsockname()[:2]
        new = _Connection(plain.family, plain.type, plain.proto, plain.detach())

        def forget() -> None:
            self._closing.discard(new)
            if self._open.get(ends) is new:
                del self._open[ends]
                self._deadlines.pop(ends, None)

        new.forget, self._open[ends] = forget, new
        self._wait_for(ends)
        if len(self._open) > self._most:
            self._drop(next(iter(self._deadlines)))
        return new, address

    def renew(self, scope: Scope) -> None:
        """Give a client that is making progress its whole time again."""
        self._wait_for((scope["client"], scope["server"]))

    @contextmanager
    def excusing(self, scope: Scope) -> Iterator[None]:
        """Suspend a client's deadline while it is the client that waits."""
        self._deadlines.pop((scope["client"], scope["server"]), None)
        try:
            yield
        finally:
            self.renew(scope)

    def _wait_for(self, ends: _Ends) -> None:
        if ends in self._open:
            self._deadlines.pop(ends, None)
            self._deadlines[ends] = time.monotonic() + _PATIENCE_SECONDS
            if self._timer is None:
                self._drop_the_late()

    def _drop_the_late(self) -> None:
        self._timer = None
        while self._deadlines:
            ends, deadline = next(iter(self._deadlines.items()))
            if (left := deadline - time.monotonic()) > 0:
                self._timer = asyncio.get_running_loop().call_later(left, self._drop_the_late)
                return
            self._drop(ends)

    def _drop(self, ends: _Ends) -> None:
        del self._deadlines[ends]
        self._closing.add(connection := self._open.pop(ends))
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


class ShortHeads(HttpToolsProtocol):
    """uvicorn's protocol, with the limit on a request's headers that httptools lacks."""

    _head: int | None = None
    """The bytes so far, while headers are being read."""

    def on_message_begin(self) -> None:
        self._head = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        if self._head is not None:
            if self._head > _LONGEST_HEAD:
                return self.transport.abort()
            self._head += len(data)
        super().data_received(data)
