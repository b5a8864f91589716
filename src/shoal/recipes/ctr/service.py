"""Scores rows over HTTP, for the clients that may ask, within bounds on memory and on the log."""

import hmac
import ipaddress
import json
import logging
import re
import ssl
import threading
import time
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from shoal.errors import ShoalError
from shoal.recipes.ctr.batches import Batches, overloaded, release_memory
from shoal.recipes.ctr.connections import Listener, ShortHeads
from shoal.recipes.ctr.following import Follower
from shoal.recipes.ctr.monitoring import Metrics
from shoal.recipes.ctr.predictor import ClickPredictor

# So many of the largest requests may be held at once. A small one is never refused for them.
_MOST_HELD, _SMALL_BYTES = 8, 64 << 10
_LOGGED_IN_A_MINUTE = 10
_LOOK_SECONDS, _LAST_SECONDS = 0.5, 10
_SITE = re.compile(r"(?:[a-z][a-z0-9+.-]*://)?(?:\[([0-9a-f:.]+)\]|([^:/\[\]]+?)\.?)(?::[0-9]*)?")


def _answer(fields: dict[str, Any], status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(fields), status, headers, "application/json")


def _name_in(site: str) -> str:
    """Return the host of a Host or Origin header, or an empty text if it has none."""
    return (match[1] or match[2]) if (match := _SITE.fullmatch(site.lower())) else ""


@lru_cache(64)
def _is_local(name: str) -> bool:
    """By its spelling alone: a web site can make any name of its own resolve to loopback."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.rpartition(".")[2] == "localhost"


class Service:
    """`hosts` are the names, beside loopback's, that a request may have; None allows any."""

    def __init__(
        self, predictor: ClickPredictor, follower: Follower | None, listener: Listener,
        token: str | None, hosts: Collection[str] | None, max_bytes: int, max_rows: int,
    ) -> None:  # fmt: skip
        self._predictor, self._follower, self._listener = predictor, follower, listener
        self._token, self._max_bytes, self._held = token, max_bytes, 0
        self._hosts = None if hosts is None else {*map(_name_in, hosts)} - {""}
        self._metrics = Metrics(self._deltas)
        self._batches = Batches(predictor, max_rows, self._metrics.scored)

    def server(self, tls_cert: str | None, tls_key: str | None) -> uvicorn.Server:
        """Return the server, which is to be run on the listener."""
        routes = [
            Route("/score", self._score, methods=["POST"]),
            Route("/health", self._health),
            Route("/metrics", self._report),
        ]
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers={HTTPException: self._refusal}),
            ssl_certfile=tls_cert, ssl_keyfile=tls_key, loop="asyncio", http=ShortHeads, ws="none",
            log_level="error", lifespan="off", proxy_headers=False,
            timeout_graceful_shutdown=_LAST_SECONDS,
        )  # fmt: skip
        try:
            config.load()
        except (OSError, ssl.SSLError):
            raise ShoalError(
                "--tls-cert and --tls-key are not a PEM certificate and its key."
            ) from None
        for name in ("uvicorn.error", "asyncio"):
            logging.getLogger(name).addFilter(_FewRecords())
        return uvicorn.Server(config)

    def follow(self) -> None:
        """Take up the deltas that are there, and from now on those that come."""

        def look(follower: Follower) -> None:
            if follower.catch_up():
                release_memory()

        def keep_looking(follower: Follower) -> None:
            while True:
                time.sleep(_LOOK_SECONDS)
                look(follower)

        if self._follower:
            look(self._follower)
            threading.Thread(target=keep_looking, args=[self._follower], daemon=True).start()

    async def _refusal(self, _: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        self._metrics.errors.labels(error.status_code).inc()
        return _answer({"error": error.detail}, error.status_code, error.headers)

    def _admit(self, request: Request, needs_token: bool = True) -> bool:
        """Refuse a web page's request, and return whether it has any token that is needed."""
        self._listener.renew(request.scope)
        for header in ("Host", "Origin") if self._hosts is not None else ():
            for site in request.headers.getlist(header):
                if not _is_local(name := _name_in(site)) and name not in (self._hosts or ()):
                    problem = f"the request's {header} is {site!r:.100}, which is not this machine"
                    raise HTTPException(403, f"{problem}; if it is yours, give --allow-host.")
        offered = request.headers.get("authorization", "").encode()
        if not self._token or hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
            return True
        if needs_token:
            problem = "the token is missing or wrong; send it as Authorization: Bearer TOKEN."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        return False

    def _deltas(self) -> dict[str, Any]:
        return self._follower.health() if self._follower else {}

    async def _health(self, request: Request) -> Response:
        is_allowed, deltas = self._admit(request, needs_token=False), self._deltas()
        details = {
            "identity": self._predictor.identity,
            "labels": self._predictor.labels,
            "requests": self._batches.requests,
            "batches": self._batches.batches,
            **deltas,
        }
        status = "stale" if deltas.get("waiting") else "ok"
        return _answer({"status": status, **(details if is_allowed else {})})

    async def _report(self, request: Request) -> Response:
        self._admit(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _score(self, request: Request) -> Response:
        began, body = time.perf_counter(), bytearray()
        self._admit(request)
        try:
            await self._receive(request, body)
            with self._listener.excusing(request.scope):
                answer = _answer({"scores": await self._batches.score(body)})
        finally:
            self._held -= len(body)
            body.clear()
        self._metrics.seconds.observe(time.perf_counter() - began)
        return answer

    async def _receive(self, request: Request, body: bytearray) -> None:
        """Fill `body`, and count it as held."""
        most = self._max_bytes
        problem = f"the request is over {most:,} bytes; send fewer rows, or raise --max-request-mb."
        if int(request.headers.get("content-length", 0)) > most:
            raise HTTPException(413, problem)
        try:
            async for part in request.stream():
                if (size := len(body) + len(part)) > most:
                    raise HTTPException(413, problem)
                if size > _SMALL_BYTES and self._held + len(part) > _MOST_HELD * most:
                    raise overloaded()
                if size // _SMALL_BYTES > len(body) // _SMALL_BYTES:
                    self._listener.renew(request.scope)
                body += part
                self._held += len(part)
        except ClientDisconnect:
            raise HTTPException(400, "the request was cut off.") from None


class _FewRecords(logging.Filter):
    """Passes the first few records of each minute, so that clients cannot fill the disk."""

    _minute, _count = 0.0, 0

    def filter(self, record: logging.LogRecord) -> bool:
        if (minute := record.created // 60) != self._minute:
            self._minute, self._count = minute, 0
        self._count += 1
        if self._count == _LOGGED_IN_A_MINUTE:
            record.msg = f"{record.msg} (any more errors in this minute are left out)"
        return self._count <= _LOGGED_IN_A_MINUTE
