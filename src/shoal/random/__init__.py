"""Random draws that are functions of a seed and of names, never of rank or call order."""

from shoal.random.draws import key_of, normal, random_words, uniform
from shoal.random.scope import DrawsByName, DrawScope, drawing, key_from_torch, sites_of

__all__ = ["normal"]
