"""Answers over HTTP, for the clients that may ask, within bounds on memory and on the log."""

import asyncio
import hmac
import ipaddress
import json
import logging
import re
import ssl
import threading
import time
from collections import deque
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import pyarrow as pa
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from shoal.data.tabular import forget_names
from shoal.devices import release_freed_memory
from shoal.errors import ShoalError
from shoal.recipes.recsys.connections import Listener, ShortHeads
from shoal.recipes.recsys.following import Follower
from shoal.recipes.recsys.monitoring import Metrics
from shoal.recipes.recsys.predictor import Predictor, Tally, TooLarge

log = logging.getLogger("uvicorn.error")

_BYTES_IN_A_BATCH = 256 << 10
_MOST_WAITING = 1024
# Memory goes back a while after a batch of this size, so that a run of them pays for that once.
_LARGE_BYTES, _RELEASE_SECONDS = 64 << 10, 1.0
# So many of the largest requests may be held at once. A small one is never refused for them.
_MOST_HELD, _SMALL_BYTES = 8, 64 << 10
_LOGGED_IN_A_MINUTE = 10
_LOOK_SECONDS, _LAST_SECONDS = 0.5, 10
_SITE = re.compile(r"(?:[a-z][a-z0-9+.-]*://)?(?:\[([0-9a-f:.]+)\]|([^:/\[\]]+?)\.?)(?::[0-9]*)?")


def overloaded() -> HTTPException:
    problem = "too many requests are waiting; send this one again later, or add services."
    return HTTPException(503, problem, {"Retry-After": "1"})


def release_memory() -> None:
    forget_names()
    pa.default_memory_pool().release_unused()
    release_freed_memory()


class Batches:
    """The queue. Requests that arrive while one batch is scored make up the next.

    They wait as bytes, which take a tenth of the memory of their rows.
    """

    def __init__(self, predictor: Predictor, max_rows: int, totals: Tally) -> None:
        self._predictor, self._max_rows, self._totals = predictor, max_rows, totals
        self._thread = ThreadPoolExecutor(1, "shoal-score")
        self._waiting = deque[tuple[bytearray, asyncio.Future[Any]]]()
        self._working: asyncio.Task[None] | None = None
        self._will_release = False
        self.requests = self.batches = 0

    async def score(self, body: bytearray) -> dict[str, Any]:
        if len(self._waiting) >= _MOST_WAITING:
            raise overloaded()
        self._waiting.append((body, answer := asyncio.get_running_loop().create_future()))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        if isinstance(result := await answer, tuple):
            raise HTTPException(*result)
        return result

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            taken = [self._waiting.popleft()]
            size = len(taken[0][0])
            while self._waiting and size + len(self._waiting[0][0]) <= _BYTES_IN_A_BATCH:
                taken.append(self._waiting.popleft())
                size += len(taken[-1][0])
            results = await loop.run_in_executor(self._thread, self._answers, [b for b, _ in taken])
            self.requests, self.batches = self.requests + len(taken), self.batches + 1
            for (_, answer), result in zip(taken, results, strict=True):
                if not answer.cancelled():
                    answer.set_result(result)
            if size >= _LARGE_BYTES and not self._will_release:
                self._will_release = True
                loop.call_later(_RELEASE_SECONDS, self._thread.submit, self._release)

    def _release(self) -> None:
        self._will_release = False
        release_memory()

    def _answers(self, bodies: list[bytearray]) -> list[Any]:
        """Return each request's answer, or a status and why. A bad one fails no other.

        An exception is not passed on, since its traceback would hold on to the rows.
        """
        try:
            requests = [_fields_in(body, self._predictor._USAGE) for body in bodies]
            answers, tally = self._predictor._answers(requests, self._max_rows)
        except Exception as error:
            if not bodies[1:]:
                return [_status_of(error)]
        else:
            self._totals.add(tally)
            return answers
        return [self._answers([body])[0] for body in bodies]


def _status_of(error: Exception) -> tuple[int, str]:
    if isinstance(error, ShoalError):
        return 413 if isinstance(error, TooLarge) else 400, str(error)
    log.error("A request could not be scored", exc_info=error)
    return 500, f"the service has failed ({type(error).__name__}); see its log."


def _fields_in(body: bytearray, usage: str) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ShoalError(f"the request is not JSON ({error!s:.100}); send {usage}.") from None
    if not isinstance(fields, dict):
        raise ShoalError(f"the request is not an object; send {usage}.")
    return fields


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
        self, predictor: Predictor, follower: Follower | None, listener: Listener,
        token: str | None, hosts: Collection[str] | None, max_bytes: int, max_rows: int,
    ) -> None:  # fmt: skip
        self._predictor, self._follower, self._listener = predictor, follower, listener
        self._token, self._max_bytes, self._held = token, max_bytes, 0
        self._hosts = None if hosts is None else {*map(_name_in, hosts)} - {""}
        self._metrics = Metrics(self._deltas)
        self._batches = Batches(predictor, max_rows, self._metrics.totals)

    def server(self, tls_cert: str | None, tls_key: str | None) -> uvicorn.Server:
        """Return the server, which is to be run on the listener."""
        routes = [
            Route(self._predictor._ROUTE, self._score, methods=["POST"]),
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
            **self._predictor._details(),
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
                answer = _answer(await self._batches.score(body))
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
