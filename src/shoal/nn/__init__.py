"""Layers that recipes share."""

from shoal.nn._basic import Linear, RMSNorm, TokenHead
from shoal.nn._mlp import MLP
from shoal.nn._spectral import OnGrid, Pointwise, SpectralConv

__all__: list[str] = []
