"""ERNIE: pretraining with masked words, phrases and names, and two sentence tasks."""

from shoal.recipes.ernie.config import ErnieConfig
from shoal.recipes.ernie.recipe import ErnieRecipe

__all__ = ["ErnieConfig", "ErnieRecipe"]
