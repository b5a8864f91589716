"""Finds a recipe by name, and opens a trained run."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from shoal.checkpoint._load import load
from shoal.devices._registry import device_of, require_precision
from shoal.errors import ShoalError, _suggest
from shoal.parallel._mesh import Mesh, init
from shoal.training._plan import placed_model, saved_config
from shoal.training._recipe import Recipe
from shoal.training._run_folder import RunFolder, read_options

_BUILT_IN = {
    "gpt": ("shoal.recipes.gpt._recipe", "GPTRecipe"),
    "ernie": ("shoal.recipes.ernie._recipe", "ErnieRecipe"),
    "ctr": ("shoal.recipes.ctr._recipe", "CTRRecipe"),
}


def find_recipe(name: str) -> type[Recipe[Any]]:
    if name not in _BUILT_IN:
        raise ShoalError(f"there is no recipe {name!r}; {_suggest(name, _BUILT_IN)}")
    module, attribute = _BUILT_IN[name]
    return getattr(importlib.import_module(module), attribute)


def open_run(path: str | Path, device: str, **options: Any) -> tuple[Recipe[Any], nn.Module, Mesh]:
    """A run's recipe, with `options` changed where given, and its latest model in eval mode."""
    run = RunFolder(path)
    checkpoint = run.latest_checkpoint()
    kind = find_recipe(str(read_options(run.config)[0]))
    config = saved_config(kind, run)
    recipe = kind(replace(config, **{k: v for k, v in options.items() if v is not None}), run.path)
    mesh = init(device=device)
    require_precision(device_of(mesh.device), recipe.config.precision)
    model = placed_model(recipe, mesh, initialise=False)
    load(checkpoint, model=model)
    return recipe, model.eval(), mesh
