"""The lm recipe."""

from shoal.recipes.lm._config import LMConfig
from shoal.recipes.lm._recipe import LMRecipe

__all__ = ["LMConfig", "LMRecipe"]
