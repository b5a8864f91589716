"""A forked copy of this process, which does every other trace on a second core."""

import json
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any

import torch

from shoal.children import fork_helper

_PATIENCE_SECONDS = 60


class Twin:
    """Calls `work` with requests, as the objects that it refers to are now. Both go as JSON."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._link, theirs = Pipe()

        def serve() -> None:
            self._link.close()
            torch.set_num_threads(1)  # OpenMP would wait forever for its old team.
            while True:
                theirs.send_bytes(json.dumps(work(json.loads(theirs.recv_bytes()))).encode())

        with theirs:
            fork_helper("shoal-trace", serve)

    def start(self, request: Any) -> None:
        with suppress(OSError):
            self._link.send_bytes(json.dumps(request).encode())

    def result(self) -> Any:
        """Return None if it has failed, or never started. The caller then does the work."""
        with suppress(OSError, EOFError):
            if self._link.poll(_PATIENCE_SECONDS):
                return json.loads(self._link.recv_bytes())
        return None
