"""Finds a recipe or a reward by name, and opens a trained run or a published model."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from shoal.checkpoint import load
from shoal.data import ADAPTER, PretrainedModel, is_hub_name
from shoal.devices import device_of, require_precision
from shoal.distributed import Mesh, init
from shoal.errors import ShoalError, _suggest
from shoal.generation import Rewards
from shoal.launch import IN_CALLER, has_launcher, reward_in_caller
from shoal.random import key_of
from shoal.recipes.trust import require_trusted
from shoal.training import (
    Recipe,
    RunFolder,
    full_path,
    path_or_hub_name,
    placed_model,
    read_options,
    saved_config,
    with_precision,
)

log = logging.getLogger("shoal")

_BUILT_IN = {
    "gpt": ("shoal.recipes.gpt.recipe", "GPTRecipe"),
    "lm": ("shoal.recipes.lm.recipe", "LMRecipe"),
    "ernie": ("shoal.recipes.ernie.recipe", "ErnieRecipe"),
    "ctr": ("shoal.recipes.ctr.recipe", "CTRRecipe"),
    "rec": ("shoal.recipes.rec.recipe", "RecRecipe"),
    "fno": ("shoal.recipes.fno.recipe", "FNORecipe"),
}


def find_recipe(name: str) -> type[Recipe[Any]]:
    """Return a built-in recipe, or a user's own as FILE.py:CLASS."""
    if name in _BUILT_IN:
        module, attribute = _BUILT_IN[name]
        return getattr(importlib.import_module(module), attribute)
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        cure = (
            "write FILE.py:CLASS."
            if ".py" in name
            else _suggest(name, [*_BUILT_IN, "FILE.py:CLASS"])
        )
        raise ShoalError(f"there is no recipe {name!r}; {cure}")
    path = Path(full_path(file))
    if not path.is_file():
        raise ShoalError(f"the recipe's file {path} does not exist; check the path.")
    members = vars(_user_module(path)).items()
    recipes = {
        k: v
        for k, v in members
        if isinstance(v, type) and issubclass(v, Recipe) and v is not Recipe
    }
    if attribute not in recipes:
        cure = _suggest(attribute, recipes) if recipes else "subclass shoal.Recipe."
        raise ShoalError(f"{path} has no recipe {attribute}; {cure}")
    if missing := sorted(recipes[attribute].__abstractmethods__):
        raise ShoalError(f"{attribute} in {path} is not complete; define {' and '.join(missing)}.")
    recipes[attribute].recipe_name = f"{path}:{attribute}"
    return recipes[attribute]


def find_rewards(names: Sequence[str]) -> Rewards:
    """Load the user's functions, each named as FILE.py:NAME."""
    found = {}
    for name in names:
        file, _, attribute = name.rpartition(":")
        if file == IN_CALLER:
            found[name] = reward_in_caller(attribute)
            continue
        if not file.endswith(".py"):
            raise ShoalError(f"--reward {name} names no function; write FILE.py:NAME.")
        if not (path := Path(full_path(file))).is_file():
            raise ShoalError(f"the reward's file {path} does not exist; check the path.")
        members = {k: v for k, v in vars(_user_module(path)).items() if callable(v)}
        if attribute not in members:
            cure = _suggest(attribute, members) if members else "define one."
            raise ShoalError(f"{path} has no function {attribute}; {cure}")
        found[f"{path}:{attribute}"] = members[attribute]
    return Rewards(found)


@cache
def _user_module(path: Path) -> ModuleType:
    name = f"shoal_recipe_{abs(key_of(str(path)))}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # It may import its neighbours, as a script can.
    spec.loader.exec_module(module)
    return module


def recipe_of(path: str | Path, named: str | None, command: Sequence[str]) -> type[Recipe[Any]]:
    """Return what to open a run with: the recipe that the user has `named`, or else the
    run's own.
    """
    run = RunFolder.named(path)
    run.latest_checkpoint()
    if named is not None:
        return find_recipe(named)
    if (saved := str(read_options(run.config)[0])) not in _BUILT_IN:
        require_trusted(saved, run, command)
        if not has_launcher():  # The launcher has said it.
            log.info(f"Running the recipe in {saved.rpartition(':')[0]}")
    return find_recipe(saved)


def is_published(name: str | Path) -> bool:
    """Return whether a command was given a model's folder or a hub name, in place of a run."""
    if is_hub_name(str(name)):
        return "/" in str(name) and not Path(Path(name).parts[0]).exists()
    folder = Path(name).expanduser()
    has_model = any((folder / file).is_file() for file in ("config.json", ADAPTER))
    return has_model and not RunFolder.named(name).config.exists()


def recipe_for_model(name: str) -> type[Recipe[Any]]:
    """Return the recipe that runs a published model: lm, unless transformers lacks the model."""
    settings = PretrainedModel(path_or_hub_name(name), "the model").settings_in("config.json")
    return find_recipe("gpt" if settings.get("model_type") == "shoal_gpt" else "lm")


def saved_recipe(
    path: str | Path, kind: type[Recipe[Any]] | None = None, **changes: Any
) -> Recipe[Any]:
    """Return the recipe of a run or of a published model, with `changes` to its options."""
    if kind is not None and is_published(path):
        return kind.frozen(str(path), **changes)
    run, kind = RunFolder.named(path), kind or recipe_of(path, None, ())
    config = replace(saved_config(kind, run), recompute=None, compile=False)
    recipe = kind(replace(config, **changes), run.path)
    preparer = next(base for base in kind.__mro__ if "prepare" in vars(base))
    if not vars(preparer).get("prepares_only_to_train"):
        recipe.prepare()
    return recipe


def open_run(
    path: str | Path,
    device: str,
    layout: str | None = None,
    kind: type[Recipe[Any]] | None = None,
    **changes: Any,
) -> tuple[Recipe[Any], nn.Module, Mesh]:
    """Return a run's recipe, and its model in eval mode."""
    recipe = saved_recipe(path, kind, **changes)
    mesh, is_run = init(layout, device=device), recipe.assets is not None
    config, hardware = recipe.config, device_of(mesh.device)
    if not is_run:
        recipe.config = with_precision(config, config, type(recipe), hardware._has_fast_bf16())
    require_precision(hardware, recipe.config.precision)
    model = placed_model(recipe, mesh, initialise=not is_run)
    if is_run:
        load(RunFolder.named(path).model_checkpoint(), model=model)
    return recipe, model.eval(), mesh
