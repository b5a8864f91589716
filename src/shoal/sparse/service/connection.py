"""Calls to one server, each with a deadline, repeated while the network fails."""

import json
import re
import secrets
import time
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import flight

from shoal.errors import PeerError, ShoalError
from shoal.row_parameters import Page
from shoal.sparse.service.access import is_loopback
from shoal.sparse.service.shared_buffer import REPLY, REQUEST, SharedBuffer
from shoal.sparse.service.tls import tls_fault
from shoal.sparse.service.wire import PROTOCOL, TOKEN_VARIABLE, from_batch, to_batch

# A port that refuses connections has no server, and a server's tables die with it. This long
# covers one that is still starting, and this long a proxy before one that has answered already.
_REFUSED_SECONDS, _LOST_SECONDS = 10.0, 2.0
# A request waits this long at first for its reply, and twice as long on each new connection.
_SILENT_SECONDS = 10.0
_CHANNEL = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


def location(address: str) -> str:
    match = re.fullmatch(r"(tls://)?([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", address, re.ASCII)
    if match is None or not 0 < int(match[3]) < 65536:
        raise ShoalError(
            f"{address!r} is not a server's address; write HOST:PORT or tls://HOST:PORT."
        )
    return f"grpc+{'tls' if match[1] else 'tcp'}://{match[2]}:{match[3]}"


def is_on_loopback(address: str) -> bool:
    return is_loopback(urlsplit(location(address)).hostname or "")


class Connection:
    def __init__(
        self, address: str, token: str | None, roots: bytes | None, timeout: float, insecure: bool
    ) -> None:
        if token and not (insecure or address.startswith("tls://") or is_on_loopback(address)):
            raise ShoalError(
                f"the token would travel in the clear to {address}; write tls://{address}, or on a "
                "network that you trust give --insecure, which in Python is insecure=True."
            )
        self.address, self._timeout = address, timeout
        self._roots, self._has_answered = roots, False
        self._buffers: list[SharedBuffer] = []
        self._is_near = address.startswith(("127.", "localhost:", "[::1]"))
        self._headers = [(b"authorization", f"Bearer {token}".encode())] if token else []
        self._open = partial(
            flight.FlightClient, location(address), tls_root_certs=roots, generic_options=_CHANNEL
        )
        self._client = self._open()

    def call(
        self, header: Mapping[str, Any], columns: Page | None = None
    ) -> tuple[dict[str, Any], Page]:
        """Send a request that is safe to repeat, and return the reply."""
        began, pause = time.monotonic(), 0.02
        header = {**header, "request": secrets.token_hex(8)}
        patience = min(self._timeout / 8, _SILENT_SECONDS)
        while True:
            left = began + self._timeout - time.monotonic()
            try:
                return self._attempt(header, columns or {}, min(patience, left))
            except flight.FlightUnauthenticatedError:
                raise ShoalError(
                    f"the server {self.address} wants another token; put it in {TOKEN_VARIABLE}."
                ) from None
            except (pa.ArrowException, OSError) as error:
                self._judge(error, time.monotonic() - began + pause)
                if isinstance(error, flight.FlightTimedOutError):
                    # A firewall may have dropped this connection, or the server may just be slow.
                    self._client, patience = self._open(), 2 * patience
            time.sleep(pause)
            pause = min(2 * pause, 0.5)

    def _attempt(
        self, header: Mapping[str, Any], columns: Page, seconds: float
    ) -> tuple[dict[str, Any], Page]:
        # After a failure the buffer is not put back, since a late answer could still write to it.
        buffer = self._take_buffer()
        request = {"protocol": PROTOCOL, **header, "buffer": buffer and buffer.ticket}
        if buffer and buffer.accepted and (places := buffer.put(columns, REQUEST)):
            request["places"], columns = places, {}
        batch = to_batch(columns) if columns else None
        reply, columns = self._send(json.dumps(request).encode(), batch, seconds)
        if buffer and "places" in reply:
            arrived = buffer.get(reply.pop("places") or {}, REPLY)
            columns |= {name: values.copy() for name, values in arrived.items()}
            buffer.accepted = True
            self._buffers.append(buffer)
        else:
            self._is_near = False
        return reply, columns

    def _take_buffer(self) -> SharedBuffer | None:
        try:
            return self._buffers.pop()
        except IndexError:
            return SharedBuffer.make() if self._is_near else None

    def _send(
        self, command: bytes, batch: pa.RecordBatch | None, seconds: float
    ) -> tuple[dict[str, Any], Page]:
        options = flight.FlightCallOptions(timeout=max(seconds, 0.01), headers=self._headers)
        descriptor = flight.FlightDescriptor.for_command(command)
        writer, reader = self._client.do_exchange(descriptor, options)
        with writer:
            if batch is not None:
                writer.begin(batch.schema)
                writer.write_batch(batch)
            writer.done_writing()
            chunks = list(reader)
        if len(chunks) != 1:
            raise OSError("the reply was cut short")
        self._has_answered = True
        data, metadata = chunks[0]
        return json.loads(metadata.to_pybytes()), {} if data is None else from_batch(data)

    def _judge(self, error: Exception, waited: float) -> None:
        """Raise, unless the request is worth sending again."""
        kind, _, text = (getattr(error, "extra_info", None) or b"").partition(b":")
        if kind in (b"lost", b"refused"):
            message = (
                f"the server {self.address} refused a request: {text.decode(errors='replace')}"
            )
            raise (PeerError if kind == b"lost" else ShoalError)(message) from None
        reason = str(error).lower()
        # Once it has answered, only a certificate can go wrong, as by running out.
        suspect = not self._has_answered or "certificate" in reason
        if suspect and (fault := tls_fault(location(self.address), self._roots)):
            raise ShoalError(f"TLS with the server {self.address} failed: {fault}.") from None
        cure = "check the server, and then resume from the last checkpoint."
        refusable = min(_LOST_SECONDS if self._has_answered else _REFUSED_SECONDS, self._timeout)
        if "connection refused" in reason and waited >= refusable:
            raise PeerError(f"the server {self.address} is not running; {cure}") from None
        if waited >= self._timeout:
            raise PeerError(
                f"the server {self.address} has not answered for {self._timeout:g} seconds; {cure}"
            ) from None
