"""Estimates, as the commands print them."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from shoal.planning.estimate import Estimate
from shoal.planning.hardware import GIB, REACHED, Hardware
from shoal.planning.search import MOST_GPUS, Search
from shoal.training import short_name


def size_of(count: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB")):
        if count >= 2**power:
            return f"{count / 2**power:,.2f} {unit}"
    return f"{count / 2**10:,.2f} KiB"


def duration_of(seconds: float) -> str:
    for length, unit in ((86400, "days"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds * 1000:,.1f} ms"


def as_json(estimate: Estimate, steps: int, hardware: Hardware) -> dict[str, Any]:
    layout, micro_batch, recompute = estimate.choice
    seconds = estimate.step_seconds if hardware.tells_time else None
    return {
        "layout": str(layout),
        "micro_batch": micro_batch,
        "recompute": recompute,
        "peak_gib": estimate.peak / GIB,
        "host_gib": estimate.host / GIB,
        "fits": bool(estimate.fits),
        "step_seconds": seconds,
        "run_seconds": seconds and seconds * steps,
        "memory_gib": {name: size / GIB for name, size in estimate.memory.items()},
    }


def rates_of(hardware: Hardware, precision: str) -> str:
    rates = {"fp32": hardware.single_tflops, "fp64": hardware.double_tflops}
    rate = f"{rates.get(precision, hardware.half_tflops):.3g} TFLOP/s in {precision}"
    links = (
        f"{hardware.within_gbs:.3g} GB/s to its neighbours and {hardware.between_gbs:g} between "
        f"machines of {hardware.per_machine}"
    )
    return f"{REACHED:.0%} of {rate}, {hardware.memory_gbs:,.0f} GB/s of memory, {links}"


def _table(ranked: Sequence[Estimate], steps: int, with_times: bool) -> Iterator[str]:
    rows = [["layout", "micro-batch", "recompute", "peak", "step", f"{steps:,} steps"]]
    for each in ranked:
        (layout, micro_batch, recompute), seconds = each.choice, each.step_seconds
        figures = size_of(each.peak), duration_of(seconds), duration_of(seconds * steps)
        rows.append([str(layout), str(micro_batch), recompute or "no", *figures])
    rows = rows if with_times else [row[:-2] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        yield "   ".join([f"  {first:<{widths[0]}}", *cells])


def _command(arguments: Sequence[str], estimate: Estimate) -> str:
    layout, micro_batch, recompute = estimate.choice
    options = ["--layout", str(layout), "--micro-batch", str(micro_batch)]
    options += ["--recompute", recompute] if recompute else []
    return "  " + shlex.join(["shoal", "train", *arguments, *options])


def describe_plan(
    search: Search, gpus: int, ranked: Sequence[Estimate], arguments: Sequence[str]
) -> Iterator[str]:
    """Yield a plan's lines. `arguments` are those of `shoal train` that it does not choose."""
    spec, hardware = search.estimator.spec, search.estimator.hardware
    config, kind = spec.config, "process(es) on this machine" if hardware.threads else hardware.name
    name = short_name(spec.recipe.recipe_name)
    yield f"Estimates for {name} on {gpus:,} {kind}. Nothing was run."
    room = f"Each has room for {size_of(hardware.room)}"
    if hardware.tells_time:
        yield f"{room}, and reaches {rates_of(hardware, config.precision)}."
    else:
        yield f"{room}. Times are estimated only for GPUs, as with --card h100."
    if ranked:
        yield from ("", *_table(ranked, spec.steps, hardware.tells_time), "")
        parts = (f"{size_of(size)} of {name}" for name, size in ranked[0].memory.items() if size)
        yield f"The first holds {', '.join(parts)}."
        if ranked[0].host:
            yield f"Each process also keeps {size_of(ranked[0].host)} in its host's memory."
    if ranked and ranked[0].fits:
        total, parts_of_step = ranked[0].step_seconds, ranked[0].seconds.items()
        shares = ", ".join(f"{seconds / total:.0%} {name}" for name, seconds in parts_of_step)
        yield f"Its step is {shares}:" if hardware.tells_time else "It is likely the fastest:"
        yield _command(arguments, ranked[0])
    elif not ranked:
        yield f"No layout of this model and --batch {config.batch} has {gpus:,} processes."
    if not (ranked and ranked[0].fits):
        yield from describe_shortage(search, gpus, arguments)
    if config.precision == "fp32" and hardware.tells_time:
        gain = hardware.half_tflops / hardware.single_tflops
        yield f"--precision bf16 multiplies {gain:.0f}x as fast."


def describe_shortage(search: Search, gpus: int, arguments: Sequence[str]) -> Iterator[str]:
    """Say that nothing fits on so many GPUs, and what would."""
    yield from _describe_larger(search, arguments)
    if packed := search.quantized(gpus):
        yield f"With --quantize nf4 it fits on {gpus:,}, at {size_of(packed.peak)}:"
        yield _command([*arguments, "--quantize", "nf4"], packed)


def _describe_larger(search: Search, arguments: Sequence[str]) -> Iterator[str]:
    if search.estimator.hardware.threads:
        yield "Nothing fits in this machine's memory; plan for GPUs, with --gpus and --card."
        return
    if (fewest := search.fewest_gpus()) is None:
        yield f"Nothing fits, nor on up to {MOST_GPUS:,} GPUs; try larger ones."
    else:
        gpus, peak = fewest.choice.layout.size(), size_of(fewest.peak)
        yield f"Nothing fits. The fewest that would are {gpus:,} GPUs, at {peak} each:"
        yield _command(arguments, fewest)
        yield f"That is their leanest layout; --gpus {gpus} looks for faster ones."
    if len(search.estimator.spec.config.offload) < 2:
        yield "With --offload optimizer activations, fewer may do."
