"""Random draws that are functions of a seed and of names, never of rank or call order."""

from shoal.random._draws import key_of, normal, random_words, uniform
from shoal.random._scope import DrawScope, current_scope, drawing, key_from_torch, sample_keys

__all__ = ["normal"]
