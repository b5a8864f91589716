"""Parameters as users see them: DTensors, which `whole` makes plain.

A DTensor's part and its description are private attributes. The public ways to them go through
autograd, which a step cannot afford for each parameter.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _foreach_utils

from shoal.distributed import (
    all_reduce,
    broadcast,
    describe,
    device_mesh,
    linked,
    map_tensors,
    origin_of,
    tensors_in,
    waited,
)
from shoal.errors import ShoalError
from shoal.parallel.placement import Placement

# Where several axes cut one dimension, they do so in this order: FSDP2 shards what tp has left.
_ORDER = ("pp", "dp", "tp", "fsdp", "ep", "cp")
SAVING_CURE = "use shoal.save, or call shoal.full_state_dict(model) on every rank and save that"
_MARK = "_shoal_placement"
_READS = {"item", "tolist", "__bool__", "__complex__", "__float__", "__format__", "__int__"}


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, sharing its memory. A plain tensor passes through."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def set_local(tensor: Tensor, part: Tensor) -> None:
    if isinstance(tensor, DTensor):
        tensor._local_tensor = part.detach()
    else:
        tensor.data = part


def placed_like(part: Tensor, other: Tensor) -> Tensor:
    """`part` as this rank's of a tensor that is placed as `other` is."""
    if not isinstance(other, DTensor):
        return part
    return type(other)(part.detach(), other._spec, requires_grad=False)


def local_grad(parameter: Tensor) -> Tensor | None:
    """This rank's part of the gradient. A penalty may have left it placed in another way."""
    grad = parameter.grad
    if isinstance(grad, DTensor) and isinstance(parameter, DTensor):
        if grad.placements != parameter.placements:
            parameter.grad = grad = grad.redistribute(placements=parameter.placements)
        return local(grad)
    return grad


def as_dtensor(part: Tensor, placement: Placement) -> DTensor:
    assert placement.mesh is not None
    grid, dims = device_mesh(placement.mesh, _ORDER, placement.stage), placement.dims
    cuts = [Shard(dims[a]) if a in dims else Replicate() for a in grid.mesh_dim_names or ()]
    shape = torch.Size(placement.shape)
    stride = (torch.empty(shape, device="meta") if placement.is_split else part).stride()
    tensor = DTensor.from_local(part.detach(), grid, cuts, shape=shape, stride=stride)
    tensor.__class__ = ModelTensor
    return tensor


def mark(parameter: Tensor, placement: Placement) -> None:
    """Let `placement_of` know a plain tensor, which does not say so itself, for a part."""
    setattr(parameter, _MARK, placement)


def placement_of(tensor: Tensor) -> Placement:
    """Of a model's parameter, or of a DTensor on its mesh that is not a partial sum."""
    if not isinstance(tensor, DTensor):
        return getattr(tensor, _MARK, None) or Placement(tensor.shape)
    if (origin := origin_of(tensor.device_mesh)) is None:
        raise ShoalError("this DTensor is on a mesh of its own; split it with shoal.distribute.")
    cuts = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
    dims = {axis: cut.dim for axis, cut in cuts if isinstance(cut, Shard)}
    return Placement(tensor.shape, origin[0], dims, origin[1])


def whole(tensor: Any) -> Any:
    """A DTensor as a plain tensor with all its values, and its gradient; others pass through.

    Every rank calls it, and runs backward through it if any does.
    """
    if not isinstance(tensor, DTensor):
        return tensor
    if (origin := origin_of(tensor.device_mesh)) is None:
        return tensor.full_tensor()
    mesh, stage = origin
    if mesh._in_schedule:
        raise ShoalError(
            "on pp only the last stage runs the loss function, so it cannot use parameters; call "
            "backward() on a penalty by itself, before or after forward_backward."
        )

    def shared(values: Tensor) -> Tensor:
        return values if stage is None else broadcast(values, stage, mesh.group("pp"), check=False)

    if stage not in (None, mesh.group("pp").rank):
        room = local(tensor).new_empty(tensor.shape)
        return linked(tensor, lambda _: shared(room), lambda _: torch.zeros_like(tensor))
    return linked(
        waited(DTensor.full_tensor, tensor.resolve_conj()),
        lambda values: shared(values.clone()),
        lambda grad: all_reduce(grad.clone(), "mean", mesh._data, check=False),
    )


