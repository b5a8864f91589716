"""`fsdp`: takes all of a model's FSDP2 units through its forward and backward passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from shoal.distributed import (
    TOKEN_AXES,
    Mesh,
    gather_json,
    transport,
)
from shoal.errors import ShoalError
from shoal.parallel.dtensors import local, set_local
from shoal.parallel.fsdp import Unit
from shoal.parallel.plan import Split
from shoal.parallel.units import DENSE_AXES, EXPERT_AXES
from shoal.parallel.weights import Weight


class Sharding:
    """All of a model's units, the model's own first. With none, every method does nothing."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        split: Split,
        weights: dict[Tensor, Weight],
        stage: int,
        half: torch.dtype | None,
        checks: bool,
        compiled: list[nn.Module],
    ) -> None:
        """A `compiled` block's graph cannot gather, so its layers' units are gathered before it."""
        self._compiled, self.compiles = set(compiled), bool(compiled)
        self.mesh, self.stage, self._units = mesh, stage, list[Unit]()
        for name, module in model.named_modules() if split.units else ():
            own = [p for p in split.units.get(module, ()) if weights[p].placement.here]
            if own or module is model:
                dtype = half if own and own[0] in split.halved else None
                self._units.append(Unit(name, module, [weights[p] for p in own], dtype))
        self._unit_of = {weight: unit for unit in self._units for weight in unit.weights}
        self._following = [
            (unit, later)
            for unit, later in pairwise(u for u in self._units if u.module in split.blocks)
            if split.stages.get(unit.module) == split.stages.get(later.module)
        ]
        for axes in (DENSE_AXES, EXPERT_AXES, TOKEN_AXES) if split.units else ():
            mesh._group(axes)  # Starting a group takes all ranks.
        self._peers = mesh._group(TOKEN_AXES if split.units and checks else (), "host")
        self.unused: dict[Weight, bool] = {}
        self.is_broken = self._is_held = self._is_pinned = False

    def needed_by(self, module: nn.Module) -> list[Unit]:
        """The units with weights in `module`, other than those that its children run."""
        inside = set(module.modules())
        return [
            unit
            for unit in self._units
            if unit.module is module
            or (unit.module in inside and module in self._compiled)
            or (
                unit.module not in inside
                and any(owner in inside for weight in unit.weights for owner, _ in weight.slots)
            )
        ]

    def start(self, begin_backward: Callable[[Tensor], None]) -> list[Tensor]:
        """Returns the gathered weights."""
        self.unused, self.is_broken = {}, False
        for unit in self._units:
            unit.start(self.mesh, self.unused, self.agree, begin_backward)
        for unit, later in self._following:
            coming = self.needed_by(later.module) if self.compiles else [later]
            unit.module.set_modules_to_forward_prefetch(
                [each.module for each in coming if each is not self._units[0]]
            )
        gathered = [weight for unit in self._units for weight in unit.allocate()]
        self.hold(False)
        return gathered

    def holds(self, weight: Weight) -> bool:
        return weight in self._unit_of

    def adopt(self, weight: Weight) -> bool:
        """Go on with the outer face's new memory, unless it is of another kind."""
        new, old = local(weight.outer), local(weight.inner)
        if (new.dtype, new.device) != (old.dtype, old.device):
            return False
        set_local(weight.inner, new.contiguous())
        self._unit_of[weight].shards[weight].reset_sharded_param()
        set_local(weight.outer, local(weight.inner))
        return True

    def hold(self, held: bool) -> None:
        """While held, weights stay whole, and their gradients wait for `finish`."""
        self._is_held = held
        for unit in self._units:
            frees = not held and self.stage == 3 and unit is not self._units[0]
            unit.module.set_reshard_after_forward(frees, recurse=False)
            unit.module.set_reshard_after_backward(not held, recurse=False)
            if unit.group:
                unit.group.reduce_grads = not held

    def refresh(self) -> None:
        for unit in () if self.is_broken else self._units:
            unit.refresh(stays_whole=self._is_held)

    def agree(self, place: str) -> None:
        """FSDP2 would join one rank's part of a block to another rank's part of another."""
        places = gather_json(place, self._peers)
        if others := [rank for rank, other in enumerate(places) if other != places[0]]:
            self.is_broken = True
            raise ShoalError(
                f"under fsdp all ranks must run the same blocks in the same order, but rank "
                f"{self._peers.ranks[0]} is at {places[0]} and rank {self._peers.ranks[others[0]]} "
                f"at {places[others[0]]}; run every block on every rank, or use dp."
            )

    def begin_backward(self, reduces: bool, again: bool) -> None:
        if again and not self._is_held:
            self.hold(True)
        for unit in self._units:
            unit.module.set_requires_all_reduce(reduces, recurse=False)
        for root in self._units[:1]:  # So that FSDP2 has finished when Shoal's own callback runs.
            root.finish_after_backward()

    def end_backward(self) -> None:
        if not self._is_pinned:
            self._release()
            self.agree("the end of a backward pass")

    @contextmanager
    def pinned(self, holds: bool) -> Iterator[None]:
        """With `holds`, gather each weight once for all the block's passes, and reduce it once."""
        self._is_pinned = holds
        self.hold(holds or self._is_held)
        try:
            yield
        finally:
            self._is_pinned = False
        self._release()

    def _release(self) -> None:
        if self._is_held and self._units:
            self.hold(False)
            self._units[0].finish()

    @property
    def has_gradients(self) -> bool:
        return bool(self.unused)

    def finish(self) -> None:
        """Reduce what is left. A weight that no rank used keeps no gradient, as in one process."""
        if not self._units or self._is_held:
            return
        self._units[0].module.set_requires_all_reduce(True)
        self._units[0].finish()
        flags = [self.unused.get(weight, False) for weight in self._unit_of]
        group = self.mesh._group(TOKEN_AXES)
        self.unused.clear()
        everywhere = torch.tensor(flags, dtype=torch.int32, device=group._device)
        everywhere = transport.all_reduce(everywhere, "min", group)
        for weight, unused in zip(self._unit_of, everywhere.tolist(), strict=True):
            if unused:
                weight.grad = None
