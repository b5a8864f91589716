"""Plugs Shoal into the models of transformers, which is imported only when one of them is met."""

from shoal.nn.transformers._attention import can_pack
from shoal.nn.transformers._balance import balance_coefficient, pool_balance_loss
from shoal.nn.transformers._double import keep_double
from shoal.nn.transformers._experts import (
    Adopted,
    adopt_experts,
    foreign_experts,
    idle_parameters,
    share_experts,
)
from shoal.nn.transformers._parts import blocks_of, pretrained_parts
from shoal.nn.transformers._scoring import Scoring, scoring_of

__all__: list[str] = []
