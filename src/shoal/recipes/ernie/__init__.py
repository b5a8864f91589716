"""ERNIE: pretraining with masked words, phrases and names, and two sentence tasks."""

from shoal.recipes.ernie._config import ErnieConfig
from shoal.recipes.ernie._recipe import ErnieRecipe

__all__ = ["ErnieConfig", "ErnieRecipe"]
