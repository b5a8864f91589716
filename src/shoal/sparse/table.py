"""An embedding table with no fixed size."""

import copy
import operator
import sys
from collections.abc import Iterator
from typing import Any, Literal, NoReturn, get_args

import numpy as np
import torch
from torch import Tensor

from shoal.distributed import Group, failing_together, require_agreement, results_of
from shoal.errors import ShoalError, _require_at_least, _suggest
from shoal.ops.numba import Array
from shoal.row_parameters import Contents, Page
from shoal.sparse import modes
from shoal.sparse.service import RemoteRows, Servers
from shoal.sparse.storage import (
    Adagrad,
    Admission,
    Eviction,
    Optimizer,
    Shard,
    Spec,
    Update,
    distinct,
    parse_initializer,
    spread,
    sum_by_place,
    summed,
)

Mode = Literal["sync", "async", "geo"]

_MOST_REMEMBERED = 1 << 20
UNTRACEABLE = (
    "a shoal.sparse table cannot be traced, scripted or exported, since its rows are outside the "
    "graph; convert only the layers after it, and give them the rows that Table.pull returns."
)


def require_untraced(ids: object) -> None:
    """Refuse to be recorded in a graph, which would keep the example's rows as constants."""
    # Only a program that has imported it can be in make_fx, and the import is slow.
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if (
        torch.jit.is_tracing()
        or torch.compiler.is_exporting()
        or isinstance(ids, torch.fx.Proxy)
        or (not torch.compiler.is_compiling() and proxies and proxies.get_proxy_mode())
    ):
        raise ShoalError(UNTRACEABLE)


def id_array(ids: Tensor) -> Array:
    """Return flat int64 ids on the CPU. uint64 ones keep their bits."""
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.is_complex():
        kind = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise ShoalError(f"ids are {kind}; give a tensor of int64.")
    return np.ascontiguousarray(ids.cpu().numpy(), np.int64).reshape(-1)


