"""--dry-run: a run's size, length, memory and time, without its weights or its processes."""

from collections.abc import Iterator

from torch import nn

from shoal.devices import select_device
from shoal.errors import ShoalError
from shoal.nn import parameter_count, trained_count
from shoal.nn.moe import MoE
from shoal.nn.transformers import idle_parameters
from shoal.planning.estimate import Choice, Estimator
from shoal.planning.hardware import GPUS, Hardware, hardware_at_hand
from shoal.planning.sizes import stages_of
from shoal.planning.wording import duration_of, size_of
from shoal.row_parameters import tables
from shoal.training import RunSpec, describe_length, short_name


def active_parameters(model: nn.Module) -> int:
    """Return the number of parameters that one token uses."""
    idle = sum(
        stack.numel() // len(stack) * (len(stack) - layer.router.routing.top_k)
        for layer in model.modules()
        if isinstance(layer, MoE)
        for stack in layer.experts.parameters()
    )
    return parameter_count(model) - idle - idle_parameters(model)


def _likely_hardware(spec: RunSpec, needed: float) -> Hardware:
    """Return what is at hand, unless the run is evidently meant for a cluster."""
    try:
        hardware = hardware_at_hand(select_device(spec.config.device), spec.layout.size())
    except ShoalError:
        return GPUS["h100"]
    is_too_small = hardware.threads and needed > hardware.room and spec.config.device == "auto"
    return GPUS["h100"] if is_too_small else hardware


def describe(spec: RunSpec) -> Iterator[str]:
    estimator, layout = Estimator(spec, GPUS["h100"]), spec.layout
    parts = max(stages_of(spec.recipe, model := estimator.model, layout)).parts()
    estimator.hardware = hardware = _likely_hardware(spec, sum(parts.values()))
    estimator.spec = spec = spec.for_device(hardware.has_bf16)
    config = spec.config
    total = parameter_count(model)
    yield f"Dry run of {short_name(spec.recipe.recipe_name)} on {layout}, in {config.precision}"
    learning = trained_count(model)
    some = f", {learning:,} trained" if learning < total else ""
    yield f"Parameters: {total:,} in total, {active_parameters(model):,} active{some}"
    yield from describe_length(spec)
    yield f"Memory per process, for the fullest of {layout.size():,}:"
    for name, count in {**parts, "total": sum(parts.values())}.items():
        yield f"  {name:<16}{size_of(count):>14}"

    usual = -(-estimator.share(layout) // (2 * layout.pp if layout.pp > 1 else 1))
    try:
        found = estimator.estimate(Choice(layout, config.micro_batch or usual, config.recompute))
    except ShoalError as error:
        yield f"Activations come on top: {str(error).rpartition('; ')[0]}."
        return
    offloaded = "".join(
        f", less the offloaded {name}" for name in config.offload if not hardware.threads
    )
    rows = "; table rows come on top" * bool(tables(model))
    yield f"Estimated peak with activations and buffers{offloaded}: {size_of(found.peak)}{rows}"
    if hardware.tells_time:
        step, whole = (duration_of(found.step_seconds * steps) for steps in (1, spec.steps))
        yield f"Estimated time on {hardware.name}: {step} for a step, and {whole} for the run"
    if not found.fits:
        yield f"Each has room for only {size_of(hardware.room)}; shoal plan finds what fits."
