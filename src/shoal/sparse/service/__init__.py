"""Parameter servers, and their clients."""

from shoal.sparse.service.access import is_loopback, require_guarded
from shoal.sparse.service.client import RemoteRows, Servers
from shoal.sparse.service.connection import is_on_loopback, location
from shoal.sparse.service.local import READY
from shoal.sparse.service.server import Server
from shoal.sparse.service.wire import TOKEN_VARIABLE, checked_token, from_batch, owned, to_batch

__all__: list[str] = []
