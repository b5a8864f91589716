"""Scores rows over HTTP. Requests that arrive while one batch is scored make up the next."""

import asyncio
import hmac
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from shoal.errors import ShoalError
from shoal.recipes.ctr._predictor import ClickPredictor

_ROWS_IN_A_BATCH = 2048


def _answer(fields: dict[str, Any], status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(fields), status, headers, "application/json")


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _answer({"error": error.detail}, error.status_code, error.headers)


class Batches:
    def __init__(self, predictor: ClickPredictor) -> None:
        self._predictor, self._thread = predictor, ThreadPoolExecutor(1, "shoal-score")
        self._waiting: list[tuple[list[Any], asyncio.Future[Any]]] = []
        self._working: asyncio.Task[None] | None = None
        self.requests = self.batches = 0

    async def score(self, rows: list[Any]) -> list[Any]:
        self._waiting.append((rows, answer := asyncio.get_running_loop().create_future()))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        if isinstance(result := await answer, Exception):
            raise result
        return result

    async def _work(self) -> None:
        while self._waiting:
            taken = [self._waiting.pop(0)]
            room = _ROWS_IN_A_BATCH - len(taken[0][0])
            while self._waiting and (room := room - len(self._waiting[0][0])) >= 0:
                taken.append(self._waiting.pop(0))
            requests, loop = [rows for rows, _ in taken], asyncio.get_running_loop()
            results = await loop.run_in_executor(self._thread, self._together, requests)
            self.requests, self.batches = self.requests + len(taken), self.batches + 1
            for (_, answer), result in zip(taken, results, strict=True):
                if not answer.cancelled():
                    answer.set_result(result)

    def _together(self, requests: list[list[Any]]) -> list[Any]:
        """Each request's scores or error. A bad row fails its own request and no other."""
        try:
            scores = iter(self._predictor.score([r for rows in requests for r in rows]).tolist())
        except Exception as error:
            return [self._together([rows])[0] for rows in requests] if requests[1:] else [error]
        return [[next(scores) for _ in rows] for rows in requests]


def application(
    predictor: ClickPredictor, token: str | None, max_bytes: int, max_rows: int
) -> Starlette:
    batches = Batches(predictor)

    def is_allowed(request: Request) -> bool:
        offered = request.headers.get("authorization", "").encode()
        return not token or hmac.compare_digest(offered, f"Bearer {token}".encode())

    async def health(request: Request) -> Response:
        details = {"identity": predictor.identity, "labels": predictor.labels}
        counts = {"requests": batches.requests, "batches": batches.batches}
        return _answer({"status": "ok", **(details | counts if is_allowed(request) else {})})

    async def score(request: Request) -> Response:
        if not is_allowed(request):
            problem = "the token is missing or wrong; send it as Authorization: Bearer TOKEN."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        rows = _rows_in(await _body(request, max_bytes), max_rows)
        try:
            return _answer({"scores": await batches.score(rows)})
        except ShoalError as error:
            raise HTTPException(400, str(error)) from None

    routes = [Route("/health", health), Route("/score", score, methods=["POST"])]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})


async def _body(request: Request, most: int) -> bytearray:
    problem = f"the request is over {most:,} bytes; send fewer rows, or raise --max-request-mb."
    if int(request.headers.get("content-length", 0)) > most:
        raise HTTPException(413, problem)
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > most:
                raise HTTPException(413, problem)
    except ClientDisconnect:
        raise HTTPException(400, "the request was cut off.") from None
    return body


def _rows_in(body: bytearray, most: int) -> list[Any]:
    cure = 'send {"rows": [{"column": value, ...}, ...]}.'
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, f"the request is not JSON ({error!s:.100}); {cure}") from None
    if not isinstance(fields, dict) or not isinstance(rows := fields.get("rows"), list):
        raise HTTPException(400, f"the request has no list of rows; {cure}")
    if len(rows) > most:
        raise HTTPException(
            413, f"the request has over {most:,} rows; send fewer, or raise --max-rows."
        )
    return rows
