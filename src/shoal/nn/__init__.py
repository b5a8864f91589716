"""Layers that recipes share."""

from shoal.nn._basic import Linear, RMSNorm, TokenHead
from shoal.nn._criterion import Criterion, cross_entropies, losses_through
from shoal.nn._dropout import TokenDropout
from shoal.nn._lora import (
    Adapter,
    adapt_linear,
    adapter_of,
    keep_only_adapters,
    store_narrow,
    without_adapters,
)
from shoal.nn._mlp import MLP
from shoal.nn._segments import Segments
from shoal.nn._spectral import OnGrid, Pointwise, SpectralConv

__all__: list[str] = []
