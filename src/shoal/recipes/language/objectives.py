"""What a language model learns: the next token, or which of two answers is preferred.

An objective completes a batch, and turns the model's output for it into a summed loss.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.distributed import Mesh, all_reduce
from shoal.ops import IGNORED

if TYPE_CHECKING:
    from shoal.recipes.language.recipe import LanguageRecipe

Batch = tuple[Any, Any]

_METRICS = ("reward_margin", "reward_accuracy", "reward_chosen", "reward_rejected")


class Objective:
    """Next-token prediction, on text or chats. The model gives the summed loss itself."""

    def complete(self, recipe: "LanguageRecipe[Any]", model: nn.Module, batch: Batch) -> Batch:
        """Add what a model must compute first. Every rank calls it."""
        return batch

    def loss(self, output: Tensor, targets: Any) -> Tensor:
        return output

    def count(self, targets: Any) -> int:
        """Return how many terms the loss sums."""
        return int((targets != IGNORED).sum())

    def observe(self, output: Tensor, targets: Any) -> Tensor | None:
        return None

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        return {}

    def take_metrics(self, mesh: Mesh) -> dict[str, Any]:
        """Return its own metrics of the step that has just ended. Every rank calls it."""
        return {}


class Preference(Objective):
    """Direct preference optimization.

    A model gives each pair (2,) summed losses: of the chosen answer, and of the rejected one.
    The targets are those of the model that the run began with.
    """

    def __init__(self, beta: float, pairs: int, dtype: torch.dtype) -> None:
        self._beta, self._pairs, self._dtype, self._seen = beta, pairs, dtype, list[Tensor]()

    def complete(self, recipe: "LanguageRecipe[Any]", model: nn.Module, batch: Batch) -> Batch:
        return batch[0], recipe.reference_outputs(model, batch[0])

    def observe(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return the (pairs, 2) rewards of the chosen and the rejected answers."""
        return self._beta * (targets - output)

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        rewards = self.observe(output, targets)
        if torch.is_grad_enabled():
            self._seen.append(rewards.detach())
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum()

    def count(self, targets: Tensor) -> int:
        return len(targets)

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        return dict(zip(_METRICS, (_sums(observations) / len(observations)).tolist(), strict=True))

    def take_metrics(self, mesh: Mesh) -> dict[str, Any]:
        # Under pp, only the last stage has seen any.
        rewards = torch.cat([torch.zeros(0, 2, dtype=self._dtype, device=mesh.device), *self._seen])
        self._seen = []
        means = all_reduce(_sums(rewards), group=mesh._loss_group, check=False) / self._pairs
        return dict(zip(_METRICS, means.tolist(), strict=True))


def _sums(rewards: Tensor) -> Tensor:
    margins = rewards[:, 0] - rewards[:, 1]
    return torch.stack([margins.sum(), (margins > 0).sum().to(rewards.dtype), *rewards.sum(0)])
