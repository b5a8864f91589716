"""Trains a run: checks it, and then trains in this process or starts its workers."""

import logging
import math
import os
import time

from shoal.devices import keep_freed_memory, share_threads, usable_cores
from shoal.distributed import Place, everyone, init
from shoal.jobs.fitting import fit_memory, with_chosen_layout
from shoal.jobs.options import config_of
from shoal.launch import STOPPED, Failure, Job, has_launcher, launch, requests, warm
from shoal.recipes import note_training
from shoal.training import conclude, damage_in, specify_run, train

# --time-limit counts from the launcher's start, across restarts.
_BEGAN_VARIABLE = "SHOAL_BEGAN"


def train_run(job: Job) -> Failure | None:
    began = float(os.environ.get(_BEGAN_VARIABLE) or time.time() - time.process_time())
    place, log = Place.from_environment(), logging.getLogger("shoal")
    share_threads(place.local_size if place else 1)
    log.disabled = has_launcher()  # The launcher has made the same plan, and has said it all.
    kind, config = config_of(job)
    if config._is_auto:
        job = with_chosen_layout(job, config, place)
        kind, config = config_of(job)
    if (config.max_restarts or config.arrangement(None).size() > 1) and not config.dry_run:
        warm.catch_up()
    else:
        warm.end()
    compiles = place is None and not config.dry_run and usable_cores() > 1
    spec = specify_run(kind, config, place, compiles=compiles)
    log.disabled, config, size = False, spec.config, spec.layout.size()
    if config.dry_run:
        if place is None or place.rank == 0:
            # Importing torch's fake tensors and groups takes time that training should not pay.
            from shoal.planning import describe

            print("\n".join(describe(spec)))
        return None
    if not has_launcher():
        for name in (kind.recipe_name, *getattr(config, "reward", ())):
            note_training(name, spec.run)
    if (
        place is None
        and spec.start >= spec.last
        and not damage_in(spec.run, spec.start, everyone())
    ):
        spec.recipe.release_servers()
        conclude(spec, spec.start, trained=False)
        return None
    if not has_launcher():
        job = fit_memory(job, spec, place)
    requests.deferred, requests.timeout = True, config.timeout
    if place is None and (size > 1 or config.max_restarts):
        if spec.device.name != "cpu":  # Libraries may open a device's driver as they load.
            warm.end()
        command, variables = job.arguments(), {_BEGAN_VARIABLE: str(began)}
        return launch(
            command, size, variables, restarts=config.max_restarts, timeout=config.timeout
        )
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", config.max_restarts)) < config.max_restarts:
        log.warning("Under torchrun, only torchrun can restart a run; give --max-restarts to it")
    keep_freed_memory()
    mesh = init(str(spec.layout), device=spec.device.name, timeout=config.timeout)
    stopped = train(
        spec, mesh, math.inf if config.time_limit is None else began + config.time_limit
    )
    return None if stopped is None else Failure(STOPPED, f"{stopped}; the same command resumes it.")