class Table:
    """A row of `dim` numbers for any 64-bit id, made on first sight. It is safe across threads.

    Args:
        init: "truncated_normal(mean, std)" (cut at two deviations, or at a further low and high),
            "normal(mean, std)", "uniform(low, high)", "constant(value)", or Paddle's spelling.
        optimizer: by default `Adagrad(lr=0.05)`. Set the table's `lr` to follow a schedule.
        seed: with `name` and the id, all that a row's first value depends on.
        name: what the table is called on its servers, where it must be given.
        servers: where the rows are; by default in this process.
        mode: how `shoal.sparse.step` reaches the servers: "sync", "async" or "geo".
        geo_steps: steps between exchanges in geo mode.
        memory_mb: rows past this many MiB, over all servers, live on disk. It changes no result.
    """

    _gathered: list[Update]
    _reduced: Update | None
    _latest: tuple[Array, tuple[Array, Array, Array]] | None = None

    def __init__(
        self,
        dim: int,
        init: str = "truncated_normal(0, 0.01)",
        optimizer: Optimizer | None = None,
        seed: int = 0,
        *,
        name: str | None = None,
        dtype: torch.dtype = torch.float32,
        admission: Admission | None = None,
        eviction: Eviction | None = None,
        servers: Servers | None = None,
        mode: Mode = "sync",
        geo_steps: int = 10,
        memory_mb: float | None = None,
    ) -> None:
        _require_at_least(0.001, {"memory_mb": memory_mb})
        optimizer = Adagrad(lr=0.05) if optimizer is None else optimizer
        self._spec = Spec(
            name or "table",
            operator.index(dim),
            str(dtype).removeprefix("torch."),
            parse_initializer(init),
            init,
            optimizer,
            admission,
            eviction,
            operator.index(seed),
            None if memory_mb is None else int(memory_mb * 2**20),
        )
        _require_at_least(1, {"geo_steps": geo_steps})
        if mode not in get_args(Mode):
            raise ShoalError(f"mode={mode!r} is unknown; {_suggest(mode, get_args(Mode))}")
        if servers is None and mode != "sync":
            raise ShoalError(f"mode={mode!r} is a way to reach servers; give servers= too.")
        if servers is not None and not name:
            raise ShoalError("a table on servers is shared by all who use its name; give name=.")
        self.lr = optimizer.lr
        self._store: Shard | RemoteRows
        if servers is None:
            self._store = Shard(self._spec)
            self._mode = modes.Replicated(self._store)
        else:
            self._store = rows = RemoteRows(self._spec, servers)
            simple = modes.Sync if mode == "sync" else modes.Async
            self._mode = modes.Geo(rows, geo_steps) if mode == "geo" else simple(rows)
        self._zero_grad()

    @property
    def dim(self) -> int:
        return self._spec.dim

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self._spec.dtype)

    @property
    def nbytes(self) -> int:
        """The size of the rows, their optimizer state and their index, on all servers."""
        return self._store.size().bytes

    def __len__(self) -> int:
        return self._store.size().rows

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Table({self._spec.name!r}, dim={self.dim}, {self._spec.optimizer})"

    def pull(self, ids: Tensor, *, read_only: bool = False) -> Tensor:
        """Return the (*ids.shape, dim) rows, on the ids' device.

        `read_only` gives zeros for new ids.
        """
        found, places, _ = self._distinct(ids)
        rows = self._store.read(found, "zeros" if read_only else "create")
        each = torch.from_numpy(spread(rows, places, self._is_local))
        return each.view(*ids.shape, self.dim).to(ids.device)

    @property
    def _is_local(self) -> bool:
        return isinstance(self._store, Shard)

    def _has(self, ids: Array) -> Array:
        """Return which ids have rows. On servers, only an id without one is all zeros."""
        if isinstance(self._store, Shard):
            return self._store.has(ids)
        return self.pull(torch.from_numpy(ids), read_only=True).any(1).numpy()

    def _distinct(self, ids: Tensor) -> tuple[Array, Array, Array]:
        """Deduplicate ids. A push mostly has those of the pull before it, and reuses that work."""
        require_untraced(ids)
        flat, latest = id_array(ids), self._latest
        if latest is None or not np.array_equal(flat, latest[0]):
            latest = flat.copy(), distinct(flat)
            self._latest = latest if len(flat) <= _MOST_REMEMBERED else None
        return latest[1]

    def push(self, ids: Tensor, grads: Tensor) -> None:
        """Take one optimizer step at once, with the (*ids.shape, dim) grads summed for each id."""
        found, places, counts = self._distinct(ids)
        if grads.shape != (*ids.shape, self.dim):
            raise ShoalError(
                f"grads has shape {tuple(grads.shape)}; give {(*ids.shape, self.dim)}, a row for "
                "each id."
            )
        values = grads.detach().to("cpu", self.dtype).contiguous().view(-1, self.dim).numpy()
        update = Update(found, sum_by_place(values, places, len(found)), counts)
        self._store.push(update, float(self.lr), 1)

    def items(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Return all (ids, rows) as they are now, in pages and in no fixed order."""
        pages = (page for page in self._store.snapshot().pages if "weight" in page)
        return ((torch.from_numpy(p["id"]), torch.from_numpy(p["weight"])) for p in pages)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        """Copy a table that is in this process, and share one that is on servers."""
        if isinstance(self._store, RemoteRows):
            return self
        twin = object.__new__(Table)
        twin._spec, twin.lr, twin._store = self._spec, self.lr, Shard(self._spec)
        twin._mode = copy.copy(self._mode)
        twin._mode.store = twin._store
        clock, pages, _ = self._store.snapshot()
        twin._store.reset(clock)
        for page in pages:
            twin._store.restore(page)
        twin._zero_grad()
        return twin

    def _patched(self, ids: Array, rows: Array, removed: Array) -> "Table":
        """Return a view of a table in this process with these changes, which its `_flush` makes."""
        assert isinstance(self._store, Shard)
        view = object.__new__(Table)
        vars(view).update(vars(self), _mode=modes.Patched(self._store, ids, rows, removed))
        return view

    def __reduce__(self) -> NoReturn:
        raise ShoalError("a table cannot be pickled; save its model with shoal.save.")

    # What follows is the `RowParameters` protocol, and the modules' way to it.

    def _join(self, group: Group) -> None:
        holding = f"{self._spec.to_json()} {type(self._mode).__name__}"
        rows = len(self) if self._is_local else 0
        require_agreement("splitting a model", group, [holding, f"{rows} rows"])
        self._mode.group = group

    def _gather(self, update: Update) -> None:
        self._gathered.append(update)

    def _gradient(self) -> Update:
        """Return this rank's part of the gradient of the mean of the ranks' losses."""
        if self._reduced is None or self._gathered:
            none = np.empty(0, np.int64), np.empty((0, self.dim), self._spec.dtype)
            parts, self._gathered = self._gathered or [Update(*none, np.empty(0, np.int32))], []
            new = self._mode.reduce(parts[0] if len(parts) == 1 else summed(parts))
            if self._mode.group.size > 1:
                np.divide(new.values, self._mode.group.size, out=new.values)
            self._reduced = new if self._reduced is None else summed([self._reduced, new])
        return self._reduced

    def _squared_norm(self) -> float:
        flat = torch.from_numpy(self._gradient().values).flatten()
        own = float(torch.dot(flat, flat))
        return own if self._mode.whole else sum(results_of(lambda: own, self._mode.group))

    def _scale(self, factor: float) -> None:
        torch.from_numpy(self._gradient().values).mul_(factor)

    def _step(self) -> None:
        update = self._gradient()
        self._zero_grad()
        self._mode.apply(update, float(self.lr))

    def _zero_grad(self) -> None:
        self._gathered, self._reduced = [], None

    def _flush(self) -> None:
        with failing_together(self._mode.group):
            self._mode.flush()

    def _description(self) -> dict[str, Any]:
        return {"dim": self.dim, "dtype": self._spec.dtype, "optimizer": self._spec.optimizer_name}

    def _snapshot(self, group: Group, since: int | None) -> Contents:
        if isinstance(self._store, RemoteRows):
            return self._store.snapshot(since, self._store.shards[group.rank :: group.size])
        return self._store.snapshot(since) if group.rank == 0 else Contents(0, iter(()), 0)

    def _reset(self, clock: int, group: Group) -> bool:
        self._zero_grad()
        self._flush()
        with failing_together(group):
            if group.rank == 0 or self._is_local:
                self._store.reset(clock)
        if isinstance(self._store, RemoteRows):
            self._store.join()
        return isinstance(self._store, RemoteRows)

    def _restore(self, page: Page) -> None:
        wanted = ("id", "last_step", "count", *self._spec.columns())
        self._store.restore(
            {
                name: values.astype(self._spec.dtype, copy=False) if values.ndim == 2 else values
                for name, values in page.items()
                if name in wanted
            }
        )
