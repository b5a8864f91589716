"""Names the state of a model and its optimizer in a way that no layout changes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal.compat.dtensor import settled
from shoal.distributed import Placement, as_dtensor, local, placement_of
from shoal.errors import ShoalError
from shoal.optim import Offloaded, Whole
from shoal.parallel import placements

Placed = tuple[Tensor, Placement]

# Torch's optimizers keep these as plain numbers in tensors, also for a parameter that is a scalar.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def model_tensors(model: nn.Module) -> dict[str, Placed]:
    """Return this rank's live parts of the parameters and saved buffers, a tied one once."""
    where = placements(model)
    found: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise ShoalError(f"{name} is not a tensor and cannot be saved; put it in extra=.")
        found.setdefault(tensor, f"model/{name}")
    return {
        key: (local(tensor), where.get(tensor, Placement(tensor.shape)))
        for tensor, key in found.items()
    }


def _sources(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, Tensor]:
    """Return the parameter that each of the optimizer's tensors is, or is the local shard of."""
    parameters, found = set(model.parameters()), {}
    by_memory: dict[object, list[Tensor]] = {}
    for parameter in model.parameters():
        by_memory.setdefault(_memory(local(parameter)), []).append(parameter)
    for tensor in (p for group in optimizer.param_groups for p in group["params"]):
        if tensor not in parameters and not by_memory.get(_memory(local(tensor))):
            raise ShoalError(
                "the optimizer trains a parameter that is not in the model; pass a module that "
                "holds all of them, such as an nn.ModuleDict."
            )
        found[tensor] = tensor if tensor in parameters else by_memory[_memory(local(tensor))].pop(0)
    return found


def _memory(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape


def named_groups(model: nn.Module, optimizer: Optimizer) -> list[dict[str, Tensor]]:
    """Return each of the optimizer's groups of parameters, by their names in the model."""
    in_model: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    names = {tensor: in_model[source] for tensor, source in _sources(model, optimizer).items()}
    return [{names[p]: p for p in group["params"]} for group in optimizer.param_groups]


def state_placement(shape: Sequence[int], of: Sequence[int], placement: Placement) -> Placement:
    """Place optimizer state like its parameter, of shape `of`, wherever their sizes match.

    The two shapes are both whole or both local.
    """
    dims = placement.dims if len(shape) == len(of) else {}
    split = {axis: dim for axis, dim in dims.items() if shape[dim] == of[dim]}
    whole = [placement.shape[d] if d in split.values() else size for d, size in enumerate(shape)]
    return replace(placement, shape=whole, dims=split)


def kind_of(optimizer: Optimizer) -> str:
    return type(optimizer.inner if isinstance(optimizer, Whole | Offloaded) else optimizer).__name__


def state_homes(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, Placement]:
    """Return for each parameter the placement of state that has its shape."""
    where = placements(model)
    where |= {tensor: where[source] for tensor, source in _sources(model, optimizer).items()}
    if not isinstance(optimizer, Whole):
        return where
    return {p: optimizer._state_placement(p) if where[p].is_split else where[p] for p in where}


def region_of(placement: Placement) -> str:
    """Return the end of a key for state of only that part, such as "@0:8,0:4"."""
    return "@" + ",".join(f"{part.start}:{part.stop}" for part in placement.index())


def _placed_state(
    key: str, value: Tensor, parameter: Tensor, home: Placement
) -> tuple[str, Placed]:
    if isinstance(value, DTensor):
        value = value.redistribute(placements=settled(value.placements))
        return key, (local(value), placement_of(value))
    if isinstance(parameter, DTensor) or not home.dims:
        return key, (value, replace(home, shape=value.shape, dims={}))
    placement = state_placement(value.shape, parameter.shape, home)
    if value.dim() and placement.dims != home.dims:  # Such as Adafactor's means over a part's rows.
        assert home.mesh is not None
        owner = home.mesh.rank if home.is_first_replica() else -1
        return key + region_of(home), (value, Placement(value.shape, home.mesh, owner=owner))
    return key, (value, placement)


def live_value(field: str, part: Tensor, parameter: Tensor, placement: Placement) -> Tensor:
    """Return a part of some state, as an optimizer of that parameter keeps it."""
    if not isinstance(parameter, DTensor) or (not part.dim() and field in _COUNTERS):
        return part
    if not part.dim() and parameter.dim():
        return part
    return as_dtensor(part.to(parameter.device), placement, parameter.device_mesh)


def optimizer_state(
    model: nn.Module, optimizer: Optimizer
) -> tuple[dict[str, Placed], dict[str, Any]]:
    """Return the optimizer's tensors, and the rest of its state in a form for JSON."""
    homes, groups = state_homes(model, optimizer), named_groups(model, optimizer)
    tensors: dict[str, Placed] = {}
    plain: dict[str, dict[str, Any]] = {}
    for name, parameter in (item for group in groups for item in group.items()):
        home = homes[parameter]
        for field, value in optimizer.state.get(parameter, {}).items() if home.here else ():
            if isinstance(value, Tensor):
                key, placed = _placed_state(f"optimizer/{name}/{field}", value, parameter, home)
                tensors[key] = placed
            else:
                plain.setdefault(name, {})[field] = value
    settings = [
        {
            **{k: v.tolist() if isinstance(v, Tensor) else v for k, v in options.items()},
            "params": list(group),
        }
        for options, group in zip(optimizer.param_groups, groups, strict=True)
    ]
    return tensors, {"kind": kind_of(optimizer), "groups": settings, "state": plain}
