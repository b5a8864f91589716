"""Expert MLPs, stacked on dimension 0."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from shoal.devices._registry import device_of
from shoal.errors import ShoalError, _one_of
from shoal.kernels._experts import ExpertWeights, apply_experts
from shoal.moe._dispatch import dispatch_and_combine
from shoal.parallel._group import Group
from shoal.parallel._layout import Layout
from shoal.parallel._mesh import Mesh
from shoal.parallel._modules import MeshAware

Activation = Literal["swiglu", "gelu"]


def require_even_split(experts: int, layout: Layout) -> None:
    if experts % layout.ep:
        sizes = [size for size in range(2, experts + 1) if experts % size == 0] or [1]
        raise ShoalError(
            f"--layout ep={layout.ep} cannot split {experts} experts; use ep={_one_of(sizes)}."
        )


class Experts(nn.Module):
    """`count` MLPs: SwiGLU without biases, or GELU with them."""

    def __init__(self, count: int, hidden: int, width: int, activation: Activation) -> None:
        super().__init__()
        gated = activation == "swiglu"
        self.up = nn.Parameter(torch.empty(count, width, hidden))
        self.down = nn.Parameter(torch.empty(count, hidden, width))
        self.gate = nn.Parameter(torch.empty(count, width, hidden)) if gated else None
        self.up_bias = None if gated else nn.Parameter(torch.empty(count, width))
        self.down_bias = None if gated else nn.Parameter(torch.empty(count, hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Matrices start as `nn.Linear`'s do, and biases at zero."""
        for parameter in self.parameters():
            bound = parameter.shape[2] ** -0.5 if parameter.dim() == 3 else 0.0
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Sum the outputs for tokens (T, hidden) of experts choices (T, K) by weights (T, K)."""
        stacks = ExpertWeights(self.up, self.down, self.gate, self.up_bias, self.down_bias)
        return apply_experts(
            tokens, choices, weights, stacks, device_of(tokens.device).grouped_product
        )


class RoutedExperts(Experts, MeshAware):
    """Experts that the `ep` axis shares out."""

    peers = Group((0,), 0)

    def _shard_dims(self, layout: Layout) -> Mapping[str, int]:
        require_even_split(len(self.up), layout)
        return {"ep": 0}

    def _join(self, mesh: Mesh) -> None:
        self.peers = mesh.group("ep")

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        local = super().forward
        if self.peers.size == 1:
            return local(tokens, choices, weights)
        return dispatch_and_combine(tokens, choices, weights, local, len(self.up), self.peers)
