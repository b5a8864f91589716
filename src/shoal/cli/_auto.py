"""--layout auto."""

import json
import logging
import subprocess
from typing import Any

from shoal._children import SHOAL, environment_of_one, start_child
from shoal.cli._arguments import taken_out
from shoal.devices import select_device
from shoal.distributed import Place
from shoal.errors import ShoalError
from shoal.training import TrainConfig

CHOSEN = ("--layout", "--micro-batch", "--recompute")


def _first_choice(arguments: list[str]) -> dict[str, Any]:
    """In a process of its own, since a trace pretends to be in a process group."""
    environment = {k: v for k, v in environment_of_one().items() if "TORCHELASTIC" not in k}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*SHOAL, "plan", *arguments, "--json"]
    with start_child(command, environment, **pipes) as child:
        try:
            listing, notes = child.communicate()
        finally:
            child.kill()
    if child.returncode:
        last = "".join(notes.strip().splitlines()[-1:]) or f"it ended with {child.returncode}."
        raise ShoalError(f"--layout auto cannot plan: {last.removeprefix('shoal: ')}")
    ranked = json.loads(listing[listing.rfind("\n[") + 1 :])  # A recipe may print too.
    if not (ranked and ranked[0]["fits"]):
        advice = " ".join(notes[notes.find("Nothing fits") :].split())
        raise ShoalError(f"--layout auto finds no layout for these devices. {advice}")
    return dict(ranked[0])


def with_chosen_layout(arguments: list[str], config: TrainConfig, place: Place | None) -> list[str]:
    """The arguments of `shoal train`, with the planner's first choice for the devices at hand."""
    select_device(config.device, place.local_size if place else config.nproc or 1)
    size = ["--nproc", str(place.size), "--per-machine", str(place.local_size)] if place else []
    first = _first_choice([*arguments, *size])
    chosen = ["--layout", first["layout"], "--micro-batch", str(first["micro_batch"])]
    recompute = ["--recompute", str(first["recompute"])]
    logging.getLogger("shoal").info(
        f"--layout auto chose {' '.join(chosen + recompute * bool(first['recompute']))}, for an "
        f"estimated {first['peak_gib']:.3g} GiB and {first['step_seconds']:.3g} s a step"
    )
    return [*taken_out(arguments, CHOSEN)[1], *chosen, *recompute]
