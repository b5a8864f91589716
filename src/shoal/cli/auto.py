"""What the planner chooses for a run: --layout auto, and a micro-batch that fits."""

import json
import logging
import subprocess
from dataclasses import replace
from typing import Any

from shoal.children import SHOAL, environment_of_one, start_child
from shoal.cli.arguments import taken_out
from shoal.devices import select_device
from shoal.distributed import Place
from shoal.errors import ShoalError
from shoal.training import RunSpec, TrainConfig, surely_fits

CHOSEN = ("--layout", "--micro-batch", "--recompute")


# Of the memory. A GPU needs the rest for its context, and a host for all else that runs on it.
_USED_OF_GPU, _USED_OF_HOST = 0.9, 0.6

log = logging.getLogger("shoal")


def _planned(arguments: list[str], place: Place | None) -> tuple[list[dict[str, Any]], str]:
    """Return the planner's choices and its notes, or no choices and why it cannot plan.

    It has a process of its own, since a trace pretends to be in a process group.
    """
    size = ["--nproc", str(place.size), "--per-machine", str(place.local_size)] if place else []
    environment = {k: v for k, v in environment_of_one().items() if "TORCHELASTIC" not in k}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*SHOAL, "plan", *arguments, *size, "--json"]
    with start_child(command, environment, **pipes) as child:
        try:
            listing, notes = child.communicate()
        finally:
            child.kill()
    if child.returncode:
        last = "".join(notes.strip().splitlines()[-1:]) or f"it ended with {child.returncode}."
        return [], last.removeprefix("shoal: ")
    return json.loads(listing[listing.rfind("\n[") + 1 :]), notes  # A recipe may print too.


def _options_of(choice: dict[str, Any]) -> tuple[list[str], str]:
    """Return its micro-batch and recomputation as options, and as words with its estimates."""
    options = ["--micro-batch", str(choice["micro_batch"]), "--recompute", str(choice["recompute"])]
    shown = " ".join(options if choice["recompute"] else options[:2])
    estimates = f"{choice['peak_gib']:.3g} GiB and {choice['step_seconds']:.3g} s a step"
    return options, f"{shown}, for an estimated {estimates}"


def with_chosen_layout(arguments: list[str], config: TrainConfig, place: Place | None) -> list[str]:
    """Return the arguments of `shoal train`, with the planner's first choice for the devices at
    hand.
    """
    select_device(config.device, place.local_size if place else config.nproc or 1)
    ranked, notes = _planned(arguments, place)
    if not (ranked and ranked[0]["fits"]):
        if "Nothing fits" not in notes:
            raise ShoalError(f"--layout auto cannot plan: {notes}")
        advice = " ".join(notes[notes.find("Nothing fits") :].split())
        raise ShoalError(f"--layout auto finds no layout for these devices. {advice}")
    layout, (options, words) = ["--layout", ranked[0]["layout"]], _options_of(ranked[0])
    log.info(f"--layout auto chose {' '.join(layout)} {words}")
    return [*taken_out(arguments, CHOSEN)[1], *layout, *options]


def fit_memory(arguments: list[str], spec: RunSpec, place: Place | None) -> list[str]:
    """Give a run that may not fit a micro-batch and recomputation, and return them as options.

    The choice rests on the device's total memory and not on what is free, so it always repeats.
    """
    config, device = spec.config, spec.device
    room = device._total_memory() * _USED_OF_GPU
    if device.name == "cpu":
        processes = place.local_size if place else spec.layout.size()
        room = device._total_memory() * _USED_OF_HOST / processes
    if config.micro_batch or not room or surely_fits(spec, room):
        return []
    fixed = ["--layout", str(spec.layout), "--memory", str(room / 2**30)]
    fixed += ["--recompute", config.recompute] if config.recompute else []
    ranked, notes = _planned([*taken_out(arguments, CHOSEN)[1], *fixed], place)
    if not ranked:
        log.warning(f"If memory runs out, give a --micro-batch; none was chosen, as {notes}")
        return []
    (options, words), choice = _options_of(ranked[0]), ranked[0]
    log.info(
        f"{'To fit in memory' if choice['fits'] else 'Memory is short, so'} Shoal chose {words}"
    )
    spec.recipe.config = replace(
        config, micro_batch=choice["micro_batch"], recompute=choice["recompute"]
    )
    return options
