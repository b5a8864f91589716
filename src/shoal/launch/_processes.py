"""Starts one process for each rank on this machine, and ends them all when one fails."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from shoal.launch._worker import FOLDER_VARIABLE, Failure, first_failure
from shoal.parallel._mesh import STORE_VARIABLE

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5.0


def _loopback() -> str:
    names = [name for _, name in socket.if_nameindex()]
    return "lo" if "lo" in names else "lo0"


def environment_of_one() -> dict[str, str]:
    """This process's environment, for a child that belongs to no group."""
    ranks = (
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        STORE_VARIABLE,
        FOLDER_VARIABLE,
    )
    return {name: value for name, value in os.environ.items() if name not in ranks}


def launch(
    arguments: Sequence[str], processes: int, variables: Mapping[str, str] | None = None
) -> Failure | None:
    """Run `python *arguments` once for each rank. Returns the failure that came first, if any."""
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        environment = {
            **os.environ,
            **(variables or {}),
            "WORLD_SIZE": str(processes),
            "LOCAL_WORLD_SIZE": str(processes),
            "GLOO_SOCKET_IFNAME": _loopback(),
            "NCCL_SOCKET_IFNAME": _loopback(),
            STORE_VARIABLE: str(Path(folder, "store")),
            FOLDER_VARIABLE: folder,
        }
        workers: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(processes):
                ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                # Nothing is written to the pipe: its closing tells a worker that we are gone.
                command = [sys.executable, *arguments]
                workers.append(
                    subprocess.Popen(command, env=environment | ranks, stdin=subprocess.PIPE)
                )
            return _watch(workers, Path(folder))
        finally:
            _stop(workers)


def _watch(workers: list[subprocess.Popen[bytes]], folder: Path) -> Failure | None:
    while True:
        codes = [worker.poll() for worker in workers]
        if all(code == 0 for code in codes):
            return None
        if any(codes):
            return _cause(codes, folder)
        time.sleep(_POLL_SECONDS)


def _cause(codes: list[int | None], folder: Path) -> Failure:
    """Peers of a failed rank fail too, with errors about their connection that help nobody."""
    cure = "run the same command again to resume from the last checkpoint."
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            return Failure(1, f"rank {rank} was killed ({signal.strsignal(-code)}); {cure}")
    rank, code = next((rank, code) for rank, code in enumerate(codes) if code)
    return first_failure(folder) or Failure(1, f"rank {rank} exited with code {code}; {cure}")


def _stop(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        try:
            worker.communicate(timeout=max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            worker.kill()
            worker.wait()