class ModelTensor(DTensor):
    """A parameter, or a tensor made from one. It mends what a DTensor gets wrong without a word.

    A DTensor ignores an assignment to `.data`, and reads a sum or a norm as this rank's share of
    it, or as zero on another stage. It also refuses to mix two stages' tensors.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, call = getattr(func, "__name__", ""), partial(func, **kwargs) if kwargs else func
        # Private, and torch's own way for a subclass to call what it overrides.
        with torch._C.DisableTorchFunctionSubclass():
            if name in _READS:
                return call(whole(args[0]), *args[1:])
            if name in ("__get__", "__set__") or len(_meshes(args)) < 2:
                result = call(*args)
            elif name.startswith(("_foreach_", "_fused_")):
                result = _stage_by_stage(call, args, len(args[0]))
            else:
                result = call(*_together(args, in_place=name[-1] == "_" != name[-2]))
        for each in result if isinstance(result, tuple | list) else [result]:
            if type(each) is DTensor:
                each.__class__ = ModelTensor
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise ShoalError(
                f"a parameter of {describe(self)} cannot become {describe(values)} through .data; "
                "change it before distribute, or call model.to(dtype)."
            )
        set_local(self, own_part(values.detach(), self).contiguous())

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        """A running sum, unlike its first term, has to be on every stage."""
        tracked = torch.is_grad_enabled() and getattr(other, "requires_grad", False)
        return self + other if tracked else self.add_(other)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = placed_like(local(self).clone(), self).requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        if placement_of(self).is_split:
            raise ShoalError(f"this rank has only a part of each split weight; {SAVING_CURE}.")
        return whole(self.detach()).__reduce_ex__(protocol)


# As DTensor does for itself. Torch would otherwise update and clip these one at a time.
_foreach_supported_types.append(ModelTensor)
_foreach_utils._foreach_supported_types.append(ModelTensor)


def own_part(values: Tensor, like: DTensor) -> Tensor:
    """This rank's part of a whole tensor or another DTensor, if it were placed as `like` is."""
    if isinstance(values, DTensor) and values.device_mesh == like.device_mesh:
        return local(values.redistribute(placements=like.placements))
    values, placement = whole(values), placement_of(like)
    return values[placement.index()].to(local(like)) if placement.here else local(like)


def _meshes(args: Sequence[Any]) -> set[Any]:
    lists = (arg if isinstance(arg, tuple | list) else [arg] for arg in args)
    return {each._spec.mesh for some in lists for each in some if isinstance(each, DTensor)}


def _together(args: Sequence[Any], in_place: bool) -> Any:
    """The arguments on one mesh: that of the tensor to be changed, or else all ranks'."""
    first = next(t for t in tensors_in(args) if isinstance(t, DTensor))
    home = placement_of(first)
    assert home.mesh is not None
    grid = first.device_mesh if in_place else device_mesh(home.mesh, _ORDER)

    def moved(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor) or tensor.device_mesh == grid:
            return tensor
        if (values := whole(tensor)).requires_grad and in_place and home.stage is not None:
            raise ShoalError("one stage's tensor cannot take another's in place; write a = a + b.")
        shape, stride = values.shape, values.stride()
        return DTensor.from_local(values, grid, shape=shape, stride=stride)

    return map_tensors(args, moved)


def _stage_by_stage(call: Callable[..., Any], args: Sequence[Any], count: int) -> Any:
    """An operator on lists of tensors, once for each mesh that they are on."""
    places: dict[Any, list[int]] = {}
    for place, tensor in enumerate(args[0]):
        places.setdefault(getattr(tensor, "device_mesh", None), []).append(place)
    args, results = [whole(arg) for arg in args], dict[int, Any]()
    listed = [isinstance(arg, tuple | list) and len(arg) == count for arg in args]
    for some in places.values():
        parts = ([a[p] for p in some] if many else a for a, many in zip(args, listed, strict=True))
        results.update(zip(some, call(*parts) or (), strict=False))
    return [results[place] for place in sorted(results)] or None
