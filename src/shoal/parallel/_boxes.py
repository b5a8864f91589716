"""A tensor that lies in boxes over a group, and the all-to-all that cuts it into other boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from torch import Size, Tensor

from shoal.parallel import _transport as transport
from shoal.parallel._collectives import linked
from shoal.parallel._group import Group
from shoal.parallel._placement import chunk

Box = tuple[range, ...]
Item = TypeVar("Item")


def with_item(items: Sequence[Item], place: int, item: Item) -> tuple[Item, ...]:
    return (*items[:place], item, *items[place + 1 :])


def cut_along(shape: Sequence[int], dim: int, group: Group, unit: int = 1) -> list[Box]:
    """Each rank's box when only `dim` is split, at multiples of `unit`."""
    parts = (chunk(shape[dim] // unit, group, rank) for rank in range(group.size))
    whole = tuple(map(range, shape))
    return [with_item(whole, dim, range(part.start * unit, part.stop * unit)) for part in parts]


def _overlap(tensor: Tensor, own: Box, other: Box) -> Tensor:
    """The part of `tensor`, which fills the box `own`, that is also in `other`."""
    ends = (
        (max(b.start - a.start, 0), max(b.stop - a.start, 0))
        for a, b in zip(own, other, strict=True)
    )
    return tensor[tuple(slice(*pair) for pair in ends)]


def _moved(local: Tensor, source: Sequence[Box], target: Sequence[Box], group: Group) -> Tensor:
    mine, wanted = source[group.rank], target[group.rank]
    shape = Size(map(len, wanted))
    leaving = [_overlap(local.detach(), mine, box) for box in target]
    outline = local.new_empty(()).expand(shape)
    send, receive = (
        [part.numel() * (rank != group.rank) for rank, part in enumerate(parts)]
        for parts in (leaving, [_overlap(outline, wanted, box) for box in source])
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
class Boxed:
    """This rank's box of a tensor of `shape`. The ranks' `boxes` cover it without overlap."""

    local: Tensor
    shape: tuple[int, ...]
    boxes: Sequence[Box]
    group: Group

    @classmethod
    def split(cls, local: Tensor, dim: int, size: int, group: Group, unit: int = 1) -> "Boxed":
        """For a tensor of which only `dim`, of `size`, is split."""
        shape = with_item(local.shape, dim, size)
        return cls(local, shape, cut_along(shape, dim, group, unit), group)

    @property
    def box(self) -> Box:
        return self.boxes[self.group.rank]

    def is_whole_along(self, dim: int) -> bool:
        return all(len(box[dim]) == self.shape[dim] for box in self.boxes)

    def to(self, boxes: Sequence[Box], shape: tuple[int, ...]) -> "Boxed":
        """In other boxes. A `shape` that differs cuts it, or pads it with zeros."""
        if boxes == self.boxes:
            return self
        there = partial(_moved, source=self.boxes, target=boxes, group=self.group)
        back = partial(_moved, source=boxes, target=self.boxes, group=self.group)
        return Boxed(linked(self.local, there, back), shape, boxes, self.group)

    def along(self, dim: int, size: int | None = None, unit: int = 1) -> "Boxed":
        """Split along `dim` alone, which is cut or padded to `size`."""
        shape = with_item(self.shape, dim, size or self.shape[dim])
        return self.to(cut_along(shape, dim, self.group, unit), shape)

    def holding(self, local: Tensor, dim: int) -> "Boxed":
        """With new values, which may have another size along `dim` if that is not split."""
        size = local.shape[dim]
        boxes = [with_item(box, dim, range(size)) for box in self.boxes]
        return Boxed(local, with_item(self.shape, dim, size), boxes, self.group)
