"""A plan: name patterns, each with how the modules that match it are split."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from shoal.distributed import DENSE_AXES, EXPERT_AXES, Layout
from shoal.errors import ShoalError, _suggest
from shoal.parallel.placement import nearest, own_tensors
from shoal.parallel.precision import Precision
from shoal.parallel.protocols import AuxiliaryLoss, MeshAware, RunsInHalf
from shoal.row_parameters import tables


@dataclass(frozen=True)
class Columns:
    """Over `tp`, split a layer's outputs. Each rank goes on with its own, until a `Rows` layer."""

    gather: bool = False
    """Give every rank the whole output."""


@dataclass(frozen=True)
class Rows:
    """Over `tp`, split a layer's inputs, or an embedding's vocabulary. Every rank gets the sum."""


@dataclass(frozen=True)
class Stage:
    """Over `pp`, share out the matching modules evenly and in order, or put them on one stage.

    Each takes the running activation as its first argument, and returns the next.
    """

    index: int | None = None
    """That one stage; -1 is the last."""


Style = Columns | Rows | Stage
SplitPlan = Mapping[str, Style | tuple[Style, ...]]
Schedule = Literal["1f1b", "interleaved"]

# A smaller layer is not worth collectives of its own.
_LEAST_ELEMENTS = 1 << 16


@dataclass
class Split:
    """What a plan comes to, for one model on one layout."""

    dims: dict[Tensor, dict[str, int]] = field(default_factory=dict)
    tensor_stages: dict[Tensor, int | None] = field(default_factory=dict)
    styles: dict[nn.Module, Columns | Rows] = field(default_factory=dict)
    stages: dict[nn.Module, int] = field(default_factory=dict)
    """Stage n is on place n % pp of that axis, which is what `tensor_stages` gives."""
    blocks: list[nn.Module] = field(default_factory=list)
    """What is gathered at once under `fsdp`, and recomputed at once."""
    units: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    """The modules that `fully_shard` takes, each with the parameters that it shards."""
    halved: set[Tensor] = field(default_factory=set)
    """The parameters that are gathered in half precision."""


def matches(model: nn.Module, plan: SplitPlan) -> list[tuple[str, nn.Module, Style]]:
    """Return the plan's modules in the model's order. Only ** spans parts of a name."""
    named, found = dict(model.named_modules()), []
    for pattern, styles in plan.items():
        regex = re.escape(pattern).replace(r"\*\*", ".+").replace(r"\*", "[^.]*")
        known_name = [pattern] if pattern and pattern in named else None
        names = known_name or [name for name in named if name and re.fullmatch(regex, name)]
        if not names:
            known = dict.fromkeys(re.sub(r"\b[0-9]+\b", "*", name) for name in named if name)
            cure = _suggest(pattern, list(known)[:200]) if known else "it has no submodules."
            raise ShoalError(f"the plan's pattern {pattern} matches no module; {cure}")
        for style in styles if isinstance(styles, tuple | list) else [styles]:
            if not isinstance(style, Style):
                raise ShoalError(
                    f"the plan maps {pattern} to {style!r}; use shoal.Columns(), shoal.Rows() or "
                    "shoal.Stage()."
                )
            found += [(name, named[name], style) for name in names]
    order = {name: place for place, name in enumerate(named)}
    return sorted(found, key=lambda match: order[match[0]])


def feature_dims(name: str, module: nn.Module) -> tuple[int, int, int]:
    """Return the dimensions of the weight's outputs and inputs, and of activations' features."""
    if isinstance(module, nn.Linear):
        return 0, 1, -1
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and module.groups == 1:
        return 0, 1, 1 - module.weight.dim()
    plain = isinstance(module, nn.Embedding) and type(module).forward is nn.Embedding.forward
    if (plain and module.max_norm is None) or type(module).__name__ == "Conv1D":  # transformers'
        return 1, 0, -1
    raise ShoalError(
        f"the plan splits {name}, a {type(module).__name__}; Columns and Rows take a Linear, a "
        "plain Embedding, or a convolution without groups."
    )


