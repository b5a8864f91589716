"""Layers that recipes share."""

from shoal.nn.basic import Linear, RMSNorm, TokenHead
from shoal.nn.criterion import Criterion, Head, Readout, cross_entropies
from shoal.nn.dropout import TokenDropout
from shoal.nn.frozen import SCALES, parameter_count, store_in_bf16, store_quantized, trained_count
from shoal.nn.lora import (
    EARLIER,
    Adapter,
    adapt_linear,
    adapter_of,
    keep_only_adapters,
    without_adapters,
)
from shoal.nn.mlp import MLP
from shoal.nn.packed_batch import PackedBatch
from shoal.nn.routing import Routing, replay_routing
from shoal.nn.spectral import OnGrid, Pointwise, SpectralConv

__all__: list[str] = []
