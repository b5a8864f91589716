"""Starts servers on this machine, which end when the process that started them does."""

import select
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.children import SHOAL, environment_of_one, start_child
from shoal.devices import usable_cores
from shoal.errors import PeerError
from shoal.sparse.service.wire import TOKEN_VARIABLE

READY = "Serving tables on "
_START_SECONDS = 300


@contextmanager
def local_servers(count: int, token: str) -> Iterator[list[str]]:
    """Yield the addresses of `count` running servers."""
    environment = {**environment_of_one(), TOKEN_VARIABLE: token}
    command = [*SHOAL, "serve", "--port", "0", "--report-every", "0"]
    command += ["--threads", str(max(1, usable_cores() // count))]
    servers: list[subprocess.Popen[str]] = []
    try:
        for _ in range(count):
            servers.append(start_child(command, environment, stdout=subprocess.PIPE, text=True))
        yield [_address(server) for server in servers]
    finally:
        for server in servers:
            server.kill()
        for server in servers:
            server.communicate()


def _address(server: subprocess.Popen[str]) -> str:
    assert server.stdout is not None
    answered, _, _ = select.select([server.stdout], [], [], _START_SECONDS)
    line = server.stdout.readline() if answered else ""
    if not line.startswith(READY):
        raise PeerError("a local server did not start; try shoal serve on its own to see why.")
    return line.removeprefix(READY).split()[0]
