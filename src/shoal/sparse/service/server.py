"""A parameter server: the table service, over Arrow Flight."""

import hmac
import json
import threading
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import flight

from shoal.devices import CPU
from shoal.errors import PeerError, ShoalError
from shoal.row_parameters import Page
from shoal.sparse.service.access import require_guarded
from shoal.sparse.service.service import Reply, Service
from shoal.sparse.service.shared_buffer import REPLY, REQUEST, attach
from shoal.sparse.service.wire import from_batch, to_batch

_RATE_SECONDS = 10
_LONGEST_HEADER = 1 << 16


class _TokenCheck(flight.ServerMiddlewareFactory):
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        offered = "".join(headers.get("authorization", [])).encode()
        if not hmac.compare_digest(offered, self._expected):
            raise flight.FlightUnauthenticatedError("the token is missing or wrong")


class _Traffic:
    """Counts requests, in all and by the second."""

    def __init__(self) -> None:
        self._lock, self._began = threading.Lock(), time.monotonic()
        self._totals: Counter[str] = Counter()
        self._recent: deque[tuple[int, Counter[str]]] = deque(maxlen=_RATE_SECONDS + 1)

    def note(self, **counts: int) -> None:
        second = int(time.monotonic())
        with self._lock:
            if not self._recent or self._recent[-1][0] != second:
                self._recent.append((second, Counter()))
            self._recent[-1][1].update(counts)
            self._totals.update(counts)

    def report(self) -> dict[str, float]:
        now, report = time.monotonic(), {}
        start = max(int(now) - _RATE_SECONDS, self._began)
        with self._lock:
            recent = [counts for second, counts in self._recent if second >= int(start)]
            for name in ("requests", "ids", "errors"):
                report[name] = float(self._totals[name])
                report[f"{name}_per_second"] = sum(c[name] for c in recent) / (now - start)
        return report


class Server(flight.FlightServerBase):
    """Serves on its own threads from the moment that it is made."""

    def __init__(
        self, host: str, port: int, token: str | None, tls: tuple[Path, Path] | None,
        max_bytes: int, insecure: bool = False,
    ) -> None:  # fmt: skip
        require_guarded(host, token, tls is not None, insecure)
        self._service, self._traffic = Service(max_bytes), _Traffic()
        self._host, self._tls = f"[{host}]" if ":" in host else host, tls is not None
        try:
            super().__init__(
                f"grpc+{'tls' if tls else 'tcp'}://{self._host}:{port}",
                tls_certificates=[tuple(path.read_bytes() for path in tls)] if tls else None,
                middleware={"token": _TokenCheck(token)} if token else None,
            )
        except (pa.ArrowException, OSError) as error:
            if filename := getattr(error, "filename", None):
                raise ShoalError(f"{filename} cannot be read; check the path.") from None
            raise ShoalError(
                f"cannot listen on {self._host}:{port}; check that the port is free and the host "
                f"is this machine{', and that the certificate and its key are PEM' * bool(tls)}."
            ) from None

    @property
    def address(self) -> str:
        return f"{'tls://' * self._tls}{self._host}:{self.port}"

    def stats(self) -> dict[str, Any]:
        tables = self._service.tables()
        return {
            "rows": sum(table["rows"] for table in tables),
            "bytes": sum(table["bytes"] for table in tables),
            "peak_resident_bytes": CPU().memory()[0],
            **self._traffic.report(),
            "tables": tables,
        }

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        try:
            header, columns = self._answer(descriptor, reader)
        except Exception as error:
            self._traffic.note(requests=1, errors=1)
            known = isinstance(error, ShoalError)
            text = str(error) if known else f"the request is malformed ({error!r:.200})."
            kind = b"lost" if isinstance(error, PeerError) else b"refused"
            raise flight.FlightServerError(text, kind + b":" + text.encode()) from None
        metadata = pa.py_buffer(json.dumps(header).encode())
        if columns:
            batch = to_batch(columns)
            writer.begin(batch.schema)
            writer.write_with_metadata(batch, metadata)
        else:
            writer.write_metadata(metadata)

    def _answer(self, descriptor: Any, reader: Any) -> Reply:
        if len(descriptor.command) > _LONGEST_HEADER:
            raise ShoalError(f"the request's header is over {_LONGEST_HEADER:,} bytes.")
        header, columns = json.loads(descriptor.command), self._receive(reader)
        buffer = attach(*header["buffer"]) if header.get("buffer") else None
        if "places" in header:
            if buffer is None:
                raise PeerError("it cannot reach the client's memory; set SHOAL_SHARED_MEMORY=0.")
            columns = buffer.get(header["places"], REQUEST)
            self._require_size(sum(values.nbytes for values in columns.values()))
        if header["op"] == "stats":
            reply, answer = self.stats(), Page()
        else:
            reply, answer = self._service.answer(header, columns)
            self._traffic.note(requests=1, ids=len(columns.get("id", ())))
        if buffer is None:
            return reply, answer
        places = buffer.put(answer, REPLY)
        return {**reply, "places": places}, {} if places else answer

    def _require_size(self, size: int) -> None:
        if size > self._service.max_bytes:
            raise ShoalError(
                f"the request is over {self._service.max_bytes:,} bytes; send fewer ids at a "
                "time, or raise the server's --max-request-mb."
            )

    def _receive(self, reader: Any) -> Page:
        columns: Page = {}
        for chunk in reader:
            if columns or chunk.data is None:
                raise ShoalError("a request is one record batch, or none.")
            self._require_size(chunk.data.get_total_buffer_size())
            columns = from_batch(chunk.data)
        return columns
