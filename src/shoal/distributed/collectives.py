"""Collectives for any dtype and memory layout, with gradients.

Each takes a `group` from `Mesh.group`, by default all processes. With `check`, ranks first compare
their arguments, and all raise if they differ; a hot loop whose ranks cannot differ turns it off.
Gradients are those of the sum of all ranks' losses, so every rank must run the backward pass.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from shoal.compat import base_of
from shoal.distributed import transport
from shoal.distributed.agreement import describe, gather_integers, gather_json, require_agreement
from shoal.distributed.group import Group, everyone
from shoal.distributed.transport import dense
from shoal.errors import ShoalError, _suggest

Operation = Literal["sum", "mean", "max", "min"]
Payload = TypeVar("Payload", bound=Tensor | nn.Module)
_Map = Callable[[Tensor], Tensor]

_COALESCED_BYTES = 32 << 20


class _Linked(torch.autograd.Function):
    """A collective, with the one that carries its gradient back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, run: _Map, adjoint: _Map) -> Tensor:
        ctx.adjoint = adjoint
        result = run(tensor)
        if result is tensor:
            ctx.mark_dirty(tensor)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None


def _tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def linked(tensor: Tensor, run: _Map, adjoint: _Map) -> Tensor:
    """Return `run(tensor)` through a custom autograd function, whose backward is `adjoint`."""
    if not _tracked(tensor):
        return run(tensor)
    # Autograd forbids changing a view that a Function returns; the detached alias is not one.
    return _Linked.apply(tensor, lambda x: run(x).detach(), adjoint)


def _anew(tensor: Tensor, run: _Map, adjoint: _Map) -> Tensor:
    return linked(tensor, lambda x: run(dense(x)), adjoint)


def _write(tensor: Tensor, values: Tensor) -> Tensor:
    """Make `tensor` hold `values`, which may be its own memory, changed behind autograd's back."""
    if values.data_ptr() == tensor.data_ptr():
        torch.autograd.graph.increment_version(tensor)
    else:
        tensor.detach().copy_(values)
    return tensor


def _in_place(tensor: Tensor, run: _Map, adjoint: _Map) -> Tensor:
    if not _tracked(tensor):
        return _write(tensor, run(dense(tensor)))
    if base_of(tensor).is_leaf:
        result = _Linked.apply(tensor, lambda x: run(dense(x).clone()).detach(), adjoint)
        tensor.detach().copy_(result.detach())
        return result
    return _Linked.apply(tensor, lambda x: _write(x, run(dense(x))), adjoint)


def _require_plain(operation: str, *tensors: Tensor) -> None:
    if any(hasattr(tensor, "device_mesh") for tensor in tensors):
        raise ShoalError(
            f"{operation} takes plain tensors, and got a DTensor, such as a split model's "
            "parameter or gradient; pass shoal.whole(tensor), or tensor.to_local()."
        )


def _check_operation(op: str, tensor: Tensor) -> None:
    if op not in transport.OPERATIONS:
        raise ShoalError(f"op={op!r} is unknown; {_suggest(str(op), transport.OPERATIONS)}")
    if op in ("max", "min") and tensor.is_complex():
        raise ShoalError(f"op={op!r} has no meaning for complex numbers; reduce their abs().")
    if op == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
        raise ShoalError(f"op='mean' does not fit in {tensor.dtype}; convert it to a float first.")


def broadcast(
    value: Payload, src: int = 0, group: Group | None = None, *, check: bool = True
) -> Payload:
    """Overwrite a tensor, or a module's parameters and buffers, with those of the group's `src`.

    Returns `value`; for a leaf that requires a gradient, an equal tensor that carries it.
    """
    group = group or everyone()
    named = [("", value)] if isinstance(value, Tensor) else named_tensors(value)
    _require_plain("broadcast", *(tensor for _, tensor in named))
    if check:
        holdings = [f"{name} {describe(tensor)}".strip() for name, tensor in named]
        require_agreement("broadcast", group, [f"src={src}", *holdings])
    if not 0 <= src < group.size:
        raise ShoalError(
            f"broadcast from src={src} is outside the group; use 0 to {group.size - 1}."
        )
    if not isinstance(value, Tensor):
        broadcast_coalesced((tensor for _, tensor in named), src, group)
        return value

    def run(values: Tensor) -> Tensor:
        transport.broadcast(values, src, group)
        return values

    def adjoint(grad: Tensor) -> Tensor:
        total = all_reduce(grad.clone(), group=group, check=False)
        return total if group.rank == src else total * 0

    if group.rank == src and not _tracked(value):
        run(dense(value))  # The source is only read, so it may be an expanded view.
        return value
    return _in_place(value, run, adjoint)  # type: ignore[return-value]


