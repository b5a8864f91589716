"""The service's queue. Requests that arrive while one batch is scored make up the next."""

import asyncio
import json
import logging
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
from starlette.exceptions import HTTPException

from shoal.data.tabular import forget_names
from shoal.devices import release_freed_memory
from shoal.errors import ShoalError
from shoal.recipes.ctr.predictor import ClickPredictor, Observer

log = logging.getLogger("uvicorn.error")

_BYTES_IN_A_BATCH = 256 << 10
_MOST_WAITING = 1024
# Memory goes back a while after a batch of this size, so that a run of them pays for that once.
_LARGE_BYTES, _RELEASE_SECONDS = 64 << 10, 1.0
_USAGE = 'send {"rows": [{"column": value, ...}, ...]}.'


def overloaded() -> HTTPException:
    problem = "too many requests are waiting; send this one again later, or add services."
    return HTTPException(503, problem, {"Retry-After": "1"})


def release_memory() -> None:
    forget_names()
    pa.default_memory_pool().release_unused()
    release_freed_memory()


class Batches:
    """Requests wait as bytes, which take a tenth of the memory of their rows."""

    def __init__(self, predictor: ClickPredictor, max_rows: int, observe: Observer) -> None:
        self._predictor, self._max_rows, self._observe = predictor, max_rows, observe
        self._thread = ThreadPoolExecutor(1, "shoal-score")
        self._waiting = deque[tuple[bytearray, asyncio.Future[Any]]]()
        self._working: asyncio.Task[None] | None = None
        self._will_release = False
        self.requests = self.batches = 0

    async def score(self, body: bytearray) -> list[Any]:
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
        """Return each request's scores, or a status and why. A bad one fails no other.

        An exception is not passed on, since its traceback would hold on to the rows.
        """
        try:
            requests = [_rows_in(body, self._max_rows) for body in bodies]
            every = [row for rows in requests for row in rows]
            scores = iter(self._predictor._score(every, requests, self._observe).tolist())
        except Exception as error:
            if not bodies[1:]:
                return [_status_of(error)]
        else:
            return [[next(scores) for _ in rows] for rows in requests]
        return [self._answers([body])[0] for body in bodies]


def _status_of(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, ShoalError):
        return 400, str(error)
    log.error("A request could not be scored", exc_info=error)
    return 500, f"the service has failed ({type(error).__name__}); see its log."


def _rows_in(body: bytearray, most: int) -> list[Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ShoalError(f"the request is not JSON ({error!s:.100}); {_USAGE}") from None
    if not isinstance(fields, dict) or not isinstance(rows := fields.pop("rows", None), list):
        raise ShoalError(f"the request has no list of rows; {_USAGE}")
    for key in fields:
        raise ShoalError(
            f"the request has {key!r:.50} beside its rows, where it would not be read; put a "
            "column in each row, and leave anything else out."
        )
    if len(rows) > most:
        raise HTTPException(
            413, f"the request has over {most:,} rows; send fewer, or raise --max-rows."
        )
    return rows
