"""shoal score."""

import gc
import os
import signal
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

from shoal.cli.arguments import parse
from shoal.cli.listening import Listening
from shoal.devices import keep_freed_memory, share_threads
from shoal.errors import ShoalError, _require_at_least
from shoal.recipes.ctr import ClickPredictor
from shoal.recipes.rec import Recommender
from shoal.recipes.recsys import Follower, load_service, recipe_at
from shoal.sparse.service import is_loopback, require_guarded
from shoal.sparse.storage import compile_kernels
from shoal.training import full_path
from shoal.usage import Positional

_PREDICTORS = {"ctr": ClickPredictor, "rec": Recommender}


@dataclass(frozen=True)
class Score(Listening):
    """Answer POST /score for a ctr model, or POST /recommend for rec, until Ctrl-C or SIGTERM."""

    model: Positional[str]
    """A run of ctr or rec, or its export."""
    deltas: str | None = None
    """A folder to watch. Each delta that appears in it is applied once its base has been."""
    memory_mb: float | None = None
    """Rows past this many MiB live on disk. By default, the run's --table.memory-mb."""
    max_rows: int = 10_000
    """The most rows in a request, or items in its history or its answer."""
    allow_host: tuple[str, ...] = ()
    """Names that a request's Host and Origin may have beside loopback's, such as a proxy's."""
    port: int = field(default=8000, kw_only=True)
    max_request_mb: int = field(default=8, kw_only=True)
    """The largest request, in MiB."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(1, {"--max-rows": self.max_rows})
        _require_at_least(0.001, {"--memory-mb": self.memory_mb})
        if self.deltas is not None and not Path(full_path(self.deltas)).is_dir():
            raise ShoalError(f"--deltas {self.deltas} is not a folder; make it, even if empty.")


def _bound(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError):
        raise ShoalError(
            f"cannot listen on {host}:{port}; check that the port is free and the host is this "
            "machine."
        ) from None
    return bound


def score_command(arguments: list[str]) -> None:
    options = parse(Score, arguments, "score")
    serving = load_service()
    token = options.token()
    require_guarded(options.host, token, bool(options.tls_cert), options.insecure)
    listener = serving.Listener(_bound(options.host, options.port))
    keep_freed_memory(most=4 << 20)
    share_threads(1)
    torch.set_num_threads(options.threads or torch.get_num_threads())
    if (recipe := recipe_at(options.model)) not in _PREDICTORS:
        raise ShoalError(f"{options.model} is a run of {recipe}; name one of ctr or rec.")
    predictor = _PREDICTORS[recipe](options.model, memory_mb=options.memory_mb)
    deltas = options.deltas
    follower = None if deltas is None else Follower(predictor, Path(full_path(deltas)))
    # Beyond loopback there is a token, and clients may know the machine by any name.
    checks_hosts = is_loopback(options.host) or options.allow_host
    hosts = [options.host, *options.allow_host] if checks_hosts else None
    limits = options.max_request_mb << 20, options.max_rows
    service = serving.Service(predictor, follower, listener, token, hosts, *limits)
    server = service.server(options.tls_cert, options.tls_key)
    predictor._warm_up()
    compile_kernels()
    service.follow()
    # A full collection, or another thread's whole turn, would be many times a request's time.
    gc.freeze()
    sys.setswitchinterval(5e-4)
    listener.listen()
    host = f"[{options.host}]" if ":" in options.host else options.host
    scheme = "https" if options.tls_cert else "http"
    print(f"Scoring on {scheme}://{host}:{listener.getsockname()[1]}", flush=True)
    for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again, once it has finished.
        signal.signal(stop, lambda *_: os._exit(0))
    server.run([listener])
