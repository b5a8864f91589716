"""What a server does with each request, whatever carried it."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, get_args

import numpy as np

from shoal.errors import PeerError, ShoalError, _require_at_least
from shoal.ops.numba import Array
from shoal.row_parameters import Page
from shoal.sparse.service.wire import PROTOCOL, owned
from shoal.sparse.storage import Absent, Shard, Spec, Update, distinct

Header = Mapping[str, Any]
Reply = tuple[dict[str, Any], Page]

_CLIENTS_REMEMBERED = 1 << 16
_LAST_CLOCK = 2**31 - 1


class _Held:
    """A shard, and what makes a repeated request harmless."""

    def __init__(self, spec: Spec, place: list[int], namespace: str) -> None:
        self.shard, self.place, self.namespace = Shard(spec, place[1]), place, namespace
        self.handle = secrets.token_hex(8)
        self.applied: OrderedDict[str, int] = OrderedDict()
        self.last_page: tuple[tuple[str, int], Page | None] = ("", -1), None

    def once(self, header: Header, change: Callable[[], object]) -> Reply:
        """Make a change, unless this client's request with this number has already made it."""
        client, number = str(header["client"])[:64], int(header["number"])
        with self.shard.lock:
            if number > self.applied.get(client, -1):
                change()
                self.applied[client] = number
                self.applied.move_to_end(client)
                if len(self.applied) > _CLIENTS_REMEMBERED:
                    self.applied.popitem(last=False)
            return {"size": self.shard.size()}, {}


def _column(columns: Page, name: str, dtype: str, *width: int) -> Array:
    values = columns.get(name)
    if values is None or values.dtype != dtype or values.shape[1:] != width:
        each = f"a list of {width[0]} {dtype}" if width else f"one {dtype}"
        raise ShoalError(f"the request needs a column {name!r} with {each} for each id.")
    return owned(values)


def _distinct_ids(columns: Page) -> Array:
    ids = _column(columns, "id", "int64")
    if len(distinct(ids)[0]) != len(ids):
        raise ShoalError("the request changes an id twice; sum its gradients first.")
    return ids


def _whole_number(header: Header, name: str, highest: int) -> int:
    if type(value := header[name]) is not int or not 0 <= value <= highest:
        raise ShoalError(f"the request's {name} must be a whole number from 0 to {highest}.")
    return value


