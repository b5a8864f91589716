"""The lm recipe."""

from shoal.recipes.lm.config import LMConfig
from shoal.recipes.lm.recipe import LMRecipe

__all__ = ["LMConfig", "LMRecipe"]
