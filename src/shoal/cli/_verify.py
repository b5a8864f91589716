"""shoal verify."""

import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from shoal.cli._train import parse_recipe
from shoal.devices._host import keep_freed_memory, share_threads
from shoal.devices._registry import select_device
from shoal.errors import PeerError, ShoalError
from shoal.launch._processes import environment_of_one, launch
from shoal.launch._worker import Failure, has_launcher
from shoal.parallel._mesh import init
from shoal.parallel._rendezvous import Place
from shoal.training._plan import Plan, plan_run
from shoal.verification._function import DIFFERS
from shoal.verification._steps import compare, record

# Where the one process leaves its results. A process that has no rank is asked to write them.
_FOLDER_VARIABLE = "SHOAL_VERIFY_FOLDER"
_USUAL_STEPS, _MOST_STEPS = 3, 20


def verification_plan(
    arguments: list[str], folder: Path, place: Place | None, alone: bool = False
) -> Plan:
    """In fp64 where the device allows, for a few steps, and in no folder of the user's."""
    kind, config = parse_recipe([*arguments, "--out", str(folder / "run")], "verify")
    chosen = any(argument.startswith("--precision") for argument in arguments)
    if not chosen and "fp64" in select_device(config.device).precisions():
        config = replace(config, precision="fp64")
    few = config.steps if config.steps and config.steps <= _MOST_STEPS else _USUAL_STEPS
    config = replace(config, stop_at=config.stop_at or few)
    return plan_run(
        kind,
        replace(config, layout=None, nproc=None, recompute=None, compile=False)
        if alone
        else config,
        place,
    )


def _record(arguments: list[str], folder: Path) -> None:
    plan = verification_plan(arguments, folder, None, alone=True)
    record(plan, init(device=plan.device.name), folder)


def verify_command(arguments: list[str]) -> Failure | None:
    keep_freed_memory()
    place, given, log = (
        Place.from_environment(),
        os.environ.get(_FOLDER_VARIABLE),
        logging.getLogger("shoal"),
    )
    log.disabled = given is not None
    if given and place is None:
        _record(arguments, Path(given))
        return None
    with tempfile.TemporaryDirectory(prefix="shoal-") as scratch:
        folder, command = Path(given or scratch), ["-P", "-m", "shoal", "verify", *arguments]
        plan = verification_plan(arguments, folder, place)
        if plan.layout.size() == 1 and not (plan.config.recompute or plan.config.compile):
            raise ShoalError("shoal verify has no layout to check; give one, as in --layout dp=2.")
        if place is None:
            log.disabled = True
            _record(arguments, folder)
            return launch(command, plan.layout.size(), {_FOLDER_VARIABLE: scratch})
        if place.rank == 0 and not has_launcher():
            # In a process of its own, where the user's code sees neither a rank nor a group.
            environment = environment_of_one() | {_FOLDER_VARIABLE: scratch}
            if subprocess.run([sys.executable, *command], env=environment).returncode:
                raise PeerError("the run on one process failed; mend that first.")
        share_threads(place.local_size)
        mesh = init(str(plan.layout), device=plan.device.name, timeout=plan.config.timeout)
        report = compare(plan, mesh, folder)
    if mesh.rank != 0:
        return None
    print(report.table())
    if report.first_difference:
        return Failure(1, f"{plan.layout} {DIFFERS}: {report.first_difference}.")
    print(
        f"\n{plan.layout} follows one process within {report.tolerance:g}, in {report.precision}."
    )
    return None
