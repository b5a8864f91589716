"""Plugs Shoal into the models of transformers, which is imported only when one of them is met."""

from shoal.nn.transformers.attention import can_pack, has_indexer
from shoal.nn.transformers.balance import balance_coefficient, pool_balance_loss
from shoal.nn.transformers.causal_lm_loss import CausalLMLoss, causal_lm_loss_of
from shoal.nn.transformers.double import keep_double
from shoal.nn.transformers.experts import (
    TransformersExperts,
    adopt_experts,
    foreign_experts,
    idle_parameters,
    share_experts,
)
from shoal.nn.transformers.parts import blocks_of, pretrained_parts

__all__: list[str] = []
