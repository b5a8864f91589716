"""Cross layers, a mixture of experts with a gate for each label, and attention over a history.

Shapes: B rows, X features, K labels, E experts, T ids of all rows' histories, W a row's width.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from shoal.nn import Linear


def _stack(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(m for sizes in pairwise(widths) for m in (Linear(*sizes), nn.ReLU())))


class Cross(nn.ModuleList):
    """DCN-v2's layers (Wang et al., 2021), each of which adds x0 * (W x + b) to x."""

    def __init__(self, features: int, layers: int) -> None:
        super().__init__(Linear(features, features) for _ in range(layers))

    def forward(self, first: Tensor) -> Tensor:
        x = first
        for layer in self:
            x = x + first * layer(x)
        return x


class MMoE(nn.Module):
    """Ma et al., 2018. The experts have all but the last of the hidden layers, and towers that."""

    def __init__(self, features: int, hidden: Sequence[int], experts: int, labels: int) -> None:
        super().__init__()
        shared = hidden[:-1] or hidden
        tower = hidden[len(shared) - 1 :]
        self.experts = nn.ModuleList(_stack([features, *shared]) for _ in range(experts))
        self.gates = Linear(features, labels * experts)
        self.towers = nn.ModuleList(
            _stack(tower).append(Linear(tower[-1], 1)) for _ in range(labels)
        )

    def forward(self, x: Tensor) -> Tensor:
        """(B, X) to logits (B, K)."""
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        shares = self.gates(x).unflatten(1, (len(self.towers), len(self.experts))).softmax(2)
        mixed = shares.to(outputs.dtype) @ outputs
        return torch.cat([tower(mixed[:, k]) for k, tower in enumerate(self.towers)], 1)


class HistoryAttention(nn.Module):
    """DIN's unit (Zhou et al., 2018), which also sees how far back in the history an id is."""

    _HIDDEN = 32

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.out = Linear(3 * width + 2, self._HIDDEN), Linear(self._HIDDEN, 1)

    def forward(self, past: Tensor, candidates: Tensor, ages: Tensor) -> Tensor:
        """(T, 1) weights, for rows (T, W) and ages (T,) that are 0 for the latest."""
        recency = 1 / (1 + ages[:, None].to(past.dtype))
        x = torch.cat([past, candidates, past * candidates, recency, recency.log()], 1)
        return recency + self.out(self.hidden(x).relu())
