"""Expert MLPs, stacked on dimension 0."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.devices import device_of, product_dtype
from shoal.distributed import Group, Layout, Mesh, chunk, linked
from shoal.errors import ShoalError, _one_of
from shoal.nn.moe._dispatch import dispatch_and_combine
from shoal.ops import ExpertWeights, apply_experts, in_dtype
from shoal.parallel import MeshAware, RecomputesAlone, RunsInHalf, recomputed

Activation = Literal["swiglu", "gelu"]


def require_even_split(experts: int, layout: Layout) -> None:
    if experts % layout.ep:
        sizes = [size for size in range(2, experts + 1) if experts % size == 0] or [1]
        raise ShoalError(
            f"--layout ep={layout.ep} cannot split {experts} experts; use ep={_one_of(sizes)}."
        )


class Experts(MeshAware, RecomputesAlone, RunsInHalf):
    """`count` MLPs: SwiGLU without biases, or GELU with them."""

    def __init__(self, count: int, hidden: int, width: int, activation: Activation) -> None:
        super().__init__()
        self.hidden, self._held, gated = hidden, count, activation == "swiglu"
        self.up = nn.Parameter(torch.empty(count, width, hidden))
        self.down = nn.Parameter(torch.empty(count, hidden, width))
        self.gate = nn.Parameter(torch.empty(count, width, hidden)) if gated else None
        self.up_bias = None if gated else nn.Parameter(torch.empty(count, width))
        self.down_bias: Tensor | None = None if gated else nn.Parameter(torch.empty(count, hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Matrices start as `nn.Linear`'s do, and biases at zero."""
        for parameter in self.parameters():
            bound = parameter.shape[2] ** -0.5 if parameter.dim() == 3 else 0.0
            nn.init.uniform_(parameter, -bound, bound)

    def _shard_dims(self, layout: Layout) -> Mapping[str, Mapping[str, int]]:
        return {name: {"tp": 2 if name == "down" else 1} for name in ExpertWeights._fields}

    def _join(self, mesh: Mesh) -> None:
        self._outputs = chunk(self.hidden, mesh.group("tp"))

    def _multiplications(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> int:
        each = sum(stack.numel() for stack in self.parameters() if stack.dim() == 3) // self._held
        return int((choices >= 0).sum()) * each

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Sum the outputs for tokens (T, hidden) of experts choices (T, K) by weights (T, K).

        Under `tp` that is this rank's share of the sum.
        """
        return self._run(self._stacks(), tokens, choices, weights)

    def _stacks(self) -> ExpertWeights:
        last_bias = self.down_bias
        if last_bias is not None and last_bias.shape[1] < self.hidden:
            last_bias = F.pad(last_bias, (self._outputs.start, self.hidden - self._outputs.stop))
        return ExpertWeights(self.up, self.down, self.gate, self.up_bias, last_bias)

    def _run(
        self, stacks: ExpertWeights, tokens: Tensor, choices: Tensor, weights: Tensor,
        routes: int | None = None,
    ) -> Tensor:  # fmt: skip
        inputs = routes, tokens, choices, weights, *stacks
        return recomputed(_apply, *inputs) if self.recomputes else _apply(*inputs)


def _apply(
    routes: int | None, tokens: Tensor, choices: Tensor, weights: Tensor, *stacks: Any
) -> Tensor:
    product = device_of(tokens.device).grouped_product
    return apply_experts(tokens, choices, weights, ExpertWeights(*stacks), product, routes)


class RoutedExperts(Experts):
    """Experts that the `ep` axis shares out."""

    peers = Group((0,), 0)

    def _shard_dims(self, layout: Layout) -> Mapping[str, Mapping[str, int]]:
        require_even_split(len(self.up), layout)
        return {name: {"ep": 0, **dims} for name, dims in super()._shard_dims(layout).items()}

    def _join(self, mesh: Mesh) -> None:
        super()._join(mesh)
        self.peers = mesh.group("ep")
        self._held //= self.peers.size

    def forward(
        self,
        tokens: Tensor,
        choices: Tensor,
        weights: Tensor,
        shared: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """With what `shared` gives added."""
        if self.peers.size == 1:
            out = super().forward(tokens, choices, weights)
            return out if shared is None else out + shared()
        # An expert serves all its peers' tokens, and the loss is the mean of theirs.
        mean = partial(torch.div, other=self.peers.size)
        stacks: Any = [s if s is None else linked(s, torch.detach, mean) for s in self._stacks()]
        run = partial(self._run, in_dtype(ExpertWeights(*stacks), product_dtype(tokens)))
        return dispatch_and_combine(tokens, choices, weights, self._held, run, self.peers, shared)
