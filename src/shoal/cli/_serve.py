"""shoal serve."""

import json
import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from shoal.cli._arguments import parse
from shoal.cli._failures import print_result
from shoal.data import read_text
from shoal.devices import keep_freed_memory, share_threads
from shoal.errors import ShoalError, _require_at_least
from shoal.sparse.service import READY, TOKEN_VARIABLE, Server, Servers, checked_token
from shoal.sparse.table import compile_kernels


@dataclass(frozen=True)
class Serve:
    """Hold embedding tables for trainers, until Ctrl-C or SIGTERM."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a token."""
    port: int = 8815
    """0 takes any free port."""
    token_file: str | None = None
    """A file with the secret that clients must show. By default, that in SHOAL_TOKEN."""
    tls_cert: str | None = None
    """A PEM certificate, to serve TLS with."""
    tls_key: str | None = None
    """Its PEM private key."""
    max_request_mb: int = 256
    """The largest request or reply, in MiB. Shoal's client splits larger ones."""
    threads: int | None = None
    """Threads that work on one large request. By default, one for each core."""
    report_every: float = 60.0
    """Seconds between lines on rows, memory and request rates; 0 for none."""
    status: str | None = None
    """Do not serve, but print the figures of the servers at HOST:PORT,... as JSON."""

    def __post_init__(self) -> None:
        _require_at_least(1, {"--threads": self.threads})
        _require_at_least(0, {"--report-every": self.report_every})
        if not 0 <= self.port < 65536:
            raise ShoalError(f"--port is {self.port}; use 0 to 65535.")
        if not 1 <= self.max_request_mb < 2048:
            raise ShoalError(f"--max-request-mb is {self.max_request_mb}; use 1 to 2047.")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ShoalError("TLS needs a certificate and its key; give --tls-cert and --tls-key.")

    def token(self) -> str | None:
        if self.token_file is None:
            return checked_token(os.environ.get(TOKEN_VARIABLE))
        if token := checked_token(read_text(Path(self.token_file), 4096)):
            return token
        raise ShoalError(f"--token-file {self.token_file} is empty; put a secret in it.")


def serve_command(arguments: list[str]) -> None:
    options = parse(Serve, arguments, "serve")
    if options.status:
        servers = Servers(options.status, token=options.token(), timeout=5)
        print_result(json.dumps(servers.stats()))
        return
    keep_freed_memory()
    share_threads(1)
    torch.set_num_threads(options.threads or torch.get_num_threads())
    compile_kernels()
    tls = (Path(options.tls_cert), Path(options.tls_key or "")) if options.tls_cert else None
    server = Server(options.host, options.port, options.token(), tls, options.max_request_mb << 20)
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
