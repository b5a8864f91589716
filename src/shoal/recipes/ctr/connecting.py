"""The servers that hold a run's table while it trains."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from shoal.distributed import Layout, Mesh, Place, failing_together, keeping_in_touch, results_of
from shoal.errors import PeerError, ShoalError
from shoal.recipes.ctr.config import CTRConfig
from shoal.recipes.ctr.namespace import Namespace
from shoal.sparse.service import Servers
from shoal.training import Recipe, full_path

log = logging.getLogger("shoal")

# A trainer must give up on a server before its peers give up on the trainer.
_SERVER_TIMEOUT_SHARE = 0.8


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
