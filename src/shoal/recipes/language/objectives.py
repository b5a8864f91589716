"""Direct preference optimization.

A model gives each pair (2,) summed losses: of the chosen answer, and of the rejected one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.distributed import Mesh, all_reduce

_METRICS = ("reward_margin", "reward_accuracy", "reward_chosen", "reward_rejected")


class Preference:
    def __init__(self, beta: float) -> None:
        self._beta, self._seen = beta, list[Tensor]()

    def rewards(self, losses: Tensor, reference: Tensor) -> Tensor:
        """Return the (pairs, 2) rewards of the chosen and the rejected answers."""
        return self._beta * (reference - losses)

    def loss(self, losses: Tensor, reference: Tensor) -> Tensor:
        rewards = self.rewards(losses, reference)
        if torch.is_grad_enabled():
            self._seen.append(rewards.detach())
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum()

    def take_metrics(self, mesh: Mesh, pairs: int, dtype: torch.dtype) -> dict[str, Any]:
        """Return the means since the last call. Under pp, only the last stage has any rewards."""
        rewards = torch.cat([torch.zeros(0, 2, dtype=dtype, device=mesh.device), *self._seen])
        self._seen = []
        means = all_reduce(_sums(rewards), group=mesh._loss_group, check=False) / pairs
        return dict(zip(_METRICS, means.tolist(), strict=True))


def _sums(rewards: Tensor) -> Tensor:
    margins = rewards[:, 0] - rewards[:, 1]
    return torch.stack([margins.sum(), (margins > 0).sum().to(rewards.dtype), *rewards.sum(0)])


def scores_of(rewards: Tensor) -> dict[str, float | None]:
    return dict(zip(_METRICS, (_sums(rewards) / len(rewards)).tolist(), strict=True))
