"""A set of parameter servers, and a table's rows on them."""

import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from shoal.distributed import count_waiting
from shoal.errors import ShoalError, _require_at_least
from shoal.ops.numba import Array
from shoal.row_parameters import Contents, Page
from shoal.sparse.service.connection import Connection
from shoal.sparse.service.local import local_servers
from shoal.sparse.service.wire import TOKEN_VARIABLE, checked_token, owned
from shoal.sparse.storage import Absent, Size, Spec, Update, shards_of, total_size

Result = TypeVar("Result")


class Servers:
    """The parameter servers that tables are sharded over. Every client lists them in one order.

    Args:
        addresses: each HOST:PORT or tls://HOST:PORT, in a list or joined by commas.
        token: the servers' secret; by default that in SHOAL_TOKEN.
        tls_ca: a PEM file of the certificates to trust; by default SHOAL_TLS_CA, or the system's.
        timeout: the seconds after which a request, with its retries, raises `shoal.PeerError`.
        namespace: keeps apart tables of the same name that belong to different programs.
        insecure: lets the token go without TLS to an address beyond loopback.
    """

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        timeout: float = 60.0,
        namespace: str = "",
        insecure: bool = False,
    ) -> None:
        listed = addresses.split(",") if isinstance(addresses, str) else addresses
        self.addresses = tuple(address.strip() for address in listed)
        if not self.addresses:
            raise ShoalError("there are no servers in the list; give at least one HOST:PORT.")
        _require_at_least(0.01, {"timeout": timeout})
        self.token = checked_token(token or os.environ.get(TOKEN_VARIABLE))
        try:
            roots = (
                Path(ca).read_bytes() if (ca := tls_ca or os.environ.get("SHOAL_TLS_CA")) else None
            )
        except OSError as error:
            raise ShoalError(f"{error.filename} cannot be read: {error.strerror}.") from None
        self._namespace = namespace
        self._connections = [
            Connection(address, self.token, roots, timeout, insecure) for address in self.addresses
        ]
        # Twice as many, so that a push in the background never holds up a pull.
        self._threads = ThreadPoolExecutor(2 * len(self.addresses), "shoal-client")

    @classmethod
    @contextmanager
    def local(cls, count: int, *, timeout: float = 60.0) -> Iterator["Servers"]:
        """Start `count` servers on loopback, with a token of their own, and stop them after."""
        _require_at_least(1, {"the number of servers": count})
        token = secrets.token_hex(16)
        with local_servers(count, token) as addresses:
            yield cls(addresses, token=token, timeout=timeout)

    def stats(self) -> list[dict[str, Any]]:
        """Return each server's rows, memory, request counts and rates, and tables."""
        return self._to_all({"op": "stats"})

    def drop_tables(self) -> None:
        """Free every table of this namespace."""
        self._drop(self._namespace)

    def _drop(self, namespace: str) -> None:
        self._to_all({"op": "drop", "namespace": namespace})

    def _to_all(self, header: dict[str, Any]) -> list[dict[str, Any]]:
        shards = range(len(self.addresses))
        return self._at_once(lambda shard: self._connections[shard].call(header)[0], shards)

    def _at_once(self, work: Callable[[int], Result], shards: Sequence[int]) -> list[Result]:
        began = time.perf_counter()
        others = [self._threads.submit(work, shard) for shard in shards[1:]]
        results = [*map(work, shards[:1]), *(future.result() for future in others)]
        count_waiting(began)
        return results


