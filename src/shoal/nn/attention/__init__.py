"""Causal attention, and bidirectional attention over packed sequences."""

from shoal.nn.attention.causal import (
    YARN_TURNS,
    Angles,
    CausalAttention,
    require_whole_heads,
    rotary_angles,
)
from shoal.nn.attention.packed import Dropout, PackedAttention, Packing

__all__: list[str] = []
