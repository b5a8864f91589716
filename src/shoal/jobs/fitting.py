"""What the planner chooses for a run: --layout auto, and a micro-batch that fits."""

import json
import logging
import subprocess
from dataclasses import replace
from typing import Any

from shoal.children import environment_of_one, start_child
from shoal.devices import select_device
from shoal.distributed import Place
from shoal.errors import ShoalError
from shoal.launch import Job
from shoal.training import RunSpec, TrainConfig, surely_fits
from shoal.usage import flag_of

# Of the memory. A GPU needs the rest for its context, and a host for all else that runs on it.
_USED_OF_GPU, _USED_OF_HOST = 0.9, 0.6

log = logging.getLogger("shoal")


def _planned(job: Job, place: Place | None) -> tuple[list[dict[str, Any]], str]:
    """Return the planner's choices and its notes, or no choices and why it cannot plan.

    It has a process of its own, since a trace pretends to be in a process group.
    """
    size = {"nproc": place.size, "per_machine": place.local_size} if place else {}
    environment = {k: v for k, v in environment_of_one().items() if "TORCHELASTIC" not in k}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = replace(job, command="plan").with_options(**size, json=True).arguments()
    with start_child(command, environment, **pipes) as child:
        try:
            listing, notes = child.communicate()
        finally:
            child.kill()
    if child.returncode:
        last = "".join(notes.strip().splitlines()[-1:]) or f"it ended with {child.returncode}."
        return [], last.removeprefix("shoal: ")
    return json.loads(listing[listing.rfind("\n[") + 1 :]), notes  # A recipe may print too.


def _options_of(choice: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return its micro-batch and recomputation as options, and as words with its estimates."""
    options = {name: choice[name] for name in ("micro_batch", "recompute")}
    shown = " ".join(f"{flag_of(name)} {value}" for name, value in options.items() if value)
    time = f" and {seconds:.3g} s a step" if (seconds := choice["step_seconds"]) else ""
    return options, f"{shown}, for an estimated {choice['peak_gib']:.3g} GiB{time}"


def with_chosen_layout(job: Job, config: TrainConfig, place: Place | None) -> Job:
    """Return the job with the planner's first choice for the devices at hand."""
    select_device(config.device, place.local_size if place else config.nproc or 1)
    ranked, notes = _planned(job, place)
    if not (ranked and ranked[0]["fits"]):
        if "Nothing fits" not in notes:
            raise ShoalError(f"--layout auto cannot plan: {notes}")
        advice = " ".join(notes[notes.find("Nothing fits") :].split())
        raise ShoalError(f"--layout auto finds no layout for these devices. {advice}")
    layout, (options, words) = ranked[0]["layout"], _options_of(ranked[0])
    log.info(f"--layout auto chose --layout {layout} {words}")
    return job.with_options(layout=layout, **options)


def fit_memory(job: Job, spec: RunSpec, place: Place | None) -> Job:
    """Give a run that may not fit a micro-batch and recomputation, and return its job with them.

    The choice rests on the device's total memory and not on what is free, so it always repeats.
    """
    config, device = spec.config, spec.device
    room = device._total_memory() * _USED_OF_GPU
    if device.name == "cpu":
        processes = place.local_size if place else spec.layout.size()
        room = device._total_memory() * _USED_OF_HOST / processes
    if config.micro_batch or not room or surely_fits(spec, room):
        return job
    free = {k: v for k, v in job.options.items() if k not in ("micro_batch", "recompute")}
    fixed: dict[str, Any] = {"layout": str(spec.layout), "memory": room / 2**30}
    fixed |= {"recompute": config.recompute} if config.recompute else {}
    ranked, notes = _planned(replace(job, options=free | fixed), place)
    if not ranked:
        log.warning(f"If memory runs out, give a --micro-batch; none was chosen, as {notes}")
        return job
    (options, words), choice = _options_of(ranked[0]), ranked[0]
    log.info(
        f"{'To fit in memory' if choice['fits'] else 'Memory is short, so'} Shoal chose {words}"
    )
    spec.recipe.config = replace(config, **options)
    return job.with_options(**options)