def _tensor_splits(
    model: nn.Module, layout: Layout, styled: list[tuple[str, nn.Module, Style]]
) -> Split:
    split, wanted = Split(), dict[nn.Module, Mapping[str, Mapping[str, int]]]()
    for name, module, style in styled:
        if isinstance(style, Stage):
            continue
        outputs, inputs, _ = feature_dims(name, module)
        if layout.tp > 1 and "weight" not in dict(module.named_parameters(recurse=False)):
            raise ShoalError(
                f"the plan splits {name}, whose weight is computed from others, as by weight_norm; "
                "leave it out of the plan."
            )
        if split.styles.setdefault(module, style) != style:
            raise ShoalError(f"the plan splits {name} in two ways; keep one pattern for it.")
        columns = {"weight": {"tp": outputs}, "bias": {"tp": 0}}
        wanted[module] = columns if isinstance(style, Columns) else {"weight": {"tp": inputs}}
    first_names: dict[Tensor, str] = {}
    for prefix, module in model.named_modules():
        asked = (
            module._shard_dims(layout) if isinstance(module, MeshAware) else wanted.get(module, {})
        )
        for name, tensor in own_tensors(module):
            dims = {axis: dim for axis, dim in asked.get(name, {}).items() if layout.size(axis) > 1}
            path = f"{prefix}.{name}".lstrip(".")
            if split.dims.setdefault(tensor, dims) != dims:
                raise ShoalError(
                    f"{path} is tied to {first_names[tensor]}, and they are split differently; "
                    "give an embedding Rows and its head Columns, or leave both out."
                )
            if "tp" in dims and tensor.shape[dims["tp"]] <= -(
                -tensor.shape[dims["tp"]] // layout.tp
            ) * (layout.tp - 1):
                raise ShoalError(
                    f"tp={layout.tp} leaves a process no part of {path}, which has shape "
                    f"{tuple(tensor.shape)}; use a smaller tp."
                )
            first_names.setdefault(tensor, path)
    if layout.tp == 1:
        split.styles = {}
    elif not any("tp" in dims for dims in split.dims.values()):
        raise ShoalError(
            f"tp={layout.tp} has nothing to split; give a plan with shoal.Columns and shoal.Rows."
        )
    return split


def _assign_stages(
    model: nn.Module,
    layout: Layout,
    styled: list[tuple[str, nn.Module, Style]],
    split: Split,
    schedule: Schedule,
) -> None:
    staged = [(name, module, s.index) for name, module, s in styled if isinstance(s, Stage)]
    shared_out = list(dict.fromkeys(module for _, module, index in staged if index is None))
    split.blocks = shared_out or _listed(model)
    if layout.pp == 1:
        return
    count = layout.pp if schedule == "1f1b" else 2 * layout.pp
    for name, module, index in staged:
        if index is not None and not -layout.pp <= index < layout.pp:
            raise ShoalError(f"the plan puts {name} on stage {index}, and pp={layout.pp} has none.")
        if any(other.startswith(f"{name}.") for other, _, _ in staged):
            raise ShoalError(f"the plan has a Stage inside the Stage {name}; keep the outer one.")
        if index is None:
            split.stages[module] = shared_out.index(module) * count // len(shared_out)
        else:  # Of a process's two stages, the first is for 0, and the second for the others.
            split.stages[module] = index % layout.pp and index % layout.pp + count - layout.pp
    if 0 < len(shared_out) < count or len(set(split.stages.values())) < count:
        needs = "a block for each stage" if count == layout.pp else f"{count} blocks for {schedule}"
        raise ShoalError(
            f"pp={layout.pp} needs {needs}, and there are {len(shared_out)}; use a "
            f"smaller pp{'' if staged else ', or give a plan with shoal.Stage()'}."
        )

    def visit(module: nn.Module, stage: int | None) -> None:
        stage = split.stages[module] % layout.pp if module in split.stages else stage
        if stage is None and isinstance(module, AuxiliaryLoss):
            raise ShoalError("an MoE layer is outside every stage; add its block to the plan.")
        for _, tensor in own_tensors(module):
            if split.tensor_stages.setdefault(tensor, stage) != stage:
                split.tensor_stages[tensor] = None
        for child in module.children():
            visit(child, stage)

    visit(model, None)


def _listed(module: nn.Module) -> list[nn.Module]:
    """Return the outermost members of lists, which is where models keep their blocks."""
    found = []
    for child in module.children():
        member = isinstance(module, nn.ModuleList | nn.Sequential)
        callable_ = type(child).forward is not nn.Module.forward
        found += [child] if member and callable_ else _listed(child)
    return list(
        dict.fromkeys(block for block in found if next(block.parameters(), None) is not None)
    )


