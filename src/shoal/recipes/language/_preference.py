"""Direct preference optimization.

A model gives each pair (2,) summed losses: of the chosen answer, and of the rejected one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.distributed import Mesh, all_reduce


class Preference:
    def __init__(self, beta: float) -> None:
        self._beta, self._seen = beta, list[Tensor]()

    def margins(self, losses: Tensor, reference: Tensor) -> Tensor:
        """(pairs,) by how much the chosen answer's reward is the higher."""
        rewards = self._beta * (reference - losses)
        return rewards[:, 0] - rewards[:, 1]

    def loss(self, losses: Tensor, reference: Tensor) -> Tensor:
        margins = self.margins(losses, reference)
        if torch.is_grad_enabled():
            self._seen.append(margins.detach())
        return -F.logsigmoid(margins).sum()

    def take_metrics(self, mesh: Mesh, pairs: int, dtype: torch.dtype) -> dict[str, Any]:
        """Over all ranks' passes since the last call. Under pp, only the last stage has any."""
        margins = torch.cat([torch.zeros(0, dtype=dtype, device=mesh.device), *self._seen])
        self._seen = []
        sums = torch.stack([margins.sum(), (margins > 0).sum().to(dtype)])
        margin, accuracy = (
            all_reduce(sums, group=mesh._contributors, check=False) / pairs
        ).tolist()
        return {"reward_margin": margin, "reward_accuracy": accuracy}


def scores_of(margins: Tensor) -> dict[str, float | None]:
    return {
        "reward_margin": float(margins.mean()),
        "reward_accuracy": float((margins > 0).double().mean()),
    }
