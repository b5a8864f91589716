"""The Mixture-of-Experts layer."""

from functools import partial
from typing import get_args

import torch
from torch import Tensor

from shoal.distributed import Group, Mesh
from shoal.errors import ShoalError, _require_at_least, _suggest
from shoal.nn.moe.experts import ActivationName, Experts, RoutedExperts
from shoal.nn.moe.gates import GATES, GateName, require_groups
from shoal.nn.moe.router import LayerRouter, Router, Routing
from shoal.nn.packed_batch import PackedBatch
from shoal.parallel import MeshAware, copy_to_tp, reduce_from_tp


class MoE(MeshAware):
    """Sends each token through `top_k` of `experts` MLPs: (batch, seq, hidden) to the same shape.

    Options left as None take the gate's default. Add `shoal.aux_loss(model)` to the loss.

    Args:
        gate: "naive" (softmax, dropless), "switch" (noise, capacity), "gshard" (later choices
            kept at random, capacity) or "sigmoid" (dropless, balanced by a bias).
        activation: "swiglu", or "gelu" with biases.
        shared_experts: further experts that every token goes through.
        normalize: whether a token's weights are scaled to sum to 1. By default they are, except
            under "switch" and for one choice, whose weight would be 1 and teach the router nothing.
        capacity_factor: in training, an expert takes at most this multiple of its even share of
            each sequence. 0 means no limit.
        seq_len: the sequence length that capacity is reckoned from; by default the input's.
        balance_loss: the coefficient of the balance loss.
        z_loss: the coefficient of the router z-loss.
        bias_rate: how far the sigmoid gate's bias moves at each optimizer step.
        groups: the number of equal runs that the experts form.
        top_groups: a token's experts come from only this many of those runs, its best ones.
        routed_scale: multiplies the routed experts' weights.
        router: a `shoal.Router` in place of the gate, with its own weights and balance loss.
    """

    def __init__(
        self,
        hidden: int,
        expert_hidden: int,
        experts: int,
        top_k: int | None = None,
        *,
        gate: GateName = "naive",
        activation: ActivationName = "swiglu",
        shared_experts: int = 0,
        normalize: bool | None = None,
        capacity_factor: float | None = None,
        seq_len: int | None = None,
        balance_loss: float | None = None,
        z_loss: float = 0.0,
        bias_rate: float = 1e-3,
        groups: int = 1,
        top_groups: int = 1,
        routed_scale: float = 1.0,
        router: Router | None = None,
    ) -> None:
        super().__init__()
        if gate not in GATES:
            raise ShoalError(f"gate={gate!r} is unknown; {_suggest(gate, GATES)}")
        if router is not None and (gate != "naive" or not isinstance(router, Router)):
            raise ShoalError("router= takes an instance of a shoal.Router, and then no gate=.")
        if activation not in (known := get_args(ActivationName)):
            raise ShoalError(f"activation={activation!r} is unknown; {_suggest(activation, known)}")
        sizes = {"hidden": hidden, "expert_hidden": expert_hidden, "experts": experts}
        _require_at_least(1, {**sizes, "top_k": top_k, "seq_len": seq_len})
        _require_at_least(0, {"shared_experts": shared_experts, "capacity_factor": capacity_factor})
        _require_at_least(
            0, {"balance_loss": balance_loss, "z_loss": z_loss, "bias_rate": bias_rate}
        )
        rules = GATES[gate]
        top_k = top_k or min(rules.top_k, experts)
        if top_k > experts:
            raise ShoalError(f"top_k={top_k} is more than the {experts} experts; lower it.")
        _require_at_least(1, {"groups": groups, "top_groups": top_groups})
        _require_at_least(0, {"routed_scale": routed_scale})
        require_groups(experts, top_k, groups, top_groups, "groups and top_groups")
        routing = Routing(
            gate=rules,
            top_k=top_k,
            normalize=rules.normalizes(top_k) if normalize is None else normalize,
            capacity_factor=rules.capacity_factor if capacity_factor is None else capacity_factor,
            seq_len=seq_len,
            balance_loss=rules.balance_loss if balance_loss is None else balance_loss,
            z_loss=z_loss,
            bias_rate=bias_rate,
            groups=groups,
            top_groups=top_groups,
            scale=routed_scale,
        )
        self._tp_group = Group((0,), 0)
        self.router = LayerRouter(hidden, experts, routing, router)
        self.experts = RoutedExperts(experts, hidden, expert_hidden, activation)
        self.shared = (
            Experts(shared_experts, hidden, expert_hidden, activation) if shared_experts else None
        )

    def _join(self, mesh: Mesh) -> None:
        self._tp_group = mesh.group("tp")

    def forward(self, x: Tensor, packed: PackedBatch | None = None) -> Tensor:
        """Route the tokens and sum their experts. (batch, hidden) counts as sequences of one."""
        hidden = self.router.weight.shape[1]
        if x.dim() not in (2, 3) or x.shape[-1] != hidden:
            raise ShoalError(f"MoE got shape {tuple(x.shape)}; give it (batch, seq, {hidden}).")
        choices, weights = self.router(x if x.dim() == 3 else x[:, None], packed)
        tokens, weights = (copy_to_tp(t, self._tp_group) for t in (x.reshape(-1, hidden), weights))
        shared = None if self.shared is None else partial(self._through_shared, tokens, weights)
        out = self.experts(tokens, choices.flatten(0, 1), weights.flatten(0, 1), shared=shared)
        return reduce_from_tp(out, self._tp_group).view(x.shape)

    def _through_shared(self, tokens: Tensor, like: Tensor) -> Tensor:
        assert self.shared is not None
        everyone = torch.arange(len(self.shared.up), device=tokens.device).expand(len(tokens), -1)
        return self.shared(tokens, everyone, like.new_ones(everyone.shape))
