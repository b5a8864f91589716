"""`fsdp`: torch's `fully_shard` on blocks and experts, which then runs by its own hooks.

Shoal's hooks stand on both sides of FSDP2's, and use only its public methods.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from shoal.compat import hook_counts, never_compiled, parameter_slots
from shoal.distributed import (
    TOKEN_AXES,
    Mesh,
    Placement,
    grid_of,
    linked,
    local,
    local_grad,
    map_tensors,
    mark_waiting,
    on_grid,
    placement_of,
    tensors_in,
    transport,
)
from shoal.errors import ShoalError
from shoal.parallel.checks import Checks
from shoal.parallel.placement import Slot, slots_of
from shoal.parallel.plan import Split
from shoal.parallel.protocols import recomputing, results_of_call
from shoal.subclass import extend


class _Sharded(nn.Module):
    """Mixed into each module that `fully_shard` has taken."""

    _sharding: "Sharding"

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Give the shards, also of weights that stay gathered from forward to backward."""
        if not torch.compiler.is_compiling() and not self._sharding.is_running():
            self._sharding.reshard()
        return super().named_parameters(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> None:
        raise ShoalError(
            "FSDP2 cannot make a deep copy of a model under fsdp; copy it before distribute, and "
            "distribute both."
        )


@cache
def _taking_local(names: tuple[str, ...]) -> type:
    """Return a mixin for a layer that `tp` or `ep` splits, whose gathered weights are DTensors."""

    def local_weight(name: str) -> property:
        def get(layer: Any) -> Tensor:
            weight = parameter_slots(layer)[name]
            in_pass = torch.compiler.is_compiling() or layer._sharding.is_running()
            return weight.to_local() if type(weight) is DTensor and in_pass else weight

        return property(get)

    return type("TakesLocal", (nn.Module,), {name: local_weight(name) for name in names})


class _Aside:
    """Carries values past FSDP2's hooks, which then see only the tensors that they must watch."""

    def __init__(self, *values: Any) -> None:
        self.values = values


class Unit:
    """A module whose parameters FSDP2 gathers and reduces together."""

    def __init__(
        self, name: str, module: Any, where: dict[Tensor, Placement], sharding: "Sharding",
        half: torch.dtype | None,
    ) -> None:  # fmt: skip
        """Shard the parameters in `where`. One that `tp` or `ep` splits holds its local part."""
        self.name, self.module, self._sharding = name, module, sharding
        self.is_due = self.is_unreduced = False
        mesh, slots, dims = sharding.mesh, slots_of(module), dict[Tensor, int]()
        self.slots: list[Slot] = [slots[parameter][0] for parameter in where]
        self.gathered: list[Tensor] = []
        nested = {layer for unit in sharding.units for layer in unit.module.modules()}
        self._layers = [layer for layer in module.modules() if layer not in nested]
        first = next(iter(where.values()), Placement((1,), mesh, {"fsdp": 0}))
        grid, axes = grid_of(first), first.fsdp_axes()
        outer = (grid.mesh_dim_names or ())[: 1 + (mesh._layout.dp > 1)]
        for parameter, placement in where.items():
            given, own = parameter, grid_of(placement)
            if split := tuple(placement.without(*axes).dims):
                part = (
                    parameter[placement.without(*axes).index()] if parameter.is_meta else parameter
                )
                inner = on_grid(part.contiguous(), placement, own[split])
                given = nn.Parameter(inner, parameter.requires_grad)
                for layer, slot in slots[parameter]:
                    parameter_slots(layer)[slot], vars(layer)["_sharding"] = given, sharding
            else:
                parameter.data = parameter.data.contiguous()
            dims[given] = placement.dims["fsdp"]
        module.register_forward_pre_hook(self._after_gather, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._before_reshard)
        fully_shard(
            module,
            mesh=grid[outer],
            reshard_after_forward=sharding.stage == 3 and module is not sharding.model,
            shard_placement_fn=lambda parameter: Shard(dims[parameter]),
            mp_policy=MixedPrecisionPolicy(half, half and torch.float32, None, False),
            ignored_params={p for p in module.parameters() if p not in dims},
        )
        module.register_forward_pre_hook(self._before_gather, prepend=True, with_kwargs=True)
        module.register_forward_hook(self._after_reshard)
        module.set_force_sum_reduction_for_comms(True)
        module.set_gradient_divide_factor(mesh._token_ranks)
        if mesh.device.type == "cpu":
            module.set_custom_all_gather(transport.ForFSDP(mesh.group(*axes)))
            module.set_custom_reduce_scatter(transport.ForFSDP(mesh.group(*axes)))
        self.shards = self._current()

    def _current(self) -> list[Tensor]:
        return [parameter_slots(layer)[name] for layer, name in self.slots]

    @never_compiled
    def _before_gather(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not recomputing():
            self._sharding.ran.add(module)
        self._sharding.checks.reach(self.name)
        inputs = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        tracked = tuple({id(x): x for x in inputs if x.requires_grad}.values())
        mark_waiting(True)
        return tracked, {"aside": _Aside(tracked, args, kwargs)}

    @never_compiled
    def _after_gather(self, _: nn.Module, views: Any, hidden: Any) -> tuple[Any, Any]:
        mark_waiting(False)
        tracked, args, kwargs = hidden["aside"].values
        self.gathered, self._sharding.may_be_gathered = self._current(), True
        self._sharding.checks.note(self.shards, self.gathered)
        if not tracked or views[0] is tracked[0]:
            return args, kwargs
        views[0].grad_fn.register_prehook(lambda _: self.before_reduce())
        # FSDP2 returns views that may not be changed in place, as a block may do to its input.
        new = {id(x): linked(v, _same, _same) for x, v in zip(tracked, views, strict=True)}
        renamed = {name: new.get(id(x), x) for name, x in kwargs.items()}
        return tuple(new.get(id(x), x) for x in args), renamed

    @never_compiled
    def _before_reshard(self, _: nn.Module, __: Any, out: Any) -> tuple[list[Tensor], _Aside]:
        """Show FSDP2 each tensor by which a backward pass can enter, balance losses too."""
        self._sharding.checks.compare(self.shards, self.gathered)
        freed = {local(weight).untyped_storage() for weight in self.gathered}

        def is_freed(x: Tensor) -> bool:
            plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
            return plain and x.untyped_storage() in freed

        if any(map(is_freed, tensors_in(out))):
            out = map_tensors(out, lambda x: x.clone() if is_freed(x) else x)
        results = results_of_call(self._layers, out)
        for result in results:
            result.register_hook(self._before_backward)
        return results, _Aside(out)

    @never_compiled
    def _after_reshard(self, _: nn.Module, __: Any, out: tuple[list[Tensor], _Aside]) -> Any:
        for result in out[0]:
            result.register_hook(lambda _: mark_waiting(False))
        return out[1].values[0]

    def _before_backward(self, grad: Tensor) -> None:
        self._sharding.begin_backward(grad)
        if not (root := self._sharding.units[-1]).is_due and root is not self:
            root.module.unshard()  # The pass has begun inside the model, as at a balance loss.
            root.is_due = True
        if not self.is_due:
            self._sharding.checks.reach(self.name)
        self.is_due = self._sharding.may_be_gathered = True
        mark_waiting(True)

    def before_reduce(self) -> None:
        """Give zeros to the weights that this rank did not use: all must reduce the same ones."""
        sharding = self._sharding
        self.is_due, self.is_unreduced = False, not sharding.all_reduces
        for shard, weight in zip(self.shards, self.gathered, strict=True):
            has_earlier = local_grad(shard) is not None  # That also puts a penalty's in its place.
            if weight.grad is not None:
                sharding.unused[shard] = False
            elif weight.requires_grad and sharding.scatters:
                sharding.unused.setdefault(shard, not has_earlier)
                weight.grad = torch.zeros_like(weight)


def _same(x: Tensor) -> Tensor:
    return x


class Sharding:
    """All of a model's units, each after those inside it. With none, its methods do nothing."""

    is_running: Callable[[], bool] = bool
    begin_backward: Callable[[Tensor], None]

    def __init__(self, model: nn.Module, mesh: Mesh, stage: int, checks: Checks) -> None:
        self.model, self.mesh, self.stage, self.checks = model, mesh, stage, checks
        self.units: list[Unit] = []
        self.unused: dict[Tensor, bool] = {}
        self.scatters, self.all_reduces, self.may_be_gathered = True, True, False
        self._on_all_stages: list[Tensor] = []
        self.ran: set[nn.Module] = set()
        self._prefetches: dict[nn.Module, list[Any]] = {}
        self._memory: list[tuple[torch.dtype, torch.device, int]] = []

    def connect(self, split: Split) -> None:
        """Set the prefetching, once all units are sharded."""
        modules = [unit.module for unit in self.units]
        self._on_all_stages = [p for p in self.model.parameters() if placement_of(p).fsdp_axes()]
        for layer in list(self.model.modules()):
            if "_sharding" in vars(layer):
                extend(layer, _taking_local(tuple(parameter_slots(layer))))
        chains: dict[int | None, list[list[Any]]] = {}
        for block in (block for block in split.blocks if block in modules):
            nested = [module for module in block.modules() if module in modules]
            chains.setdefault(split.stages.get(block), []).append(nested)
        # Each block asks for its own experts, if nothing has yet, and for all of the next block.
        for stage, chain in chains.items():
            first: list[list[Any]] = [[self.model]] if stage is None else []
            for (block, *own), coming in pairwise([*first, *chain, []]):
                block.set_modules_to_forward_prefetch([*own, *coming])
                self._prefetches[block] = [*own, *coming]
            for (block, *own), coming in pairwise([*first, *chain[::-1], []]):
                block.set_modules_to_backward_prefetch([*own, *coming])
        for unit in self.units:
            extend(unit.module, _Sharded)
            unit.module._sharding = self

    def reshard(self) -> None:
        for unit in self.units if self.may_be_gathered else ():
            unit.module.reshard()
        self.may_be_gathered = False

    def prepare(self) -> None:
        """Catch up with what the program has done to the shards since the last pass."""
        shards = self._on_all_stages
        memory = [(x.dtype, x.device, x.data_ptr()) for x in map(local, shards)]
        for shard, old, new in zip(shards, self._memory or memory, memory, strict=True):
            if hook_counts(shard)[0]:
                raise ShoalError(
                    f"FSDP2 never calls the hook on {self.checks.names[shard]}; change its .grad "
                    "after backward, or use register_post_accumulate_grad_hook."
                )
            if old[:2] != new[:2]:
                raise ShoalError(
                    f"{self.checks.names[shard]} was converted after the split, which FSDP2 "
                    "cannot follow; convert the model before distribute."
                )
        if memory != self._memory:
            self.model.load_state_dict({}, strict=False)  # FSDP2 then takes up the new memory.
            self._memory = [(x.dtype, x.device, x.data_ptr()) for x in map(local, shards)]

    def end_forward(self) -> None:
        """Drop what was prefetched for a block that did not run, as it would go stale."""
        asked = {each for module in self.ran for each in self._prefetches.get(module, ())}
        for module in (unit.module for unit in self.units if unit.module in asked - self.ran):
            module.unshard()
            module.reshard()
        self.ran.clear()
        if not torch.is_grad_enabled():
            self.reshard()

    def set_sync(self, scatters: bool, all_reduces: bool) -> None:
        """Say whether backward reduces within the shards' group, and then across `dp`."""
        is_new = (self.scatters, self.all_reduces) != (scatters, all_reduces)
        self.scatters, self.all_reduces = scatters, all_reduces
        for root in self.units[-1:] if is_new else ():
            root.module.set_requires_gradient_sync(scatters)
            root.module.set_requires_all_reduce(all_reduces)
            root.module.set_reshard_after_backward(scatters)

    def end_backward(self) -> None:
        """Prepare the units that FSDP2 reduces at the very end, such as the model's own."""
        for unit in self.units:
            holds = self.mesh._layout.dp > 1 or self.stage == 2
            if unit.is_due or (unit.is_unreduced and self.all_reduces and holds):
                unit.before_reduce()

    def finish(self) -> None:
        """Take its zeros from a weight that no rank used, as one process gives it no gradient."""
        shards, group = [p for u in self.units for p in u.shards], self.mesh.group(*TOKEN_AXES)
        if shards:
            idle = {p for p, unused in self.unused.items() if unused}
            flags = [p in idle and (p.grad is None or not local(p.grad).any()) for p in shards]
            self.unused.clear()
            for shard, unused in zip(shards, self.checks.on_all_ranks(flags, group), strict=True):
                if unused:
                    shard.grad = None

    def recover(self) -> None:
        """Forget a pass that raised an error."""
        if self.units and not hasattr(self.model, "reset_iter_state"):
            raise ShoalError(
                "an earlier pass failed, and FSDP2 in this release of torch cannot go on after "
                "that; build the model again, or use torch 2.13 or later."
            )
        for unit in self.units:
            unit.is_due = unit.is_unreduced = False
            for weight in unit.gathered:
                weight.grad = None
        self.unused.clear()
        for root in self.units[-1:]:
            root.module.reset_iter_state()
