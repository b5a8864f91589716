"""Parameters as users see them: DTensors, which `whole` makes plain."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from shoal.compat import dtensor_like, local_shard, set_local_shard, without_subclasses
from shoal.distributed.agreement import describe
from shoal.distributed.collectives import all_reduce, broadcast, linked
from shoal.distributed.device_meshes import axes_of, device_mesh, fsdp_mesh, origin_of
from shoal.distributed.nested import map_tensors, tensors_in
from shoal.distributed.placement import Placement
from shoal.distributed.watchdog import waited
from shoal.errors import ShoalError

# Where several axes cut one dimension, they do so in this order: FSDP2 shards what tp has left.
_ORDER = ("pp", "dp", "tp", "fsdp", "ep", "cp")
SAVING_CURE = "use shoal.save, or call shoal.full_state_dict(model) on every rank and save that"
_SLICES = {"__getitem__", "__setitem__", "chunk", "narrow", "select", "split", "unbind"}
_MASKED_IN_BACKWARD = {
    "norm",
    "linalg_norm",
    "linalg_vector_norm",
    "linalg_matrix_norm",
    "std",
    "dist",
}
_READS = {"item", "tolist", "__bool__", "__complex__", "__float__", "__format__", "__int__"}


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, sharing its memory. A plain tensor passes through."""
    return local_shard(tensor) if isinstance(tensor, DTensor) else tensor


def placed_like(part: Tensor, other: Tensor) -> Tensor:
    """Return `part` as this rank's shard of a tensor that is placed as `other` is."""
    return dtensor_like(part.detach(), other) if isinstance(other, DTensor) else part


def local_grad(parameter: Tensor) -> Tensor | None:
    """Return this rank's part of the gradient. A penalty may have left it placed in another way."""
    grad = parameter.grad
    if isinstance(grad, DTensor) and isinstance(parameter, DTensor):
        if grad.placements != parameter.placements:
            parameter.grad = grad = grad.redistribute(placements=parameter.placements)
        return local(grad)
    return grad


def grid_of(placement: Placement) -> DeviceMesh:
    """Return the DeviceMesh of a parameter. FSDP2 makes an equal one for those that it shards."""
    assert placement.mesh is not None
    if not (axes := placement.fsdp_axes()):
        return device_mesh(placement.mesh, _ORDER, placement.stage)
    split = [axis for axis in ("ep", "tp") if axis in placement.without(*axes).dims]
    return fsdp_mesh(placement.mesh, axes, split, placement.stage)


def on_grid(part: Tensor, placement: Placement, grid: DeviceMesh) -> DTensor:
    """Return a DTensor on `grid` whose local shard is `part`."""
    dims, axes = placement.dims, (axes_of(name)[0] for name in grid.mesh_dim_names or ())
    cuts = [Shard(dims[axis]) if axis in dims else Replicate() for axis in axes]
    shape = torch.Size(placement.shape)
    stride = (torch.empty(shape, device="meta") if placement.is_split else part).stride()
    return DTensor.from_local(part.detach(), grid, cuts, shape=shape, stride=stride)


def as_dtensor(part: Tensor, placement: Placement, grid: DeviceMesh | None = None) -> DTensor:
    """Return a `ModelTensor`, by default on the mesh of a parameter with that placement."""
    tensor = on_grid(part, placement, grid or grid_of(placement))
    tensor.__class__ = ModelTensor
    return tensor


def placement_of(tensor: Tensor) -> Placement:
    """Return that of a parameter, or of a DTensor on its mesh that is not a partial sum."""
    if not isinstance(tensor, DTensor):
        return Placement(tensor.shape)
    if (origin := origin_of(tensor.device_mesh)) is None:
        raise ShoalError("this DTensor is on a mesh of its own; split it with shoal.distribute.")
    cuts = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
    dims = {a: cut.dim for name, cut in cuts if isinstance(cut, Shard) for a in axes_of(name)}
    kept = {axis: dims[axis] for axis in dims if origin[0]._layout.size(axis) > 1}
    return Placement(tensor.shape, origin[0], kept, origin[1])


def whole(tensor: Any) -> Any:
    """Return a DTensor as a plain tensor with all its values, and its gradient; others pass
    through.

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
    it, or as zero on another stage. It also refuses to mix tensors of two meshes.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, call = getattr(func, "__name__", ""), partial(func, **kwargs) if kwargs else func
        try:
            with without_subclasses():
                result = _call_on_one_mesh(name, call, args)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise ShoalError(
                "a parameter of a split model met a plain tensor outside the call of its model, "
                "or under fsdp of its block; call model(...), or take shoal.whole(parameter)."
            ) from error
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
        set_local_shard(self, own_part(values.detach(), self).contiguous())

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        """Add out of place where needed, since a running sum has to be on every stage."""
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


def _call_on_one_mesh(name: str, call: Callable[..., Any], args: Sequence[Any]) -> Any:
    if name in _READS:
        return call(whole(args[0]), *args[1:])
    if name in ("__get__", "__set__"):
        return call(*args)
    grids = _meshes(args)
    if (
        name in _SLICES
        or (name in _MASKED_IN_BACKWARD and torch.is_grad_enabled())
        or complex in map(type, args)
    ):
        for mesh, _ in filter(None, map(origin_of, grids)):
            mesh._use_dtensor_rules()
    if len(grids) < 2:
        return call(*args)
    if name.startswith(("_foreach_", "_fused_")):
        return _mesh_by_mesh(call, args, len(args[0]))
    return call(*_together(args, in_place=name[-1] == "_" != name[-2]))


def own_part(values: Tensor, like: DTensor) -> Tensor:
    """Return this rank's part of a full tensor or another DTensor, placed as `like` is."""
    if isinstance(values, DTensor) and values.device_mesh == like.device_mesh:
        return local(values.redistribute(placements=like.placements))
    values, placement = whole(values), placement_of(like)
    return values[placement.index()].to(local(like)) if placement.here else local(like)


def _meshes(args: Sequence[Any]) -> set[Any]:
    lists = (arg if isinstance(arg, tuple | list) else [arg] for arg in args)
    return {each.device_mesh for some in lists for each in some if isinstance(each, DTensor)}


def _together(args: Sequence[Any], in_place: bool) -> Any:
    """Return the arguments on one mesh: that of the tensor to be changed, or else all ranks'."""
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


def _mesh_by_mesh(call: Callable[..., Any], args: Sequence[Any], count: int) -> Any:
    """Run an operator on lists of tensors, once for each mesh that they are on."""
    places: dict[Any, list[int]] = {}
    for place, tensor in enumerate(args[0]):
        places.setdefault(getattr(tensor, "device_mesh", None), []).append(place)
    args, results = [whole(arg) for arg in args], dict[int, Any]()
    listed = [isinstance(arg, tuple | list) and len(arg) == count for arg in args]
    for some in places.values():
        parts = ([a[p] for p in some] if many else a for a, many in zip(args, listed, strict=True))
        results.update(zip(some, call(*parts) or (), strict=False))
    return [results[place] for place in sorted(results)] or None
