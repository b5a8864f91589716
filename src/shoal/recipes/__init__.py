"""The built-in recipes, one folder each."""

import importlib
from types import ModuleType

from shoal.recipes.registry import (
    find_recipe,
    find_rewards,
    is_published,
    open_run,
    recipe_for_model,
    recipe_of,
    saved_recipe,
)
from shoal.recipes.trust import note_training, require_trusted, reward_path

__all__: list[str] = []


def __getattr__(name: str) -> ModuleType:
    """So that `import shoal` is enough to subclass one, and none loads before it is used."""
    if name not in ("gpt", "lm", "ernie", "ctr", "rec", "fno"):
        raise AttributeError(f"module 'shoal.recipes' has no attribute {name!r}")
    return importlib.import_module(f"shoal.recipes.{name}")
