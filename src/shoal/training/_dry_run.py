"""--dry-run: a run's size, length and memory, without its weights or its processes."""

import math
from collections.abc import Iterator

from torch import nn

from shoal.data import Mixture
from shoal.distributed import Layout
from shoal.nn.moe import MoE
from shoal.nn.transformers import idle_parameters
from shoal.parallel import tables
from shoal.training._model import built_model, split_of
from shoal.training._recipe import short_name
from shoal.training._run_spec import RunSpec


def _size(count: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB")):
        if count >= 2**power:
            return f"{count / 2**power:,.2f} {unit}"
    return f"{count / 2**10:,.2f} KiB"


def active_parameters(model: nn.Module) -> int:
    """Those that one token uses."""
    idle = sum(
        stack.numel() // len(stack) * (len(stack) - layer.router.routing.top_k)
        for layer in model.modules()
        if isinstance(layer, MoE)
        for stack in layer.experts.parameters()
    )
    return (
        sum(parameter.numel() for parameter in model.parameters()) - idle - idle_parameters(model)
    )


def held_bytes(spec: RunSpec, model: nn.Module) -> tuple[int, int]:
    """The weights of the process that holds the most, and how much of that is trained."""
    layout: Layout = spec.layout
    split, stages = split_of(spec.recipe, model, layout), [(0, 0)] * layout.pp
    for parameter in model.parameters():
        shape = list(parameter.shape)
        for axis, dim in split.dims[parameter].items():
            shape[dim] = -(-shape[dim] // layout.size(axis))
        size, home = math.prod(shape) * parameter.element_size(), split.tensor_stages.get(parameter)
        for stage in range(layout.pp) if home is None else [home]:
            weights, trained = stages[stage]
            stages[stage] = weights + size, trained + size * parameter.requires_grad
    return max(stages)


def describe_length(spec: RunSpec) -> Iterator[str]:
    config, (unit, per_sample) = spec.config, spec.recipe._throughput()
    samples, data = spec.steps * config.batch, spec.training
    yield from spec.recipe._describe_data()
    yield (
        f"{spec.steps:,} steps of {config.batch * per_sample:,} {unit} make "
        f"{samples * per_sample:,} {unit}, or {samples / len(data):,.2f} epochs; "
        f"{len(spec.validation) * per_sample:,} {unit} for validation"
    )
    if isinstance(data, Mixture):
        for path, part, share in zip(config.data, data.parts, data.shares, strict=True):
            yield f"  {share:.1%} from {path}, in {samples * share / len(part):,.2f} epochs"


def describe(spec: RunSpec) -> Iterator[str]:
    model, config = built_model(spec.recipe, outline=True), spec.config
    total = sum(parameter.numel() for parameter in model.parameters())
    weights, trained = held_bytes(spec, model)
    yield f"Dry run of {short_name(spec.recipe._name)} on {spec.layout}, in {config.precision}"
    learning = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    some = f", {learning:,} trained" if learning < total else ""
    yield f"Parameters: {total:,} in total, {active_parameters(model):,} active{some}"
    yield from describe_length(spec)
    yield f"Memory per process, for the fullest of {spec.layout.size():,}:"
    parts = {"weights": weights, "gradients": trained, "optimizer state": 2 * trained}
    for name, count in {**parts, "total": sum(parts.values())}.items():
        yield f"  {name:<16}{_size(count):>14}"
    others = "Activations" + " and table rows" * bool(tables(model))
    yield f"{others} come on top; --micro-batch and --recompute shrink the activations."
