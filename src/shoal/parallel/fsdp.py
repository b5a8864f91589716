"""One module's weights under torch's FSDP2, which makes them whole only while it runs.

FSDP2 is given `Weight`s to write to in place of modules, and is called by `Passes` in place of its
hooks. It has public names for neither, so all the private ones that this needs are in this file.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from shoal.distributed import (
    Group,
    Mesh,
    joined_mesh,
    linked,
    map_tensors,
    tensors_in,
    transport,
    waited,
)
from shoal.parallel.checks import Changes
from shoal.parallel.dtensors import local, set_local
from shoal.parallel.protocols import results_of_call
from shoal.parallel.units import DENSE_AXES, EXPERT_AXES
from shoal.parallel.weights import Weight
from shoal.parallel.wrapping import Call


@dataclass
class _Collective:
    """Takes FSDP2's collectives through Shoal's transport: shared memory, and any dtype."""

    group: Group
    announce: Callable[[], None]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, op: Any = None, **_: Any
    ) -> None:
        self.announce()
        if op is None:
            transport.all_gather(input_tensor, self.group, output_tensor)
        else:
            parts = input_tensor.view(self.group.size, -1)
            transport.reduce_scatter(parts, "sum", self.group, output_tensor)


class Unit:
    """The weights of one module that FSDP2 gathers and reduces together."""

    def __init__(
        self, name: str, module: Any, weights: list[Weight], half: torch.dtype | None
    ) -> None:
        self.name, self.module, self.weights, self._half = name, module, weights, half
        self.is_gathered = self.owes_reduction = False
        self._state: Any = None

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: vars(self)[name] for name in ("name", "module", "weights", "_half")}
        return {**kept, "is_gathered": False, "owes_reduction": False, "_state": None}

    def start(
        self,
        mesh: Mesh,
        unused: dict[Weight, bool],
        agree: Callable[[str], None],
        begin_backward: Callable[[Tensor], None],
    ) -> None:
        """FSDP2 shards outlines of the weights, and then takes the parts that they already have."""
        module, self._unused, self._begin_backward = self.module, unused, begin_backward
        _undo_fully_shard(module)
        dims = self.weights[0].placement.dims if self.weights else {}
        axes = DENSE_AXES if dims.get("ep") == dims.get("fsdp") else EXPERT_AXES
        outlines: dict[Tensor, Weight] = {}
        for weight in self.weights:
            shape = weight.placement.without(*axes).local_shape()
            outline = nn.Parameter(torch.empty(shape, dtype=weight.outer.dtype, device="meta"))
            outlines[outline] = weight
            weight.put(outline)
        fully_shard(
            module,
            mesh=joined_mesh(mesh, [("dp",), axes] if mesh._layout.dp > 1 else [axes]),
            reshard_after_forward=False,
            shard_placement_fn=lambda outline: Shard(outlines[outline].placement.dims["fsdp"]),
            mp_policy=MixedPrecisionPolicy(self._half, self._half and torch.float32, None, False),
            ignored_params={p for p in module.parameters() if p not in outlines},
        )
        module.__deepcopy__ = partial(_copy_without_fsdp, module)
        module.set_force_sum_reduction_for_comms(True)
        announce = partial(agree, f"the block {self.name}" if self.name else "the model")
        module.set_custom_all_gather(_Collective(mesh.group(*axes), announce))
        module.set_custom_reduce_scatter(_Collective(mesh.group(*axes), announce))
        self._state = fully_shard.state(module)  # type: ignore[attr-defined]
        self._state._pre_forward_hook_handle.remove()
        self._state._post_forward_hook_handle.remove()
        self.group, self.shards = self._state._fsdp_param_group, {}
        self.is_gathered = self.owes_reduction = False
        by_slot = {slot: weight for weight in self.weights for slot in weight.slots}
        for shard in self.group.fsdp_params if self.group else ():
            weight = by_slot[shard._module_info.module, shard._module_info.param_name]
            shard._module_info = type(shard._module_info)(weight, "current")
            part = shard.to_sharded_dtensor(local(weight.outer).detach())
            weight.inner = weight.current = nn.Parameter(part)
            weight.put(weight.outer)
            self.shards[weight] = shard
        if self.group:
            self.group._register_state_dict_hooks = lambda: None
            self.group.post_backward = partial(self._post_backward, self.group.post_backward)

    def allocate(self) -> list[Tensor]:
        """The gathered weights, which FSDP2 keeps as objects and frees as memory."""
        self._state._lazy_init()
        self.module.unshard()
        self.module.reshard()
        for weight in self.weights:
            set_local(weight.outer, local(weight.inner))  # FSDP2 may have padded it.
        return [shard.unsharded_param for shard in self.shards.values()]

    def refresh(self, stays_whole: bool) -> None:
        """Forget gathered weights, which are out of date after an optimizer's step."""
        if self._state and self.group:
            self.group.wait_for_unshard()
            was_whole = self.group.is_unsharded
            self.module.reshard()
            if was_whole and stays_whole:
                self.module.unshard()

    def finish_after_backward(self) -> None:
        self._state._register_root_post_backward_final_callback()

    def finish(self) -> None:
        """For the model's own unit: reduce and free all that the backward pass has left."""
        self._state._root_post_backward_final_callback()

    def run(self, call: Call, changes: Changes, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._before(args, kwargs)
        out = None
        try:
            with changes.watching(self.weights, gathered=True):
                out = self._own_memory(call(*args, **kwargs))
            return out
        finally:
            self._after(out)

    @torch._disable_dynamo
    def _before(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        inputs = [*args, *kwargs.values()]
        tracked = {id(x): x for x in inputs if isinstance(x, Tensor) and x.requires_grad}
        views = self._state._pre_forward(self.module, tuple(tracked.values()), {})[0]
        # FSDP2 returns views that may not be changed in place, as a block may do to its input.
        marked = {key: linked(x, _same, _same) for key, x in zip(tracked, views, strict=True)}
        self.is_gathered = True
        return [marked.get(id(x), x) for x in args], {
            name: marked.get(id(x), x) for name, x in kwargs.items()
        }

    @torch._disable_dynamo
    def _after(self, out: Any) -> None:
        self.is_gathered, results = False, results_of_call(self.module, out)
        for result in results:
            result.register_hook(self._pre_backward)
        self._state._post_forward(self.module, (), results)

    @torch._disable_dynamo
    def _own_memory(self, out: Any) -> Any:
        """A view of a gathered weight would be freed with it."""
        freed = {weight.current.untyped_storage() for weight in self.weights}

        def shares(x: Tensor) -> bool:
            plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
            return plain and x.untyped_storage() in freed

        if not any(map(shares, tensors_in(out))):
            return out
        return map_tensors(out, lambda x: x.clone() if shares(x) else x)

    def _pre_backward(self, grad: Tensor) -> None:
        self._begin_backward(grad)
        self.is_gathered = self.owes_reduction = True

    def _post_backward(self, reduce: Callable[[], None]) -> None:
        """All ranks must reduce the same weights, so one that a rank did not use gets zeros."""
        self.is_gathered = False
        used = {
            weight: shard.unsharded_param.grad is not None
            or shard.unsharded_accumulated_grad is not None
            for weight, shard in self.shards.items()
            if weight.inner.requires_grad
        }
        if (self.owes_reduction or any(used.values())) and self.group.reduce_grads:
            for weight in used:
                unused = self._unused.get(weight, weight.inner.grad is None)
                self._unused[weight] = unused and not used[weight]
                if not used[weight]:
                    gathered = self.shards[weight].unsharded_param
                    gathered.grad = gathered.new_zeros(gathered.shape)
            self.owes_reduction = self.group._is_hsdp and not self.group.all_reduce_grads
        waited(reduce)


def _same(x: Tensor) -> Tensor:
    return x


def _is_fsdps(attribute: object) -> bool:
    return str(attribute).startswith(("__composable", "__deepcopy__"))


def _undo_fully_shard(module: nn.Module) -> None:
    if isinstance(module, FSDPModule):
        module.__class__ = type(module).__bases__[-1]
        _module_state_mapping.pop(module)
        for attribute in list(filter(_is_fsdps, vars(module))):
            delattr(module, attribute)


def _copy_without_fsdp(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """FSDP2 refuses deep copies, which weight averages make. The copy starts FSDP2 for itself."""
    twin: nn.Module = object.__new__(type(module).__bases__[-1])
    memo[id(module)] = twin
    state = {name: value for name, value in module.__getstate__().items() if not _is_fsdps(name)}
    twin.__setstate__(copy.deepcopy(state, memo))
    return twin
