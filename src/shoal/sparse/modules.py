"""Layers that look ids up in a table, and the step that trains their rows.

Shapes: N ids, B bags, D the table's dim.
"""

import warnings
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shoal.distributed import Mesh
from shoal.errors import ShoalError
from shoal.ops.numba import Array, array
from shoal.parallel import MeshAware
from shoal.row_parameters import TableUser, tables
from shoal.sparse.storage import Absent, Update, distinct, pool, unpool
from shoal.sparse.table import UNTRACEABLE, Table, id_array, require_untraced


class _Pool(torch.autograd.Function):
    """Backward hands the rows' gradients to the table. `anchor` only tells autograd to come."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, weights: Tensor, table: Table, ids: Array, bounds: Array,
        absent: Absent, counted: int,
    ) -> Tensor:  # fmt: skip
        found, places, counts = distinct(ids)
        if counted < len(ids):
            counts = np.bincount(places[:counted], minlength=len(found)).astype(np.int32)
        rows = table._mode.read(found, absent)
        ctx.save_for_backward(weights)
        ctx.lookup = table, found, places, counts, bounds, rows if weights.requires_grad else None
        return torch.from_numpy(pool(rows, places, bounds, array(weights), table._is_local))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, found, places, counts, bounds, rows = ctx.lookup
        incoming, weights, for_weights = array(grad), array(ctx.saved_tensors[0]), None
        if ctx.needs_input_grad[0]:
            table._gather(
                Update(found, unpool(incoming, places, bounds, weights, len(found)), counts)
            )
        if ctx.needs_input_grad[1]:
            each = incoming.repeat(np.diff(bounds), axis=0)
            for_weights = torch.from_numpy((each * rows[places]).sum(1))
        return None, for_weights, None, None, None, None, None


class _Lookup(TableUser, MeshAware):
    table: Table
    _like: Tensor

    def __init__(self, table: Table) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise ShoalError(f"{type(self).__name__} takes a table; give a shoal.sparse.Table.")
        self.table = table
        # Follows `to`, and so says where the rows are wanted, and in which dtype.
        like = torch.empty(0, dtype=table.dtype, device="cpu")
        self.register_buffer("_like", like, persistent=False)

    def _join(self, mesh: Mesh) -> None:
        self.table._join(mesh._data)

    def _skip_step(self) -> None:
        self.table._zero_grad()

    def _pooled(
        self, ids: Tensor, bounds: Array, weights: Tensor | None, counted: int | None = None
    ) -> Tensor:
        """Return the (B, D) sums of the weighted rows, for bags between `bounds` (B + 1,).

        Only the first `counted` ids occur, as admission and eviction count. By default all do.
        """
        if torch.compiler.is_compiling():  # As a decorator, it would add seconds to every import.
            return torch.compiler.disable(self._pooled)(ids, bounds, weights, counted)
        learns = self.training and torch.is_grad_enabled()
        absent = "create" if learns else "first" if self.training else "zeros"
        table, flat = self.table, id_array(ids)
        if weights is None:
            # torch.ones would wake threads, which then spin on the core that a server needs.
            weights = torch.from_numpy(np.ones(len(flat), table._spec.dtype))
        anchor = torch.empty(0, device="cpu", requires_grad=learns)
        lookup = table, flat, bounds, absent, len(flat) if counted is None else counted
        out = _Pool.apply(anchor, weights.to("cpu", table.dtype), *lookup)
        device = self._like.device if ids.is_cpu else ids.device
        return out.to(self._like.dtype).to(device, non_blocking=True)

    def __prepare_scriptable__(self) -> NoReturn:
        raise ShoalError(UNTRACEABLE)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:
            warnings.warn("state_dict() leaves tables out; shoal.save keeps them.", stacklevel=3)

    def extra_repr(self) -> str:
        return repr(self.table)


class Embedding(_Lookup):
    """Maps ids of any shape to (*shape, dim) rows. Several layers may share a table.

    In eval mode it leaves the table alone, and an id without a row reads as zeros. The id
    `padding_idx` always does: it gets no row and no gradient, and does not count as an occurrence.
    """

    def __init__(self, table: Table, padding_idx: int | None = None) -> None:
        super().__init__(table)
        self.padding_idx = padding_idx

    def forward(self, ids: Tensor) -> Tensor:
        require_untraced(ids)
        if self.padding_idx is None:
            rows = self._pooled(ids, np.arange(ids.numel() + 1), None)
        else:
            is_real = ids != self.padding_idx
            rows = self._pooled(ids[is_real], np.append(0, id_array(is_real).cumsum()), None)
        return rows.view(*ids.shape, self.table.dim)


class EmbeddingBag(_Lookup):
    """The "sum" or "mean" of each bag's rows. An empty bag gives zeros. See `Embedding`."""

    def __init__(self, table: Table, mode: Literal["sum", "mean"] = "mean") -> None:
        super().__init__(table)
        if mode not in ("sum", "mean"):
            raise ShoalError(f"mode={mode!r} is unknown; use sum or mean.")
        self.mode = mode

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Return (B, D) for ids (B, size), or for ids (N,) in bags that start at offsets (B,).

        Weights, shaped like the ids, multiply the rows; a mean still divides by the bag's size.
        """
        require_untraced(input)
        bounds, weights = _bounds(input, offsets), per_sample_weights
        if weights is not None and weights.shape != input.shape:
            raise ShoalError(f"per_sample_weights must have the ids' shape, {tuple(input.shape)}.")
        out = self._pooled(input, bounds, None if weights is None else weights.flatten())
        if self.mode == "sum":
            return out
        return out / torch.from_numpy(np.diff(bounds).clip(min=1))[:, None].to(out)


def _bounds(ids: Tensor, offsets: Tensor | None) -> Array:
    if ids.dim() == 2 and offsets is None:
        return np.arange(len(ids) + 1) * ids.shape[1]
    if ids.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise ShoalError("EmbeddingBag takes ids (bags, size), or ids (n,) with offsets (bags,).")
    bounds = np.append(id_array(offsets), len(ids))
    if bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any():
        raise ShoalError(f"offsets must rise from 0 to at most the number of ids, {len(ids)}.")
    return bounds


def step(model: nn.Module) -> None:
    """Apply the row gradients that backward has gathered, and forget them. Every rank calls it."""
    for table in tables(model).values():
        table._step()


def zero_grad(model: nn.Module) -> None:
    """Forget the gathered row gradients, to skip a step."""
    for table in tables(model).values():
        table._zero_grad()


def flush(model: nn.Module) -> None:
    """In async and geo mode, wait until the servers have every rank's steps."""
    for table in tables(model).values():
        table._flush()
