"""shoal train."""

import argparse
import logging
import math
import os
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from shoal.children import SHOAL
from shoal.cli.arguments import parse, with_values
from shoal.cli.auto import fit_memory, with_chosen_layout
from shoal.devices import keep_freed_memory, share_threads
from shoal.distributed import Place, everyone, init
from shoal.errors import ShoalError
from shoal.launch import STOPPED, Failure, has_launcher, launch, requests, warm
from shoal.recipes import find_recipe, note_training, require_trusted
from shoal.training import (
    Recipe,
    RunFolder,
    RunSpec,
    TrainConfig,
    conclude,
    damage_in,
    full_path,
    inherited_config,
    read_options,
    saved_config,
    short_name,
    specify_run,
    train,
    updated,
)

# --time-limit counts from the launcher's start, across restarts.
_BEGAN_VARIABLE = "SHOAL_BEGAN"


def _peek(arguments: list[str]) -> argparse.Namespace:
    """Return the options that decide where the defaults of all the others come from."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("config", "out", "init-from", "layout", "nproc", "steps", "epochs", "preset"):
        parser.add_argument(f"--{name}", nargs="?")
    parser.add_argument("--init_from", nargs="?")
    parser.add_argument("--branch-from", "--branch_from", nargs="?")
    return parser.parse_known_args(arguments)[0]


def _typed(arguments: list[str]) -> dict[str, str]:
    """Return the word after each option, by the option's field."""
    words = [part for word in arguments for part in word.split("=", word.startswith("--"))]
    return {a[2:].replace("-", "_"): b for a, b in pairwise(words) if a.startswith("--")}


def _dotted(table: dict[str, Any]) -> dict[str, Any]:
    groups = ((name, _dotted(value)) for name, value in table.items() if isinstance(value, dict))
    return table | {f"{name}.{key}": each for name, some in groups for key, each in some.items()}


def _defaults(kind: type[Recipe[Any]], arguments: list[str]) -> TrainConfig:
    """Return the recipe's defaults, under a resumed or source run's, a preset's and the config
    file's.
    """
    given, config = _peek(arguments), kind.config_type()
    table: dict[str, Any] = {}
    if given.config:
        recipe, table = read_options(Path(given.config))
        if short_name(recipe or kind.recipe_name) != short_name(kind.recipe_name):
            raise ShoalError(f"{given.config} is for the recipe {recipe}; train that one with it.")
        table = config._heeded(table, _typed(arguments), given.config)
    from_file = updated(config, table, Path(given.config or ""))
    out = given.out or from_file.out or f"runs/{short_name(kind.recipe_name)}"
    typed = replace(from_file, branch_from=given.branch_from) if given.branch_from else from_file
    resumes, branch = RunFolder(out).saved_steps(), typed.branch_from
    if resumes or branch:
        saved = saved_config(kind, RunFolder(out) if resumes else RunFolder.named(branch or ""))
        usual = config.PRESETS.get(saved.preset or "", {})
        fresh = {name: usual.get(name, getattr(config, name)) for name in config.PER_ATTEMPT}
        config = replace(saved, **fresh)
    else:
        if source := given.init_from or from_file.init_from:
            config = inherited_config(kind, source)
        config = config._suited_to(_dotted(table) | _typed(arguments))
    if (preset := given.preset or from_file.preset) not in (None, config.preset):
        config = updated(replace(config, preset=preset), config.PRESETS[preset], Path(preset))
    config = updated(_cleared(config, table), table, Path(given.config or ""))
    return replace(_cleared(config, vars(given)), out=out)


def _cleared(config: TrainConfig, given: dict[str, Any]) -> TrainConfig:
    """Clear an option that says in another way what a given one says."""
    for pair in (("layout", "nproc"), ("steps", "epochs")):
        if any(given.get(name) is not None for name in pair):
            config = replace(config, **dict.fromkeys(pair))  # type: ignore[arg-type]
    return config


def parse_recipe(arguments: list[str], command: str) -> tuple[type[Recipe[Any]], TrainConfig]:
    if arguments[:1] in (["-h"], ["--help"]):
        arguments = ["gpt", "--help"]
    if not arguments or arguments[0].startswith("-"):
        raise ShoalError(
            f"shoal {command} needs a recipe before its options; try shoal {command} gpt."
        )
    kind, options = find_recipe(arguments[0]), arguments[1:]
    options = with_values(options, {"--recompute": "blocks"})
    defaults = _defaults(kind, options)
    config = parse(kind.config_type, options, f"{command} {arguments[0]}", default=defaults)
    if not config.out:
        raise ShoalError("--out is empty; name a folder for the run.")
    # A reward is code, and the run or the config file that names it may be a stranger's.
    for name in getattr(config, "reward", ()) if "reward" not in _typed(options) else ():
        require_trusted(
            full_path(name), RunFolder(config.out), ["shoal", command, *arguments], "reward"
        )
    return kind, config


def specify_command(arguments: list[str], place: Place | None) -> RunSpec:
    """Return the run that `shoal train ARGUMENTS` describes."""
    return specify_run(*parse_recipe(arguments, "train"), place)


def train_command(arguments: list[str]) -> Failure | None:
    began = float(os.environ.get(_BEGAN_VARIABLE) or time.time() - time.process_time())
    place, log = Place.from_environment(), logging.getLogger("shoal")
    share_threads(place.local_size if place else 1)
    log.disabled = has_launcher()  # The launcher has made the same plan, and has said it all.
    kind, config = parse_recipe(arguments, "train")
    if config._is_auto:
        arguments = with_chosen_layout(arguments, config, place)
        kind, config = parse_recipe(arguments, "train")
    if (config.max_restarts or config.arrangement(None).size() > 1) and not config.dry_run:
        warm.catch_up()
    else:
        warm.end()
    spec = specify_run(kind, config, place)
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
        arguments = [*arguments, *fit_memory(arguments, spec, place)]
    requests.deferred, requests.timeout = True, config.timeout
    if place is None and (size > 1 or config.max_restarts):
        if spec.device.name != "cpu":  # Libraries may open a device's driver as they load.
            warm.end()
        command, variables = [*SHOAL, "train", *arguments], {_BEGAN_VARIABLE: str(began)}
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
