"""The gpt recipe."""

from shoal.recipes.gpt.config import GPTConfig
from shoal.recipes.gpt.importing import load
from shoal.recipes.gpt.recipe import GPTRecipe

__all__ = ["GPTConfig", "GPTRecipe", "load"]
