"""The Mixture-of-Experts layer: router, dispatch and experts."""

from shoal.nn.moe.experts import Experts, GroupedExperts, RoutedExperts, require_even_split
from shoal.nn.moe.gates import GATES, GateName, require_groups
from shoal.nn.moe.layer import MoE
from shoal.nn.moe.load import ExpertLoad, describe_load, expert_load, routing_metrics
from shoal.nn.moe.router import Router

__all__: list[str] = []
