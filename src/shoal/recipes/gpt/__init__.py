"""The gpt recipe."""

from shoal.recipes.gpt._import import load

__all__ = ["load"]