class Service:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self._tables: dict[tuple[str, str], _Held] = {}
        self._by_handle: dict[str, _Held] = {}
        self._replies: OrderedDict[str, dict[str, Any]] = OrderedDict()

    def answer(self, header: Header, columns: Page) -> Reply:
        if header.get("protocol") != PROTOCOL:
            raise ShoalError(f"this server speaks protocol {PROTOCOL}; use one Shoal on both ends.")
        operation = header["op"]
        if operation in ("open", "drop"):
            return self._once(header, lambda: getattr(self, f"_{operation}")(header)), {}
        if operation not in (
            "read",
            "records",
            "push",
            "merge",
            "size",
            "snapshot",
            "page",
            "restore",
        ):
            raise ShoalError(f"there is no operation {operation!r:.50}.")
        if (held := self._by_handle.get(header["table"])) is None:
            raise PeerError(
                "it no longer has this table: it was restarted, or the table was loaded anew; "
                "resume from the last checkpoint."
            )
        return getattr(self, f"_{operation}")(held, header, columns)

    def _once(self, header: Header, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Carry a named request out once, as one that was given up may arrive after its repeat."""
        with self._lock:
            if (name := str(header.get("request", ""))[:64]) in self._replies:
                return self._replies[name]
            reply = work()
            if name:
                self._replies[name] = reply
            if len(self._replies) > _CLIENTS_REMEMBERED:
                self._replies.popitem(last=False)
            return reply

    def tables(self) -> list[dict[str, Any]]:
        with self._lock:
            held = dict(self._tables)
        return [
            {"namespace": namespace, "name": name, **each.shard.size()._asdict()}
            for (namespace, name), each in held.items()
        ]

    def _open(self, header: Header) -> dict[str, Any]:
        """Join a table, which is made if it is new. A `clock` replaces it by an empty one."""
        spec, namespace = Spec.from_json(header["spec"]), str(header["namespace"])
        shards = _whole_number(header, "shards", 1 << 20)
        place = [_whole_number(header, "shard", shards - 1), shards]
        held = self._tables.get((namespace, spec.name))
        if held is None or "clock" in header:
            new = _Held(spec, place, namespace)
            if "clock" in header:
                new.shard.reset(_whole_number(header, "clock", _LAST_CLOCK))
            if held is not None:
                del self._by_handle[held.handle]
            held = self._tables[namespace, spec.name] = self._by_handle[new.handle] = new
        if held.place != place:
            raise ShoalError(
                f"it holds part {held.place[0] + 1} of {held.place[1]} of the table {spec.name}, "
                f"not part {place[0] + 1} of {shards}; list the same servers in the same order, "
                "each once."
            )
        for field, theirs in spec.to_json().items():
            if (ours := held.shard.spec.to_json().get(field)) != theirs:
                raise ShoalError(
                    f"its table {spec.name} has {field} {ours}, not {theirs}; use the same, or "
                    "another name."
                )
        return {"table": held.handle, "max_bytes": self.max_bytes}

    def _drop(self, header: Header) -> dict[str, Any]:
        for key in [key for key in self._tables if key[0] == header["namespace"]]:
            del self._by_handle[self._tables.pop(key).handle]
        return {}

    def _asked(self, held: _Held, columns: Page, width: int) -> Array:
        ids = _column(columns, "id", "int64")
        if len(ids) * width * np.dtype(held.shard.spec.dtype).itemsize > self.max_bytes:
            raise ShoalError(
                f"the reply would be over {self.max_bytes:,} bytes; ask for fewer ids."
            )
        return ids

    def _read(self, held: _Held, header: Header, columns: Page) -> Reply:
        if header["absent"] not in get_args(Absent):
            raise ShoalError(f"the request's absent must be one of {get_args(Absent)}.")
        ids = self._asked(held, columns, held.shard.spec.dim)
        return {}, {"values": held.shard.read(ids, header["absent"])}

    def _records(self, held: _Held, header: Header, columns: Page) -> Reply:
        shard, width = held.shard, held.shard.spec.trained_width
        ids = self._asked(held, columns, width)
        with shard.lock:
            values = shard.read(ids, "create", width)
            return {}, {"values": values, "admitted": shard.has(ids).view(np.int8)}

    def _update(self, held: _Held, header: Header, columns: Page, width: int) -> tuple[Update, int]:
        values = _column(columns, "values", held.shard.spec.dtype, width)
        counts = _column(columns, "count", "int32")
        if counts.min(initial=0) < 0:
            raise ShoalError("the request's counts must be 0 or more.")
        # Only admission relies on distinct ids; elsewhere a repeated id just takes two updates.
        ids = (
            _distinct_ids(columns) if held.shard.spec.admission else _column(columns, "id", "int64")
        )
        steps = _whole_number(header, "steps", _LAST_CLOCK - held.shard.clock)
        return Update(ids, values, counts), steps

    def _push(self, held: _Held, header: Header, columns: Page) -> Reply:
        update, steps = self._update(held, header, columns, held.shard.spec.dim)
        _require_at_least(0, {"the request's lr": (lr := float(header["lr"]))})
        return held.once(header, lambda: held.shard.push(update, lr, steps))

    def _merge(self, held: _Held, header: Header, columns: Page) -> Reply:
        update, steps = self._update(held, header, columns, held.shard.spec.trained_width)
        return held.once(header, lambda: held.shard.merge(update, steps))

    def _size(self, held: _Held, header: Header, columns: Page) -> Reply:
        return {"size": held.shard.size()}, {}

    def _snapshot(self, held: _Held, header: Header, columns: Page) -> Reply:
        def start() -> dict[str, Any]:
            since = _whole_number(header, "since", _LAST_CLOCK) if "since" in header else None
            with held.shard.lock:
                clock, name, rows = held.shard.start_snapshot(since)
                held.last_page = (name, -1), None
            return {"clock": clock, "snapshot": name, "rows": rows}

        return self._once(header, start), {}

    def _page(self, held: _Held, header: Header, columns: Page) -> Reply:
        asked = header["snapshot"], header["page"]
        with held.shard.lock:
            name, served = held.last_page[0]
            if asked[0] == name and asked[1] not in (served, served + 1):
                raise ShoalError("a table's pages are asked for in order.")
            if held.last_page[0] != asked:
                held.last_page = asked, held.shard.next_page(asked[0])
            return {}, held.last_page[1] or {}

    def _restore(self, held: _Held, header: Header, columns: Page) -> Reply:
        spec = held.shard.spec
        page = {"id": _distinct_ids(columns), "last_step": _column(columns, "last_step", "int32")}
        if "count" in columns:
            page["count"] = _column(columns, "count", "int32")
            if page["count"].min(initial=1) < 1:
                raise ShoalError("the request's counts must be 1 or more.")
        else:
            for name, (_, width) in spec.columns().items():
                if name in columns or name != "frequency":
                    page[name] = _column(columns, name, spec.dtype, width)
        return held.once(header, lambda: held.shard.restore(page))
