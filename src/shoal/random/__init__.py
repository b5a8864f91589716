"""Random draws that are functions of a seed and of names, never of rank or call order."""

from shoal.random._draws import normal

__all__ = ["normal"]
