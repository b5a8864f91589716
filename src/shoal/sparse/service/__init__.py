"""Parameter servers, and their clients."""

from shoal.sparse.service._access import is_loopback, require_guarded
from shoal.sparse.service._client import RemoteRows, Servers
from shoal.sparse.service._connection import is_on_loopback, location
from shoal.sparse.service._local import READY
from shoal.sparse.service._server import Server
from shoal.sparse.service._wire import TOKEN_VARIABLE, checked_token, from_batch, owned, to_batch

__all__: list[str] = []
