"""Shard regions: the part of a tensor that each rank holds, and the exchange that moves them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Size, Tensor

from shoal.distributed import transport
from shoal.distributed.collectives import linked
from shoal.distributed.group import Group

Region = tuple[range, ...]
Item = TypeVar("Item")


def with_item(items: Sequence[Item], place: int, item: Item) -> tuple[Item, ...]:
    return (*items[:place], item, *items[place + 1 :])


def cut_along(shape: Sequence[int], dim: int, group: Group, unit: int = 1) -> list[Region]:
    """Return each rank's region when only `dim` is split, at multiples of `unit`."""
    parts = (chunk(shape[dim] // unit, group, rank) for rank in range(group.size))
    whole = tuple(map(range, shape))
    return [with_item(whole, dim, range(part.start * unit, part.stop * unit)) for part in parts]


def _overlap(tensor: Tensor, own: Region, other: Region) -> Tensor:
    """Return the part of `tensor`, which fills the region `own`, that is also in `other`."""
    ends = (
        (max(b.start - a.start, 0), max(b.stop - a.start, 0))
        for a, b in zip(own, other, strict=True)
    )
    return tensor[tuple(slice(*pair) for pair in ends)]


def _moved(
    local: Tensor, source: Sequence[Region], target: Sequence[Region], group: Group
) -> Tensor:
    mine, wanted = source[group.rank], target[group.rank]
    shape = Size(map(len, wanted))
    leaving = [_overlap(local.detach(), mine, region) for region in target]
    form = local.new_empty(()).expand(shape)
    send, receive = (
        [part.numel() * (rank != group.rank) for rank, part in enumerate(parts)]
        for parts in (leaving, [_overlap(form, wanted, region) for region in source])
    )
    message = local.new_empty(sum(send))
    for part, room in zip(leaving, message.split(send), strict=True):
        if len(room):
            room.view(part.shape).copy_(part)
    del room
    message = transport.all_to_all(message, send, receive, group)
    covered = sum(receive) + leaving[group.rank].numel() == shape.numel()
    out = local.new_empty(shape) if covered else local.new_zeros(shape)
    for rank, part in enumerate(message.split(receive)):
        if (room := _overlap(out, wanted, source[rank])).numel():
            room.copy_(leaving[rank] if rank == group.rank else part.view(room.shape))
    return out


@dataclass(frozen=True)
class Sharded:
    """This rank's region of a tensor of `shape`. The ranks' `regions` cover it without overlap."""

    local: Tensor
    shape: tuple[int, ...]
    regions: Sequence[Region]
    group: Group

    @classmethod
    def split(cls, local: Tensor, dim: int, size: int, group: Group, unit: int = 1) -> "Sharded":
        """Describe a tensor of which only `dim`, of `size`, is split."""
        shape = with_item(local.shape, dim, size)
        return cls(local, shape, cut_along(shape, dim, group, unit), group)

    @property
    def region(self) -> Region:
        return self.regions[self.group.rank]

    def is_whole_along(self, dim: int) -> bool:
        return all(len(region[dim]) == self.shape[dim] for region in self.regions)

    def to(self, regions: Sequence[Region], shape: tuple[int, ...]) -> "Sharded":
        """Move it into other regions. A `shape` that differs cuts it, or pads it with zeros."""
        if regions == self.regions:
            return self
        there = partial(_moved, source=self.regions, target=regions, group=self.group)
        back = partial(_moved, source=regions, target=self.regions, group=self.group)
        return Sharded(linked(self.local, there, back), shape, regions, self.group)

    def along(self, dim: int, size: int | None = None, unit: int = 1) -> "Sharded":
        """Split along `dim` alone, which is cut or padded to `size`."""
        shape = with_item(self.shape, dim, size or self.shape[dim])
        return self.to(cut_along(shape, dim, self.group, unit), shape)

    def holding(self, local: Tensor, dim: int) -> "Sharded":
        """Return it with new values, whose size along an unsplit `dim` may differ."""
        size = local.shape[dim]
        regions = [with_item(region, dim, range(size)) for region in self.regions]
        return Sharded(local, with_item(self.shape, dim, size), regions, self.group)


def chunk(size: int, group: Group, rank: int | None = None) -> slice:
    """Return a rank's part of `size` items, cut as `torch.chunk` does: the last may be short or
    empty.
    """
    each, rank = -(-size // group.size), group.rank if rank is None else rank
    return slice(min(rank * each, size), min((rank + 1) * each, size))


def joined(part: Tensor, dim: int, size: int, group: Group) -> Tensor:
    """Return the group's chunks of a dimension of `size`, as one new tensor. It has no gradient."""
    padded = transport.dense(part.movedim(dim, 0))
    if missing := chunk(size, group, 0).stop - len(padded):
        padded = torch.cat([padded, padded.new_zeros(missing, *padded.shape[1:])])
    return transport.all_gather(padded, group).flatten(0, 1)[:size].movedim(0, dim).contiguous()
