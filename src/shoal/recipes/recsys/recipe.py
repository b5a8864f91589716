"""What the recipes with a table share: its servers, their files, and their exports."""

import json
import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from shoal.distributed import Layout, Mesh, Place, failing_together, keeping_in_touch, results_of
from shoal.errors import PeerError, ShoalError, _require_version
from shoal.recipes.ctr.config import CTRConfig
from shoal.sparse.service import Servers
from shoal.training import Recipe, RunFolder, full_path
from shoal.writing import write_text

_VERSION = 1
log = logging.getLogger("shoal")

# A trainer must give up on a server before its peers give up on the trainer.
_SERVER_TIMEOUT_SHARE = 0.8


class Namespace:
    """The host and the folder. The folder records it, so that another host can free the table."""

    def __init__(self, folder: str) -> None:
        self.name = f"{socket.gethostname()}:{folder}"
        self._run = RunFolder(folder)
        self._record = self._run.namespace

    def earlier(self) -> str | None:
        """That of an attempt that did not free its table."""
        try:
            fields = json.loads(self._record.read_bytes())
            _require_version(self._record, fields["version"], _VERSION)
            folder = Path(fields["namespace"].partition(":")[2])
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        # This folder may be a copy of one that is still training.
        is_copy = (folder / self._record.name).exists() and not folder.samefile(self._run.path)
        return None if is_copy else fields["namespace"]

    def claim(self, servers: Servers) -> None:
        self.free(servers)
        with self._run.writing():
            self._run.path.mkdir(parents=True, exist_ok=True)
            write_text(self._record, json.dumps({"version": _VERSION, "namespace": self.name}))

    def free(self, servers: Servers) -> None:
        for name in {self.name, self.earlier() or self.name}:
            servers._drop(name)
        with self._run.writing():
            self._record.unlink(missing_ok=True)


class UsesServers(Recipe[CTRConfig]):
    _servers: Servers | None = None
    _trains = False

    def check_options(self, layout: Layout) -> None:
        place = Place.from_environment()
        if place and place.local_size < place.size and self.config.local_servers():
            raise ShoalError(
                "servers that Shoal starts listen on loopback, and this run spans machines; start "
                "them with shoal serve, and give --servers HOST:PORT,..."
            )

    @contextmanager
    def connect_servers(self, mesh: Mesh) -> Iterator[None]:
        count, self._trains = self.config.local_servers(), True
        namespace = Namespace(full_path(self.config.out or ""))
        with ExitStack() as stack:

            def arrange() -> Any:
                with keeping_in_touch(mesh.group()):
                    return start() if mesh.rank == 0 else None

            def start() -> Any:
                if not count:
                    namespace.claim(self._reach(self.config.servers))
                    return self.config.servers, None, namespace.name
                local = stack.enter_context(Servers.local(count))
                log.info(f"Started {count} server(s): {', '.join(local.addresses)}")
                return local.addresses, local.token, namespace.name

            if count != 0:
                self._servers = self._reach(*results_of(arrange, mesh.group())[0])
            try:
                yield
            except ShoalError as error:
                # After a lost peer the run is expected back, and the servers may be out of reach.
                if mesh.rank == 0 and not isinstance(error, PeerError):
                    with suppress(ShoalError):
                        self.release_servers()
                raise
            with failing_together(mesh.group()):
                if mesh.rank == 0:
                    self.release_servers()

    def _reach(self, addresses: Any, token: str | None = None, namespace: str = "") -> Servers:
        timeout = _SERVER_TIMEOUT_SHARE * self.config.timeout
        return Servers(
            addresses,
            token=token,
            timeout=timeout,
            namespace=namespace,
            insecure=self.config.insecure,
        )

    def release_servers(self) -> None:
        namespace = Namespace(full_path(self.config.out or ""))
        if self.config.local_servers() is None and namespace.earlier():
            namespace.free(self._reach(self.config.servers))
