"""Parameters sharded over `fsdp`: a block's are whole only while it runs, forward or backward.

They stay plain tensors, of any dtype and shape, which is more than FSDP2 takes in one block.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shoal.distributed import Group, chunk, map_tensors, transport
from shoal.parallel._placement import Placement
from shoal.parallel._wrapping import Forward, swap_parameters


def _saved_tensors_are_hooked() -> bool:
    """Hooks do not nest, so ours would undo a recomputation's. Torch has no public way to ask."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class _Cut:
    """How one parameter lies in a row of a (ranks, elements) message."""

    def __init__(self, placement: Placement, group: Group) -> None:
        self.dim, self.shape = placement.dims["fsdp"], placement.without("fsdp").local_shape()
        self.parts = [chunk(self.shape[self.dim], group, rank) for rank in range(group.size)]
        self.size = math.prod(self._shape_of(0))

    def _shape_of(self, rank: int) -> list[int]:
        part = self.parts[rank]
        return [*self.shape[: self.dim], part.stop - part.start, *self.shape[self.dim + 1 :]]

    def view(self, row: Tensor, rank: int) -> Tensor:
        return row[: math.prod(shape := self._shape_of(rank))].view(shape)


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    places: dict[torch.dtype, list[int]] = {}
    for place, tensor in enumerate(tensors):
        places.setdefault(tensor.dtype, []).append(place)
    return list(places.values())


def _gather(shards: Sequence[Tensor], cuts: Sequence[_Cut], group: Group) -> list[Tensor]:
    wholes = list(shards)
    for places in _by_dtype(shards):
        sizes = [cuts[place].size for place in places]
        mine = shards[places[0]].new_empty(sum(sizes))
        for place, room in zip(places, mine.split(sizes), strict=True):
            cuts[place].view(room, group.rank).copy_(shards[place].detach())
        for place, rows in zip(
            places, transport.all_gather(mine, group).split(sizes, 1), strict=True
        ):
            cut = cuts[place]
            wholes[place] = torch.cat([cut.view(row, r) for r, row in enumerate(rows)], cut.dim)
    return wholes


def _scatter(
    grads: Sequence[Tensor | None], shards: Sequence[Tensor], cuts: Sequence[_Cut], group: Group
) -> list[Tensor | None]:
    """Each shard's gradient, summed over the group; None if no rank has one."""
    sums: list[Tensor | None] = [None] * len(shards)
    for alike in _by_dtype(shards):
        if not (places := [place for place in alike if shards[place].requires_grad]):
            continue
        sizes = [*(cuts[place].size for place in places), len(places)]
        message = shards[places[0]].new_zeros(group.size, sum(sizes))
        *rooms, used = message.split(sizes, 1)
        for number, (place, rows) in enumerate(zip(places, rooms, strict=True)):
            if (grad := grads[place]) is not None:
                used[:, number], cut = 1, cuts[place]
                for rank, part in enumerate(cut.parts):
                    cut.view(rows[rank], rank).copy_(
                        grad.narrow(cut.dim, part.start, part.stop - part.start)
                    )
        *rooms, used = transport.reduce_scatter(message, "sum", group).split(sizes)
        for number, (place, room) in enumerate(zip(places, rooms, strict=True)):
            if grads[place] is not None or used[number] != 0:
                sums[place] = cuts[place].view(room, group.rank)
    return sums


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cuts: Sequence[_Cut], group: Group, *shards: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.cuts, ctx.group, ctx.shards = cuts, group, shards
        wholes = _gather(shards, cuts, group)
        ctx.mark_non_differentiable(
            *(w for w, s in zip(wholes, shards, strict=True) if not s.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_scatter(grads, ctx.shards, ctx.cuts, ctx.group)


class _Saved:
    """Stands in for one forward pass's whole parameters, wherever autograd would keep them."""

    def __init__(self, wholes: Sequence[Tensor]) -> None:
        self._places = {(w.untyped_storage().data_ptr(), w.dtype): p for p, w in enumerate(wholes)}
        self.wholes: Sequence[Tensor] = ()

    def pack(self, tensor: Tensor) -> tuple[Any, ...]:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_conj()
        key = plain and tensor.numel() and (tensor.untyped_storage().data_ptr(), tensor.dtype)
        if key not in self._places:
            return tensor.detach(), tensor._version
        return self._places[key], (tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(self, packed: tuple[Any, ...]) -> Tensor:
        if isinstance(packed[0], int):
            return self.wholes[packed[0]].as_strided(*packed[1])
        if packed[0]._version != packed[1]:  # Autograd leaves its own check out under hooks.
            raise RuntimeError("a tensor that backward needs was modified by an inplace operation")
        return packed[0]


class _Unit(Forward):
    def __init__(
        self, module: nn.Module, cuts: dict[Tensor, _Cut], group: Group, frees: bool
    ) -> None:
        super().__init__(module)
        self._shards, self._cuts = list(cuts), list(cuts.values())
        self._group, self._frees = group, frees
        places = {shard: place for place, shard in enumerate(cuts)}
        self._slots = {
            (owner, name): places[parameter]
            for owner in module.modules()
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
            if parameter in places
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wholes = _Gathered.apply(self._cuts, self._group, *self._shards)
        with swap_parameters({slot: wholes[place] for slot, place in self._slots.items()}):
            if not (self._frees and torch.is_grad_enabled()) or _saved_tensors_are_hooked():
                return self.inner(*args, **kwargs)
            saved = _Saved(wholes)
            with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
                out = self.inner(*args, **kwargs)
        results: list[Tensor] = []
        map_tensors(out, results.append)
        if results := [tensor for tensor in results if tensor.grad_fn is not None]:
            self._gather_before_backward(results, weakref.ref(saved))
        else:  # The output is an object that we cannot look into.
            saved.wholes = wholes
        return out

    def _gather_before_backward(self, results: list[Tensor], saved: "weakref.ref[_Saved]") -> None:
        """At a moment that is the same on every rank, whichever parameters it used."""

        def gather(_: object) -> None:
            wholes = _gather(self._shards, self._cuts, self._group)
            if (waiting := saved()) is not None:
                waiting.wholes = wholes

        torch.autograd.graph.register_multi_grad_hook(results, gather, mode="any")


def shard_state(
    model: nn.Module, blocks: Sequence[nn.Module], where: dict[Tensor, Placement], group: Group
) -> None:
    """Parameters outside the blocks, or shared between them, are whole for the whole pass."""
    homes: dict[Tensor, nn.Module] = {}

    def visit(module: nn.Module, home: nn.Module) -> None:
        home = module if module in blocks else home
        for parameter in module.parameters(recurse=False):
            if homes.setdefault(parameter, home) is not home:
                homes[parameter] = model
        for child in module.children():
            visit(child, home)

    visit(model, model)
    units: dict[nn.Module, dict[Tensor, _Cut]] = {}
    for parameter, home in homes.items():
        if where[parameter].here and "fsdp" in where[parameter].dims:
            units.setdefault(home, {})[parameter] = _Cut(where[parameter], group)
    for module, cuts in units.items():
        _Unit(module, cuts, group, frees=module is not model)
