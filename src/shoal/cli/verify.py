"""shoal verify."""

import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from shoal.children import SHOAL, environment_of_one
from shoal.cli.train import recipe_job
from shoal.devices import keep_freed_memory, select_device, share_threads
from shoal.distributed import Place, init
from shoal.errors import PeerError, ShoalError
from shoal.jobs import config_of
from shoal.launch import Failure, has_launcher, launch, print_result
from shoal.training import RunSpec, specify_run
from shoal.verification import DIFFERS, compare, record

# Where the one process leaves its results. A process that has no rank is asked to write them.
_FOLDER_VARIABLE = "SHOAL_VERIFY_FOLDER"
_USUAL_STEPS, _MOST_STEPS = 3, 20
_PURPOSE = (
    "Check that a --layout trains as one process does. It takes the options of shoal train, and "
    f"compares the losses, gradients and updates of {_USUAL_STEPS} steps, or of --steps up to "
    f"{_MOST_STEPS}. It writes no run, and uses fp64 unless you give a --precision."
)


def verification_spec(
    arguments: list[str], folder: Path, place: Place | None, alone: bool = False
) -> RunSpec:
    """Specify a run of a few steps in a scratch folder, in fp64 if the device allows."""
    job = recipe_job(arguments, "verify", purpose=_PURPOSE)
    kind, config = config_of(job.with_options(out=str(folder / "run")))
    if config._is_auto:
        raise ShoalError("shoal verify checks a layout that you name; take one from shoal plan.")
    if "precision" not in job.options and "fp64" in select_device(config.device).precisions():
        config = replace(config, precision="fp64")
    few = config.steps if config.steps and config.steps <= _MOST_STEPS else _USUAL_STEPS
    config = replace(config, stop_at=config.stop_at or few)
    if alone and config.offload:
        config = replace(config, offload=())
    return specify_run(
        kind,
        replace(config, layout=None, nproc=None, recompute=None, compile=False)
        if alone
        else config,
        place,
    )


def _record(arguments: list[str], folder: Path) -> None:
    share_threads(1)
    spec = verification_spec(arguments, folder, None, alone=True)
    record(spec, init(device=spec.device.name), folder)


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
        folder, command = Path(given or scratch), [*SHOAL, "verify", *arguments]
        spec = verification_spec(arguments, folder, place)
        config = spec.config
        if spec.layout.size() == 1 and not (config.recompute or config.compile or config.offload):
            raise ShoalError("shoal verify has no layout to check; give one, as in --layout dp=2.")
        if place is None:
            log.disabled = True
            _record(arguments, folder)
            return launch(command, spec.layout.size(), {_FOLDER_VARIABLE: scratch})
        if place.rank == 0 and not has_launcher():
            # In a process of its own, where the user's code sees neither a rank nor a group.
            environment = environment_of_one() | {_FOLDER_VARIABLE: scratch}
            if subprocess.run([sys.executable, *command], env=environment).returncode:
                raise PeerError("the run on one process failed; mend that first.")
        share_threads(place.local_size)
        mesh = init(
            str(spec.layout),
            device=spec.device.name,
            timeout=spec.config.timeout,
        )
        report = compare(spec, mesh, folder)
    if mesh.rank != 0:
        return None
    print_result(report.table())
    if report.first_difference:
        return Failure(1, f"{spec.layout} {DIFFERS}: {report.first_difference}.")
    print_result(
        f"\n{spec.layout} follows one process within {report.tolerance:g}, in {report.precision}."
    )
    return None
