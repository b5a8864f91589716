"""The Mixture-of-Experts layer: router, dispatch and experts."""

from shoal.nn.moe._experts import Experts, RoutedExperts, Stacks, require_even_split
from shoal.nn.moe._gates import GATES, GateName, require_groups
from shoal.nn.moe._layer import MoE
from shoal.nn.moe._load import ExpertLoad, describe_load, expert_load
from shoal.nn.moe._own_router import Router

__all__: list[str] = []
