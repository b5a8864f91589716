"""The built-in recipes, one folder each."""

from shoal.recipes._registry import find_recipe, open_run, recipe_of, saved_recipe

__all__: list[str] = []