def _shard_dim(parameter: Tensor, dims: dict[str, int], layout: Layout) -> int | None:
    """Return a dimension that no other axis cuts. FSDP2 takes uneven shards only of the first."""
    is_numeric = parameter.is_floating_point() or parameter.is_complex()
    if not parameter.numel() or not (is_numeric or torch.__version__ >= "2.13"):
        return None
    ranks = layout.size(*(EXPERT_AXES if "ep" in dims else DENSE_AXES))
    free = [dim for dim in range(parameter.dim()) if dim not in dims.values()]
    even = next((dim for dim in free if parameter.shape[dim] % ranks == 0), None)
    return 0 if even is None and 0 in free and layout.size("ep", "cp") == 1 else even


def _assign_units(model: nn.Module, layout: Layout, split: Split, precision: Precision) -> None:
    """Choose what FSDP2 gathers together, which has to have one dtype, group and stage.

    A block takes its largest kind of weight, and a large layer of another kind becomes a unit of
    its own. The rest, such as a scalar or a weight that blocks share, is whole on every rank.
    """
    dims, homes = split.dims, nearest(model, set(split.blocks))
    owners = nearest(model, set(model.modules()))
    cuts = {p: dim for p in homes if (dim := _shard_dim(p, dims[p], layout)) is not None}
    split.halved = {
        p for p in cuts if p.dtype == torch.float32 and all(map(precision.gather_dtype, owners[p]))
    }
    kinds = {
        p: ("ep" in dims[p], p.dtype, p in split.halved, split.tensor_stages.get(p))
        for p in cuts
        if len(homes[p]) == 1
    }
    sizes: dict[nn.Module, Counter[tuple[bool, torch.dtype, bool, int | None]]] = {}
    for parameter, kind in kinds.items():
        for module in homes[parameter] | owners[parameter]:
            sizes.setdefault(module, Counter())[kind] += parameter.numel()
    largest = {home: max(each, key=lambda k: (not k[0], each[k])) for home, each in sizes.items()}

    units = {model, *(home for p in kinds for home in homes[p])}
    for parameter, kind in kinds.items():
        (home,), (layer, *others) = homes[parameter], owners[parameter]
        is_callable = type(layer).forward is not nn.Module.forward
        is_leaf = isinstance(layer, RunsInHalf) or next(layer.children(), None) is None
        is_worth = kind[0] or sizes[layer][kind] >= _LEAST_ELEMENTS
        if kind != largest[home] and is_callable and is_leaf and is_worth and not others:
            units.add(layer)
    split.units = {model: []}
    for parameter, (unit, *others) in nearest(model, units).items():
        if not others and parameter in kinds and kinds[parameter] == largest[unit]:
            split.units.setdefault(unit, []).append(parameter)
            axes = EXPERT_AXES if kinds[parameter][0] else DENSE_AXES
            dims[parameter] |= {axis: cuts[parameter] for axis in axes if layout.size(axis) > 1}


def resolve(
    model: nn.Module,
    layout: Layout,
    plan: SplitPlan | None,
    schedule: Schedule = "1f1b",
    precision: Precision | None = None,
) -> Split:
    """Work out the split, or refuse a layout that the model cannot take. Nothing is changed."""
    if schedule not in (known := get_args(Schedule)):
        raise ShoalError(f"schedule={schedule!r} is unknown; {_suggest(str(schedule), known)}")
    if tables(model) and layout.size("tp", "pp") > 1:
        raise ShoalError("a model with tables cannot be split along tp or pp; use dp or fsdp.")
    if layout.size("fsdp", "pp") > 1 and type(model).forward is nn.Module.forward:
        raise ShoalError(f"fsdp and pp need a model with a forward, unlike {type(model).__name__}.")
    if layout.cp > 1 and not any(hasattr(m, "_splits_sequences") for m in model.modules()):
        raise ShoalError(
            "cp splits the sequences of the recipes gpt and lm, and not of "
            f"{type(model).__name__}; use another axis."
        )
    styled = matches(model, plan or {})
    split = _tensor_splits(model, layout, styled)
    _assign_stages(model, layout, styled, split, schedule)
    if layout.fsdp > 1:
        _assign_units(model, layout, split, precision or Precision())
    return split
