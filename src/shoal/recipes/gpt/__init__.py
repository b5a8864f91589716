"""The gpt recipe."""

from shoal.recipes.gpt._config import GPTConfig
from shoal.recipes.gpt._import import load
from shoal.recipes.gpt._recipe import GPTRecipe

__all__ = ["GPTConfig", "GPTRecipe", "load"]
