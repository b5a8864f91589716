"""Collectives on contiguous tensors of any dtype: no checks, no gradients.

Backends read raw memory and know few dtypes. So data moves as bytes, and is reduced in a dtype
that they can add.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.parallel._group import Group
from shoal.parallel._roll_call import waited
from shoal.parallel._shared_memory import Channel, channel_for

OPERATIONS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}
_COMBINATIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("sum", "mean"), torch.add),
    "max": torch.maximum,
    "min": torch.minimum,
}
_SIGN_BIT = -(2**63)


def dense(tensor: Tensor) -> Tensor:
    """The tensor's values laid out plainly in memory: its own memory if they already are."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def as_bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor may still carry odd strides on dimensions of size 0 or 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def shared_channel(tensor: Tensor, group: Group) -> Channel | None:
    """The way through shared memory, if the tensor is on the CPU and the ranks on one machine."""
    return waited(channel_for, tensor, group) if group.size > 1 else None


def broadcast(tensor: Tensor, source: int, group: Group) -> None:
    if group.size > 1 and tensor.numel():
        waited(dist.broadcast, as_bytes(tensor), group.ranks[source], group._handle)


def all_gather(tensor: Tensor, group: Group) -> Tensor:
    """(group.size, *tensor.shape)."""
    out = tensor.new_empty(group.size, *tensor.shape)
    if channel := shared_channel(tensor, group):
        rows = as_bytes(out).view(group.size, tensor.nbytes).unbind()
        rows[group.rank].copy_(as_bytes(tensor))
        waited(channel.exchange, [as_bytes(tensor)] * group.size, rows)
    elif group.size > 1 and tensor.numel():
        waited(
            dist.all_gather, list(as_bytes(out).chunk(group.size)), as_bytes(tensor), group._handle
        )
    else:
        out.copy_(tensor)
    return out


def all_to_all(tensor: Tensor, send: Sequence[int], receive: Sequence[int], group: Group) -> Tensor:
    if group.size == 1:
        return tensor.clone()
    out = tensor.new_empty(sum(receive), *tensor.shape[1:])
    row = tensor.shape[1:].numel() * tensor.element_size()
    sizes = [[count * row for count in counts] for counts in (receive, send)]
    if channel := shared_channel(tensor, group):
        rooms, parts = as_bytes(out).split(sizes[0]), as_bytes(tensor).split(sizes[1])
        rooms[group.rank].copy_(parts[group.rank])
        waited(channel.exchange, parts, rooms)
        return out
    waited(
        dist.all_to_all_single, as_bytes(out), as_bytes(tensor), sizes[0], sizes[1], group._handle
    )
    return out


def _widen(tensor: Tensor, op: str) -> Tensor:
    """Real numbers that a backend can reduce. Short floats are added in fp32 and rounded once."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.dtype == torch.uint64:
        # Sums wrap alike in both types; flipping the top bit makes their orders agree.
        return tensor.view(torch.int64) ^ (0 if op == "sum" else _SIGN_BIT)
    if not tensor.is_floating_point():
        return tensor if tensor.dtype == torch.int32 else tensor.to(torch.int64)
    tensor = tensor.float() if tensor.element_size() < 4 else tensor
    if op in ("max", "min"):
        # A backend's comparison keeps or loses NaN according to the rank that holds it.
        flags = tensor.isnan().to(tensor.dtype)
        return torch.stack([tensor, flags if op == "max" else -flags], dim=-1)
    return tensor


def _narrow(wide: Tensor, op: str, dtype: torch.dtype, group: Group) -> Tensor:
    if op == "mean":
        wide = wide.div_(group.size)
    if dtype.is_complex:
        return torch.view_as_complex(wide.to(dtype.to_real()))
    if dtype == torch.uint64:
        return (wide ^ (0 if op == "sum" else _SIGN_BIT)).view(dtype)
    if dtype.is_floating_point and op in ("max", "min"):
        wide = wide[..., 0].masked_fill(wide[..., 1] != 0, torch.nan)
    return wide.to(dtype)


def _reduce_through(channel: Channel, values: Tensor, op: str, group: Group) -> None:
    """In place. Each rank reduces one part, in a fixed order, and then gives it to the others."""
    flat, combine = values.as_strided((values.numel(),), (1,)), _COMBINATIONS[op]
    parts = [as_bytes(part) for part in flat.tensor_split(group.size)]
    own = [parts[group.rank]] * group.size

    def merge(room: Tensor, arrived: Tensor) -> None:
        combine(room.view(flat.dtype), arrived.view(flat.dtype), out=room.view(flat.dtype))

    waited(channel.exchange, parts, own, merge)
    waited(channel.exchange, own, parts)


def all_reduce(tensor: Tensor, op: str, group: Group) -> Tensor:
    """The reduced values. `tensor` may be overwritten, and may be what comes back."""
    if group.size == 1 or not tensor.numel():
        return tensor
    wide = _widen(tensor, op)
    if channel := shared_channel(tensor, group):
        _reduce_through(channel, wide, op, group)
    else:
        waited(dist.all_reduce, wide, OPERATIONS[op], group._handle)
    return _narrow(wide, op, tensor.dtype, group)


def reduce_scatter(parts: Tensor, op: str, group: Group) -> Tensor:
    """The reduction of every rank's parts[group.rank], for parts (group.size, ...)."""
    if group.size == 1 or not parts.numel():
        return parts[0].clone()
    wide = _widen(parts, op)
    if wide.is_cpu and op in ("sum", "mean"):
        # gloo would reduce everything everywhere, which is twice the traffic.
        each = [1] * group.size
        arrived = all_to_all(wide, each, each, group)
        return _narrow(arrived.sum(0, dtype=wide.dtype), op, parts.dtype, group)
    out = wide.new_empty(wide.shape[1:])
    waited(
        dist.reduce_scatter,
        out.view(-1),
        list(wide.view(group.size, -1)),
        OPERATIONS[op],
        group._handle,
    )
    return _narrow(out, op, parts.dtype, group)