class RemoteRows:
    """A table's store on servers. Ids must be distinct within a call."""

    def __init__(self, spec: Spec, servers: Servers) -> None:
        self.spec, self._servers = spec, servers
        self.shards = range(len(servers.addresses))
        self._client, self._numbers = secrets.token_hex(16), itertools.count()
        # A server applies a client's changes only in rising order, so they go one at a time.
        self._changing = [threading.Lock() for _ in self.shards]
        self.join()

    def join(self, **replacing: int) -> None:
        def join_one(shard: int) -> dict[str, Any]:
            header = {"op": "open", "spec": self.spec.to_json(), **replacing}
            header |= {"namespace": self._servers._namespace, "shards": len(self.shards)}
            return self._servers._connections[shard].call({**header, "shard": shard})[0]

        self._opened = self._servers._at_once(join_one, self.shards)

    def reset(self, clock: int) -> None:
        self.join(clock=clock)

    def _call(
        self, shard: int, op: str, columns: Page | None = None, **header: Any
    ) -> tuple[dict[str, Any], Page]:
        header |= {"op": op, "table": self._opened[shard]["table"]}
        return self._servers._connections[shard].call(header, columns)

    def _requests(self, ids: Array, width: int) -> Callable[[int], list[Array | slice]]:
        """Yield, for a shard, the places of its ids, in runs that each fit in a request."""
        owners = shards_of(ids, len(self.shards)) if len(self.shards) > 1 else None
        row_bytes = width * np.dtype(self.spec.dtype).itemsize + 16

        def of(shard: int) -> list[Array | slice]:
            most = max(1, (self._opened[shard]["max_bytes"] - 1024) // row_bytes)
            mine = None if owners is None else np.flatnonzero(owners == shard)
            starts = range(0, len(ids if mine is None else mine), most)
            return [slice(at, at + most) if mine is None else mine[at : at + most] for at in starts]

        return of

    def _ask(self, op: str, ids: Array, width: int, **header: Any) -> list[tuple[Any, Page]]:
        runs = self._requests(ids, width)

        def ask(shard: int) -> list[tuple[Any, Page]]:
            return [(r, self._call(shard, op, {"id": ids[r]}, **header)[1]) for r in runs(shard)]

        return list(itertools.chain(*self._servers._at_once(ask, self.shards)))

    def read(self, ids: Array, absent: Absent) -> Array:
        replies = self._ask("read", ids, self.spec.dim, absent=absent)
        if len(replies) == 1:
            return owned(replies[0][1]["values"])
        return _joined(replies, "values", np.empty((len(ids), self.spec.dim), self.spec.dtype))

    def records(self, ids: Array) -> tuple[Array, Array]:
        """Return the weights with their optimizer state, and which ids have been admitted."""
        width = self.spec.trained_width
        replies = self._ask("records", ids, width)
        values = _joined(replies, "values", np.empty((len(ids), width), self.spec.dtype))
        return values, _joined(replies, "admitted", np.empty(len(ids), bool))

    def _change(
        self, op: str, columns: Page, shards: Sequence[int], steps: int = 0, **header: Any
    ) -> Size:
        width = sum(values.shape[1] for values in columns.values() if values.ndim == 2)
        runs_of = self._requests(columns["id"], width)

        def change(shard: int) -> list[int]:
            runs = runs_of(shard) or [slice(0)]  # The clock moves on a shard with no ids too.
            with self._changing[shard]:
                for done, run in enumerate(runs, 1):
                    part = {name: _rows(values, run) for name, values in columns.items()}
                    numbered = {"client": self._client, "number": next(self._numbers), **header}
                    reply, _ = self._call(
                        shard, op, part, steps=steps * (done == len(runs)), **numbered
                    )
            return reply["size"]

        return total_size(self._servers._at_once(change, shards))

    def push(self, update: Update, lr: float, steps: int, shards: range | None = None) -> Size:
        """Apply gradients as `Store.push` does, on all shards or only on those given."""
        shards = self.shards if shards is None else shards
        return self._change("push", _columns(update), shards, steps, lr=lr)

    def merge(self, update: Update, steps: int) -> Size:
        return self._change("merge", _columns(update), self.shards, steps)

    def restore(self, page: Page) -> None:
        self._change("restore", page, self.shards)

    def size(self) -> Size:
        return total_size(
            self._servers._at_once(lambda shard: self._call(shard, "size")[0]["size"], self.shards)
        )

    def snapshot(self, since: int | None = None, shards: range | None = None) -> Contents:
        shards = self.shards if shards is None else shards
        header: dict[str, Any] = {} if since is None else {"since": since}
        started = self._servers._at_once(lambda n: self._call(n, "snapshot", **header)[0], shards)
        counts = [reply.get("rows") for reply in started]
        if since is not None and None in counts:  # The others' pages would not be whole.
            return self.snapshot(None, shards)

        def pages() -> Iterator[Page]:
            for shard, reply in zip(shards, started, strict=True):
                for number in itertools.count():
                    _, page = self._call(shard, "page", snapshot=reply["snapshot"], page=number)
                    if not page:
                        break
                    yield {name: owned(values) for name, values in page.items()}

        clock = max((reply["clock"] for reply in started), default=0)
        return Contents(clock, pages(), None if since is None else sum(filter(None, counts)))


def _rows(values: Array, run: Array | slice) -> Array:
    return values[run] if isinstance(run, slice) else values.take(run, axis=0)


def _columns(update: Update) -> Page:
    return dict(zip(("id", "values", "count"), update, strict=True))


def _joined(replies: Iterable[tuple[Any, Page]], name: str, out: Array) -> Array:
    for run, columns in replies:
        out[run] = columns[name]
    return out
