"""Works out a run's options from those that were given, and from where its defaults come."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError
from shoal.launch import Job
from shoal.recipes import find_recipe, require_trusted, reward_path
from shoal.training import (
    Recipe,
    RunFolder,
    TrainConfig,
    checked,
    dotted,
    inherited_config,
    overlaid,
    read_options,
    saved_config,
    short_name,
    updated,
)


def config_of(job: Job) -> tuple[type[Recipe[Any]], TrainConfig]:
    """Return the recipe and the options of the run that a job describes."""
    kind = find_recipe(job.subject)
    config = resolved_config(kind, checked(kind.config_type, job.options, "shoal.train"))
    if not config.out:
        raise ShoalError("--out is empty; name a folder for the run.")
    # A reward is code, and the run or the config file that names it may be a stranger's.
    for name in () if "reward" in job.options else getattr(config, "reward", ()):
        require_trusted(reward_path(name), RunFolder(config.out), job.typed, "reward")
    return kind, config


def resolved_config(kind: type[Recipe[Any]], given: Mapping[str, Any]) -> TrainConfig:
    """Return the given options over the config file's, a preset's, a resumed or source run's, and
    the recipe's defaults.
    """
    config, file = kind.config_type(), Path(given.get("config") or "")
    table: dict[str, Any] = {}
    if given.get("config"):
        recipe, table = read_options(file)
        if short_name(recipe or kind.recipe_name) != short_name(kind.recipe_name):
            raise ShoalError(f"{file} is for the recipe {recipe}; train that one with it.")
        table = config._heeded(table, given, given["config"])
    from_file = updated(config, table, file)

    def chosen(name: str) -> Any:
        return given.get(name) or getattr(from_file, name)

    out = chosen("out") or f"runs/{short_name(kind.recipe_name)}"
    if (resumes := RunFolder(out).saved_steps()) or chosen("branch_from"):
        run = RunFolder(out) if resumes else RunFolder.named(chosen("branch_from"))
        saved = saved_config(kind, run)
        usual = config.PRESETS.get(saved.preset or "", {})
        fresh = {name: usual.get(name, getattr(config, name)) for name in config.PER_ATTEMPT}
        config = replace(saved, **fresh)
    else:
        if chosen("init_from"):
            config = inherited_config(kind, chosen("init_from"))
        config = config._suited_to(dotted(table) | dotted(given))
    if (preset := chosen("preset")) not in (None, config.preset):
        config = updated(replace(config, preset=preset), config.PRESETS[preset], Path(preset))
    config = updated(_cleared(config, table), table, file)
    return overlaid(_cleared(config, given), {"out": out, **given})


def _cleared(config: TrainConfig, given: Mapping[str, Any]) -> TrainConfig:
    """Clear an option that says in another way what a given one says."""
    for pair in (("layout", "nproc"), ("steps", "epochs")):
        if any(name in given for name in pair):
            config = replace(config, **dict.fromkeys(pair))  # type: ignore[arg-type]
    return config
