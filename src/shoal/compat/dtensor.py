"""What torch's DTensor lacks, or gets silently wrong: complex scalars, some complex operators, and
writing to a slice of a sharded dimension.

It has no public way to take an operator over, so every private name that this needs is here. The
table of operations in the tests fails if one of them changes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shoal.compat import map_leaves
from shoal.errors import ShoalError

aten = torch.ops.aten
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_ELEMENTWISE = (
    *("add", "sub", "rsub", "mul", "div", "pow", "addcmul", "addcdiv", "lerp", "eq", "ne"),
    *("masked_fill", "fill", "full_like"),
)
_SLICING = ("slice", "select", "split", "split_with_sizes", "unbind")
# The storages of slices that are copies, made in inference mode, where a view has no base.
_orphans: "WeakSet[Any]" = WeakSet()


def _handlers() -> Any:
    return DTensor._op_dispatcher._custom_op_handlers


def _stock(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ours = _handlers().pop(op)
    try:
        return op(*args, **kwargs)
    finally:
        _handlers()[op] = ours


def _whole(value: Any) -> Any:
    return map_leaves(value, lambda t: t.full_tensor() if isinstance(t, DTensor) else t)


def _storage(tensor: DTensor) -> Any:
    return tensor._local_tensor.untyped_storage()


def settled(placements: Sequence[Placement]) -> list[Placement]:
    """Return the placements with each partial sum replicated."""
    return [Replicate() if placement.is_partial() else placement for placement in placements]


def _like(whole: Tensor, tensor: DTensor) -> DTensor:
    mesh = tensor.device_mesh
    copies = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)
    return copies.redistribute(mesh, settled(tensor.placements))


def _fill(tensor: DTensor, values: DTensor) -> None:
    """Give `tensor` the `values`, which are placed alike but never partial."""
    local, mesh = values.to_local(), tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial("sum") and mesh.get_local_rank(axis):
            local = torch.zeros_like(local)
    tensor._local_tensor.copy_(local)


@torch.no_grad()
def _with_complex_scalars(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on local shards, since DTensor cannot hash complex scalars.

    Nor can it mask a partial sum in place, which the gradient of a norm does.
    """
    masks = op is aten.masked_fill_.Scalar and any(p.is_partial() for p in args[0].placements)
    if "out" in kwargs or not (masks or complex in map(type, (*args, *kwargs.values()))):
        return _stock(op, args, kwargs)
    tensors: list[Any] = [value for value in args if isinstance(value, DTensor)]
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    mesh, placements = tensors[0].device_mesh, settled(tensors[0].expand(shape).placements)

    def local(value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        expanded: Any = value.expand(shape)
        return expanded.redistribute(mesh, placements).to_local()

    result = op(*map(local, args), **kwargs).contiguous()
    stride = torch.empty(shape, device="meta").stride()
    result = DTensor.from_local(result, mesh, placements, shape=shape, stride=stride)
    if not op._schema.is_mutable:
        return result
    _fill(args[0], result)
    return args[0]


def _writing(usual: Handler, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Repeat a write to a slice of a sharded dimension, which is a copy, on its source."""
    target = kwargs.get("out", args[0])
    if not isinstance(target, DTensor) or target.device_mesh.get_coordinate() is None:
        return usual(op, args, kwargs)
    if target.is_inference() and _storage(target) in _orphans:
        raise ShoalError(
            "in inference mode, a slice of a sharded dimension cannot be changed in place; assign "
            "to it, as in x[:2] = x[:2] + y, or use torch.no_grad()."
        )
    base = target._base
    if not isinstance(base, DTensor) or _storage(base) is _storage(target):
        return usual(op, args, kwargs)
    # Down here torch has turned off its handling of conjugate views.
    lazy = (torch._C.DispatchKey.Conjugate, torch._C.DispatchKey.Negative)
    conjugates, negatives = (torch._C._SetExcludeDispatchKeyGuard(key, False) for key in lazy)
    with torch.no_grad(), conjugates, negatives:
        whole = _whole(base)
        whole = torch.empty_strided(
            base.shape, base.stride(), dtype=base.dtype, device=whole.device
        ).copy_(whole)
        view = target._view_func_unsafe(whole)
        plain, named = map_leaves((args, kwargs), lambda t: view if t is target else _whole(t))
        if torch.Tag.nondeterministic_seeded in op.tags:  # Ranks would draw different values.
            raise ShoalError(
                "a slice of a sharded dimension cannot be filled at random; assign to it."
            )
        op(*plain, **named)
        _fill(base, _like(whole, base))
        _fill(target, _like(view, target))
    return target


def _slicing(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = _stock(op, args, kwargs)
    if args[0].is_inference():
        parts = result if isinstance(result, tuple | list) else [result]
        _orphans.update(_storage(p) for p in parts if _storage(p) is not _storage(args[0]))
    return result


def _assign(tensor: DTensor, index: Any, value: Any) -> None:
    """Do `tensor[index] = value`, for any index and with gradients."""
    parts = index if isinstance(index, tuple) else (index,)
    everything = [isinstance(part, slice) and part == slice(None) for part in parts]
    leading = [*everything, False].index(False)
    aside = all(
        p.is_replicate() or (type(p) is Shard and p.dim < leading) for p in tensor.placements
    )
    plain = all(part is Ellipsis or isinstance(part, int | slice) for part in parts)
    if aside and plain and isinstance(value, DTensor):
        Tensor.__setitem__(tensor, index, value)
        return
    whole = _whole(tensor).clone()
    whole[_whole(index)] = _whole(value)
    tensor.copy_(_like(whole, tensor))


def _resolving(redistribute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Resolve conjugate views before a collective, which reads raw memory."""

    def resolved(local_tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return redistribute(local_tensor.resolve_conj().resolve_neg(), *args, **kwargs)

    return resolved


def _linear_elementwise(x: Any) -> list[tuple[list[Placement], list[Placement]]]:
    return [([p], [p]) for p in (Replicate(), *map(Shard, range(x.ndim)))]


def _elementwise_pair(x: Any, y: Any) -> list[tuple[list[Placement], list[Placement]]]:
    dims = range(x.ndim) if x.shape == y.shape else ()
    return [([p], [p, p]) for p in (Replicate(), *map(Shard, dims))]


@torch.no_grad()
def _on_the_whole(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    mesh = args[0].device_mesh
    return DTensor.from_local(op(*_whole(args), **kwargs), mesh, [Replicate()] * mesh.ndim)


def _as_complex(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """View as complex, where older rules misplace a shard of the last dimension but one."""
    crossed = any(p.is_shard(args[0].dim() - 2) for p in args[0].placements)
    return (_on_the_whole if crossed else _stock)(op, args, kwargs)


def _stack(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Stack along a positive dimension, as older rules miscount a negative one."""
    tensors, dim = args[0], args[1] if args[1:] else 0
    return _stock(op, (tensors, dim % (tensors[0].dim() + 1)), kwargs)


def _overloads(*names: str) -> Iterator[Any]:
    for packet in (getattr(aten, name) for name in names if hasattr(aten, name)):
        yield from (getattr(packet, overload) for overload in packet.overloads())


@torch.no_grad()
def _fourier(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    """Run `torch.fft` on a DTensor, whose own rule fails on ranks with an empty shard."""
    x, dims, *rest = args
    whole = op(torch.empty(x.shape, dtype=x.dtype, device="meta"), dims, *rest).contiguous()
    kept = [
        p if p.is_shard() and p.dim % x.dim() not in dims else Replicate() for p in x.placements
    ]
    local = x.redistribute(x.device_mesh, kept).to_local()
    if local.numel():
        local = op(local, dims, *rest).contiguous()
    else:
        sizes = [(whole if dim in dims else local).shape[dim] for dim in range(x.dim())]
        local = local.new_empty(sizes, dtype=whole.dtype)
    return DTensor.from_local(local, x.device_mesh, kept, shape=whole.shape, stride=whole.stride())


@cache
def install_rules() -> None:
    """Add the rules to DTensor, for the whole process."""
    from torch.distributed.tensor import _api, _dispatch, _redistribute
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding([aten._conj_physical.default, aten._neg_view.default])(_linear_elementwise)
    ours: dict[Any, Handler] = dict.fromkeys(_overloads(*_SLICING), _slicing)
    ours |= {op.default: _fourier for op in (aten._fft_c2c, aten._fft_r2c, aten._fft_c2r)}
    if torch.__version__ < "2.13":
        register_sharding([aten.complex.default, aten.polar.default])(_elementwise_pair)
        ours |= dict.fromkeys((aten.flip.default, aten.diagonal_backward.default), _on_the_whole)
        ours |= {aten.view_as_complex.default: _as_complex, aten.stack.default: _stack}
        ours[aten.detach_.default] = lambda op, args, kwargs: args[0]
    in_place = [name for name in dir(Tensor) if name.endswith("_") and name[0] != "_"]
    elementwise = _overloads(*_ELEMENTWISE, *(f"{name}_" for name in _ELEMENTWISE))
    ours |= dict.fromkeys(elementwise, _with_complex_scalars)
    for op in _overloads(*in_place, *(name[:-1] for name in in_place)):
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            ours[op] = partial(_writing, ours.get(op, _stock))
    _handlers().update({op: handler for op, handler in ours.items() if op not in _handlers()})
    for module in (_api, _dispatch, _redistribute):
        vars(module)["redistribute_local_tensor"] = _resolving(module.redistribute_local_tensor)
    DTensor.__setitem__ = _assign  # type: ignore[method-assign, assignment]
