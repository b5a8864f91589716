"""Refuses programs that a split would change without a word.

Most checks cost a sum over the weights or a message for each block, so they run only in a model's
first steps, and in all of `shoal verify`.
"""

import warnings
import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal.compat import version_of
from shoal.devices import without_autocast
from shoal.distributed import TOKEN_AXES, Group, Mesh, gather_json, local, placement_of, transport
from shoal.errors import ShoalError
from shoal.parallel.placement import placements, saved_buffers

FIRST_STEPS = 2
_SAME_BLOCKS = "under fsdp all ranks must run the same blocks in the same order"
_CURE = "run every block on every rank, or use dp."
_REPLACED = "_shoal_replaced"
_checked_optimizers: "WeakSet[optim.Optimizer]" = WeakSet()


@torch.no_grad()
def _sums(tensors: Collection[Tensor]) -> list[float]:
    """Return each one's sum. A change through `.data` leaves no trace but in the values."""
    real = [torch.view_as_real(t) if t.is_complex() else t for t in map(local, tensors)]
    if not real:
        return []
    with without_autocast(real[0].device):
        sums = [t.sum() if t.is_floating_point() else t.new_zeros(()).float() for t in real]
        return torch.stack(sums).nan_to_num().tolist()


def _states(tensors: Collection[Tensor]) -> list[tuple[int, int, float]]:
    pairs = zip(map(local, tensors), _sums(tensors), strict=True)
    return [(tensor.data_ptr(), version_of(tensor), total) for tensor, total in pairs]


class Checks:
    """A gathered weight is a copy, and a shard cannot see the rest, so forward may change neither.

    A change to a replica is sound if all replicas make the same one.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, steps: float) -> None:
        self._model, self._mesh, self.steps = model, mesh, steps
        self._evaluations, self._is_on, self._route = 0, False, 0
        self._peers = mesh._group(TOKEN_AXES if mesh._layout.fsdp > 1 else (), "host")
        self._before: dict[Tensor, object] = {}
        self._changed: set[Tensor] = set()
        self.names: dict[Tensor, str] = {}

    def begin_forward(self, weights: Mapping[Tensor, Tensor]) -> None:
        self._evaluations += not torch.is_grad_enabled()
        self._is_on = self.steps > 0 and (torch.is_grad_enabled() or self._evaluations == 1)
        self.note(weights.keys(), weights.values())

    def note(self, parameters: Collection[Tensor], weights: Collection[Tensor]) -> None:
        """Remember the `weights` that forward is about to use for these parameters."""
        if self._is_on:
            self._before.update(zip(parameters, _states(weights), strict=True))

    def compare(self, parameters: Collection[Tensor], weights: Collection[Tensor]) -> None:
        if self._is_on:
            states = zip(parameters, _states(weights), strict=True)
            self._changed |= {p for p, state in states if self._before.pop(p, state) != state}

    def end_forward(self, weights: Mapping[Tensor, Tensor]) -> None:
        self.reach("the end of a forward pass")
        self.compare(weights.keys(), weights.values())
        if split := {self.names[p]: dims for p in self._changed if (dims := placement_of(p).dims)}:
            self._changed.clear()
            raise ShoalError(
                f"the forward pass changes {min(split)}, which {' and '.join(split[min(split)])} "
                "split; make that change after the optimizer's step, or use dp."
            )

    def reach(self, place: str) -> None:
        """Note where a pass is. FSDP2 would join one block's shard to another rank's of another."""
        self._route = zlib.crc32(place.encode(), self._route)
        places = gather_json(place, self._peers) if self._is_on else []
        if others := [rank for rank, other in enumerate(places) if other != places[0]]:
            raise ShoalError(
                f"{_SAME_BLOCKS}, but rank {self._peers.ranks[0]} is at {places[0]} and rank "
                f"{self._peers.ranks[others[0]]} at {places[others[0]]}; {_CURE}"
            )

    def on_all_ranks(self, flags: Sequence[bool], group: Group) -> list[int]:
        """Return which flags all ranks have set. The same message compares their passes' routes."""
        mine, self._route = [*flags, self._route, -self._route], 0
        least = transport.all_reduce(torch.tensor(mine, device=group._device), "min", group)
        *found, lowest, negated_highest = least.tolist()
        if lowest != -negated_highest:
            raise ShoalError(f"{_SAME_BLOCKS}, and in this step they did not; {_CURE}")
        return found

    def forget(self) -> None:
        self._route, self._before, self._changed = 0, {}, set()

    def end_step(self) -> None:
        """Compare the replicas, which all reach the end of a step together."""
        self.steps -= 1
        if self.steps < 0 or self._mesh.data_size == 1:
            return
        where, changed, self._changed = placements(self._model), self._changed, set()
        buffers = {n: b for n, b in saved_buffers(self._model).items() if not where[b].dims}
        tensors = {self.names[parameter]: parameter for parameter in changed} | buffers
        sums = dict(zip(tensors, _sums(tensors.values()), strict=True))
        everyones = gather_json(sums, self._mesh._data)
        for name in sorted({name for sums in everyones for name in sums}):
            if any(sums.get(name) != everyones[0].get(name) for sums in everyones):
                problem = f"the forward pass changes {name} by each rank's own samples"
                if name not in buffers:
                    raise ShoalError(f"{problem}; make that change after the optimizer's step.")
                warnings.warn(f"{problem}, so it depends on the layout.", stacklevel=1)


def retire(parameter: Tensor, name: str, is_sharded: bool) -> None:
    """Refuse later uses of a parameter that the model has replaced by a DTensor."""
    setattr(parameter, _REPLACED, name)
    _watch_optimizers()

    def refuse(_: Tensor) -> None:
        raise ShoalError(
            f"the model uses {name} through a reference from before the split, which fsdp does "
            "not train; read it from its module each time."
        )

    if is_sharded and parameter.requires_grad:
        parameter.register_hook(refuse)


@cache
def _watch_optimizers() -> None:
    def check(optimizer: optim.Optimizer, *_: Any) -> None:
        for group in () if optimizer in _checked_optimizers else optimizer.param_groups:
            if names := [vars(p)[_REPLACED] for p in group["params"] if _REPLACED in vars(p)]:
                raise ShoalError(
                    f"the optimizer holds the {names[0]} that distribute has replaced; make the "
                    "optimizer after distribute."
                )
        _checked_optimizers.add(optimizer)

    register_optimizer_step_pre_hook(check)
