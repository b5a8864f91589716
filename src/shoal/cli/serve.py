"""shoal serve."""

import json
import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from shoal.cli.arguments import parse
from shoal.cli.listening import Listening
from shoal.devices import keep_freed_memory, share_threads
from shoal.errors import _require_at_least
from shoal.launch import print_result
from shoal.sparse.service import READY, Server, Servers
from shoal.sparse.storage import compile_kernels


@dataclass(frozen=True)
class Serve(Listening):
    """Hold embedding tables for trainers, until Ctrl-C or SIGTERM."""

    report_every: float = 60.0
    """Seconds between lines on rows, memory and request rates; 0 for none."""
    status: str | None = None
    """Do not serve, but print the figures of the servers at HOST:PORT,... as JSON."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(0, {"--report-every": self.report_every})


def serve_command(arguments: list[str]) -> None:
    options = parse(Serve, arguments, "serve")
    if options.status:
        servers = Servers(
            options.status, token=options.token(), timeout=5, insecure=options.insecure
        )
        print_result(json.dumps(servers.stats()))
        return
    keep_freed_memory()
    share_threads(1)
    torch.set_num_threads(options.threads or torch.get_num_threads())
    compile_kernels()
    tls = (Path(options.tls_cert), Path(options.tls_key or "")) if options.tls_cert else None
    server = Server(
        options.host,
        options.port,
        options.token(),
        tls,
        options.max_request_mb << 20,
        options.insecure,
    )
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: os._exit(0))  # A clean stop would wait for stuck clients.
    print(f"{READY}{server.address}", flush=True)
    while True:
        if options.report_every:
            time.sleep(options.report_every)
            print(_report(server), flush=True)
        else:
            threading.Event().wait(0.5)


def _report(server: Server) -> str:
    stats = server.stats()
    return (
        f"{stats['rows']:,} rows in {len(stats['tables'])} table(s), {stats['bytes'] / 2**20:,.0f} "
        f"MiB; {stats['requests_per_second']:,.1f} requests/s, {stats['ids_per_second']:,.0f} ids/s"
        f"; {stats['errors']:,.0f} refused so far"
    )