def named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return parameters and buffers, tied ones once."""
    return [*module.named_parameters(), *module.named_buffers()]


@torch.no_grad()
def broadcast_coalesced(tensors: Iterable[Tensor], src: int, group: Group) -> None:
    """Broadcast in place, many small tensors to a message."""
    if group.size == 1:
        return
    for batch in batches_by_kind(tensors, _COALESCED_BYTES):
        flat = torch.cat([dense(tensor).flatten() for tensor in batch])
        transport.broadcast(flat, src, group)
        if group.rank != src:
            for tensor, values in zip(batch, flat.split([t.numel() for t in batch]), strict=True):
                tensor.copy_(values.view(tensor.shape))


def batches_by_kind(tensors: Iterable[Tensor], limit: int) -> list[list[Tensor]]:
    """Return runs of one dtype and kind of device, each closed once it holds `limit` bytes."""
    batches: list[list[Tensor]] = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device.type
        batch, size = filling.get(kind, ([], limit))
        if size >= limit:
            batch, size = [], 0
            batches.append(batch)
        batch.append(tensor)
        filling[kind] = batch, size + tensor.nbytes
    return batches


def all_reduce(
    tensor: Tensor, op: Operation = "sum", group: Group | None = None, *, check: bool = True
) -> Tensor:
    """Overwrite `tensor` with its reduction over the group.

    Returns `tensor`; for a leaf that requires a gradient, an equal tensor that carries it.
    """
    group = group or everyone()
    _require_plain("all_reduce", tensor)
    if check:
        require_agreement("all_reduce", group, [f"op={op!r}", describe(tensor)])
    _check_operation(op, tensor)
    run = partial(transport.all_reduce, op=op, group=group)
    share = _gradient_share(tensor, op, group)
    return _in_place(
        tensor, run, lambda grad: all_reduce(grad.clone(), group=group, check=False) * share
    )


def _gradient_share(tensor: Tensor, op: Operation, group: Group) -> Tensor | float:
    """Return this rank's share of a reduction's gradient. Ties for an extreme share evenly."""
    if op in ("sum", "mean") or not _tracked(tensor):
        return 1 / group.size if op == "mean" else 1.0
    mine = dense(tensor)
    holds = (mine == transport.all_reduce(mine.clone(), op, group)).to(mine.dtype)
    return holds / transport.all_reduce(holds.clone(), "sum", group)


def _check_dim(operation: str, tensor: Tensor, dim: int) -> int:
    if not -tensor.dim() <= dim < tensor.dim():
        raise ShoalError(f"{operation} cannot use dim={dim} of {describe(tensor)}; it has no such.")
    return dim % tensor.dim()


def all_gather(
    tensor: Tensor, dim: int = 0, group: Group | None = None, *, check: bool = True
) -> Tensor:
    """Return the ranks' tensors joined along `dim`, in rank order. Scalars join into a vector."""
    group = group or everyone()
    _require_plain("all_gather", tensor)
    if check:
        require_agreement("all_gather", group, [f"dim={dim}", describe(tensor)])
    tensor = tensor if tensor.dim() else tensor[None]
    dim = _check_dim("all_gather", tensor, dim)
    return _anew(
        tensor,
        lambda x: transport.all_gather(x, group).movedim(0, dim).flatten(dim, dim + 1),
        partial(reduce_scatter, dim=dim, group=group, check=False),
    )


def reduce_scatter(
    tensor: Tensor,
    op: Operation = "sum",
    dim: int = 0,
    group: Group | None = None,
    *,
    check: bool = True,
) -> Tensor:
    """Return this rank's equal part, along `dim`, of the reduction over the group."""
    group = group or everyone()
    _require_plain("reduce_scatter", tensor)
    if check:
        require_agreement("reduce_scatter", group, [f"op={op!r}, dim={dim}", describe(tensor)])
    _check_operation(op, tensor)
    dim = _check_dim("reduce_scatter", tensor, dim)
    part, rest = divmod(tensor.shape[dim], group.size)
    if rest:
        raise ShoalError(
            f"reduce_scatter cannot split dim={dim} of {describe(tensor)} among {group.size} "
            f"ranks; pad it to a multiple of {group.size}."
        )
    share = _gradient_share(tensor, op, group)

    def run(values: Tensor) -> Tensor:
        parts = values.unflatten(dim, (group.size, part)).movedim(dim, 0).contiguous()
        return transport.reduce_scatter(parts, op, group)

    return _anew(tensor, run, lambda grad: all_gather(grad, dim, group, check=False) * share)


def all_to_all(
    tensor: Tensor,
    send: Sequence[int] | None = None,
    receive: Sequence[int] | None = None,
    group: Group | None = None,
    *,
    check: bool = True,
) -> Tensor:
    """Send the first send[0] rows to rank 0, the next send[1] to rank 1, and so on.

    Returns the rows that came, in rank order. `send` defaults to equal parts. `receive`, the
    number of rows due from each rank, saves a round trip if it is known.
    """
    group = group or everyone()
    _require_plain("all_to_all", tensor)
    if check:
        require_agreement("all_to_all", group, [describe(tensor, first_dim=1)])
    _check_dim("all_to_all", tensor, 0)
    sent = [len(tensor) // group.size] * group.size if send is None else list(map(int, send))
    due = None if receive is None else list(map(int, receive))
    if check:
        due = _checked_counts(gather_json([len(tensor), sent, due], group), group)
    elif due is None:
        due = [counts[group.rank] for counts in gather_integers(sent, group)]
    return _anew(
        tensor,
        partial(transport.all_to_all, send=sent, receive=due, group=group),
        partial(all_to_all, send=due, receive=sent, group=group, check=False),
    )


def _checked_counts(plans: list[Any], group: Group) -> list[int]:
    """Return the rows due to this rank, from every rank's (rows, send, receive)."""
    for rank, (rows, send, _) in zip(group.ranks, plans, strict=True):
        if len(send) != group.size or min(send) < 0 or sum(send) != rows:
            raise ShoalError(
                f"all_to_all on rank {rank} has {rows} rows and send={send}; "
                f"give {group.size} counts that add up to {rows}."
            )
    due = [[send[place] for _, send, _ in plans] for place in range(group.size)]
    for rank, (_, _, receive), coming in zip(group.ranks, plans, due, strict=True):
        if receive not in (None, coming):
            raise ShoalError(
                f"all_to_all on rank {rank} has receive={receive}, but its peers send {coming}; "
                "correct it, or leave receive out."
            )
    return due[group.rank]
