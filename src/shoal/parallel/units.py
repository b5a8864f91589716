"""Which weights FSDP2 gathers together, and along which dimension it shards each.

A unit has one dtype and one group. A block's unit takes its largest kind of weight, and a layer of
another kind gets its own. What is left, such as a scalar, stays whole on every rank.
"""

from collections import Counter

import torch
from torch import Tensor, nn

from shoal.distributed import Layout
from shoal.parallel.precision import Precision
from shoal.parallel.protocols import RunsInHalf

Dims = dict[Tensor, dict[str, int]]

DENSE_AXES, EXPERT_AXES = ("fsdp", "ep", "cp"), ("fsdp", "cp")
# A smaller layer is not worth collectives of its own.
_LEAST_ELEMENTS = 1 << 16


def _shard_dim(parameter: Tensor, dims: dict[str, int], layout: Layout) -> int | None:
    """FSDP2 takes uneven shards only of dimension 0, and cuts them as DTensor does on one axis."""
    if not (parameter.is_floating_point() or parameter.is_complex()) or not parameter.numel():
        return None
    ranks = layout.size(*(EXPERT_AXES if "ep" in dims else DENSE_AXES))
    for dim, size in enumerate(parameter.shape):
        if (
            dim != dims.get("ep")
            and size % (ranks * (layout.tp if dim == dims.get("tp") else 1)) == 0
        ):
            return dim
    return 0 if parameter.dim() and layout.size("ep", "cp") == 1 else None


def assign_units(
    model: nn.Module, layout: Layout, blocks: list[nn.Module], dims: Dims, precision: Precision
) -> tuple[dict[nn.Module, list[Tensor]], set[Tensor]]:
    """Each unit's parameters by its module, and those gathered in half precision; adds to `dims`.

    Parameters outside the blocks, or shared between them, belong to the model itself.
    """
    homes: dict[Tensor, nn.Module] = {}
    owners: dict[Tensor, set[nn.Module]] = {}

    def visit(module: nn.Module, home: nn.Module) -> None:
        home = module if module in blocks else home
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, set()).add(module)
            if homes.setdefault(parameter, home) is not home:
                homes[parameter] = model
        for child in module.children():
            visit(child, home)

    visit(model, model)
    cuts = {p: dim for p in homes if (dim := _shard_dim(p, dims[p], layout)) is not None}
    halved = {
        p for p in cuts if p.dtype == torch.float32 and all(map(precision.gather_dtype, owners[p]))
    }
    kinds = {p: ("ep" in dims[p], p.dtype, p in halved) for p in cuts}
    sizes: dict[nn.Module, Counter[tuple[bool, torch.dtype, bool]]] = {}
    for parameter, kind in kinds.items():
        sizes.setdefault(homes[parameter], Counter())[kind] += parameter.numel()
    largest = {home: max(each, key=lambda k: (not k[0], each[k])) for home, each in sizes.items()}

    units: dict[nn.Module, list[Tensor]] = {}
    for parameter, kind in kinds.items():
        module, (layer, *others) = homes[parameter], owners[parameter]
        if kind != largest[module]:
            own = [p for p in layer.parameters(recurse=False) if p in kinds]
            is_callable = type(layer).forward is not nn.Module.forward
            is_leaf = isinstance(layer, RunsInHalf) or next(layer.children(), None) is None
            alone = not others and layer is not module and is_leaf
            worth = kind[0] or sum(p.numel() for p in own) >= _LEAST_ELEMENTS
            if not (is_callable and alone and worth and all(kinds[p] == kind for p in own)):
                continue
            module = layer
        units.setdefault(module, []).append(parameter)
        axes = (a for a in (EXPERT_AXES if kind[0] else DENSE_AXES) if layout.size(a) > 1)
        dims[parameter] |= dict.fromkeys(axes, cuts[parameter])
    return units, halved
