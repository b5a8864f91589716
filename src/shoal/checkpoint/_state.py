"""Names the state of a model and its optimizer in a way that no layout changes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.errors import ShoalError
from shoal.parallel import Placement, placements

Placed = tuple[Tensor, Placement]


def model_tensors(model: nn.Module) -> dict[str, Placed]:
    """The live parameters and persistent buffers; a tied one only under its first name."""
    where = placements(model)
    found: dict[Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise ShoalError(f"{name} is not a tensor and cannot be saved; put it in extra=.")
        found.setdefault(tensor, f"model/{name}")
    return {
        key: (tensor, where.get(tensor, Placement(tensor.shape))) for tensor, key in found.items()
    }


def named_groups(model: nn.Module, optimizer: Optimizer) -> list[dict[str, Tensor]]:
    """Each of the optimizer's groups of parameters, by their names in the model."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    if any(p not in names for group in optimizer.param_groups for p in group["params"]):
        raise ShoalError(
            "the optimizer trains a parameter that is not in the model; pass a module that holds "
            "all of them, such as an nn.ModuleDict."
        )
    return [{names[p]: p for p in group["params"]} for group in optimizer.param_groups]


def state_placement(shape: Sequence[int], of: Sequence[int], placement: Placement) -> Placement:
    """Optimizer state is split like its parameter, of shape `of`, wherever their sizes match.

    The two shapes are both whole or both local.
    """
    dims = placement.dims if len(shape) == len(of) else {}
    split = {axis: dim for axis, dim in dims.items() if shape[dim] == of[dim]}
    whole = [placement.shape[d] if d in split.values() else size for d, size in enumerate(shape)]
    return replace(placement, shape=whole, dims=split)


def optimizer_state(
    model: nn.Module, optimizer: Optimizer
) -> tuple[dict[str, Placed], dict[str, Any]]:
    """The optimizer's tensors, and the rest of its state in a form for JSON."""
    where, groups = placements(model), named_groups(model, optimizer)
    tensors: dict[str, Placed] = {}
    plain: dict[str, dict[str, Any]] = {}
    for name, parameter in (item for group in groups for item in group.items()):
        for field, value in (
            optimizer.state.get(parameter, {}).items() if where[parameter].here else ()
        ):
            if isinstance(value, Tensor):
                placement = state_placement(value.shape, parameter.shape, where[parameter])
                tensors[f"optimizer/{name}/{field}"] = value, placement
            else:
                plain.setdefault(name, {})[field] = value
    settings = [
        {
            **{k: v.tolist() if isinstance(v, Tensor) else v for k, v in options.items()},
            "params": list(group),
        }
        for options, group in zip(optimizer.param_groups, groups, strict=True)
    ]
    return tensors, {"kind": type(optimizer).__name__, "groups": settings, "state": plain}
