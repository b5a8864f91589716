"""Collectives on contiguous tensors of any dtype: no checks, no gradients.

Backends read raw memory and know few dtypes. So data moves as bytes, and is reduced in a dtype
that they can add.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.distributed.group import Group
from shoal.distributed.transport import functional
from shoal.distributed.transport.process_groups import Backend
from shoal.distributed.transport.shared_memory import Channel, channel_for
from shoal.distributed.watchdog import waited

_SIGN_BIT = -(2**63)


def dense(tensor: Tensor) -> Tensor:
    """Return the tensor's values laid out plainly in memory: its own memory if they already are."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _flat(tensor: Tensor) -> Tensor:
    # A contiguous tensor may still carry odd strides on dimensions of size 0 or 1.
    return tensor.as_strided((tensor.numel(),), (1,))


def as_bytes(tensor: Tensor) -> Tensor:
    return _flat(tensor).view(torch.uint8)


def shared_channel(tensor: Tensor, group: Group) -> Channel | None:
    """Return the way through shared memory, if the tensor is on the CPU and the ranks on one
    machine.
    """
    shares = group.size > 1 and not torch.compiler.is_compiling()
    return waited(channel_for, tensor, group) if shares else None


def _way(tensor: Tensor, group: Group) -> Channel | Backend:
    return shared_channel(tensor, group) or Backend(group)


def broadcast(tensor: Tensor, source: int, group: Group) -> None:
    if group.size > 1 and tensor.numel():
        waited(dist.broadcast, as_bytes(tensor), group.ranks[source], group._handle)


def all_gather(tensor: Tensor, group: Group, out: Tensor | None = None) -> Tensor:
    """Gather into (group.size, *tensor.shape), or into as many elements of `out`."""
    if torch.compiler.is_compiling() and out is None and group.size > 1:
        return functional.all_gather(tensor, group)
    out = tensor.new_empty(group.size, *tensor.shape) if out is None else out
    if group.size == 1 or not tensor.numel():
        return out.copy_(tensor)
    waited(_way(tensor, group).all_gather, as_bytes(out), as_bytes(tensor))
    return out


def all_to_all(tensor: Tensor, send: Sequence[int], receive: Sequence[int], group: Group) -> Tensor:
    if group.size == 1:
        return tensor.clone()
    out = tensor.new_empty(sum(receive), *tensor.shape[1:])
    row = tensor.shape[1:].numel() * tensor.element_size()
    sizes = ([count * row for count in counts] for counts in (send, receive))
    waited(_way(tensor, group).all_to_all, as_bytes(out), as_bytes(tensor), *sizes)
    return out


def start_all_to_all(
    tensor: Tensor, send: Sequence[int], receive: Sequence[int], group: Group
) -> Tensor:
    """Start an exchange of real numbers. The result may be read only after `wait`."""
    if shared_channel(tensor, group):  # The cores do the work, so nothing can overlap it.
        return all_to_all(tensor, send, receive, group)
    return functional.start_all_to_all(tensor, send, receive, group)


def _widen(tensor: Tensor, op: str) -> Tensor:
    """Return real numbers that a backend can reduce.

    Short floats are added in fp32 and rounded once.
    """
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


def all_reduce(tensor: Tensor, op: str, group: Group) -> Tensor:
    """Return the reduced values. `tensor` may be overwritten, and may be what comes back."""
    if group.size == 1 or not tensor.numel():
        return tensor
    wide = _widen(tensor, op)
    if torch.compiler.is_compiling():
        wide = functional.all_reduce(wide, op, group)
    else:
        waited(_way(tensor, group).all_reduce, _flat(wide), op)
    return _narrow(wide, op, tensor.dtype, group)


def sum_activations(tensor: Tensor, group: Group) -> Tensor:
    """Sum over the group. A backend gets half precision as it is, which halves the traffic."""
    if tensor.dtype not in (torch.bfloat16, torch.float16) or shared_channel(tensor, group):
        return all_reduce(tensor, "sum", group)
    if torch.compiler.is_compiling():
        return functional.all_reduce(tensor, "sum", group)
    waited(Backend(group).all_reduce, _flat(tensor), "sum")
    return tensor


def reduce_scatter(parts: Tensor, op: str, group: Group, out: Tensor | None = None) -> Tensor:
    """Return the reduction of every rank's parts[group.rank], for parts (group.size, ...)."""
    if group.size == 1 or not parts.numel():
        return parts[0].clone()
    wide = _widen(parts, op)
    room = out if out is not None and wide is parts else wide.new_empty(wide.shape[1:])
    waited(_way(parts, group).reduce_scatter, _flat(room), _flat(wide), op)
    result = _narrow(room, op, parts.dtype, group)
    return result if out is None or result is out else out.copy_(result)


@dataclass
class ForFSDP:
    """Takes FSDP2's collectives on the CPU through shared memory, and with the watchdog."""

    group: Group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, op: Any = None, **_: Any
    ) -> None:
        if op is None:
            all_gather(input_tensor, self.group, output_tensor)
        else:
            parts = input_tensor.view(self.group.size, -1)
            reduce_scatter(parts, "sum", self.group, output_tensor)
