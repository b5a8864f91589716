"""What a user's own router supplies. The layer does the rest, on any layout."""

from abc import ABC, abstractmethod

import torch.nn.functional as F
from torch import Tensor, nn


class Router(nn.Module, ABC):
    """Takes the gate's place in `shoal.MoE(..., router=)`. It may have parameters of its own.

    Shapes: B sequences, S tokens in each, H hidden, E experts, K choices per token.
    """

    def scores(self, x: Tensor, weight: Tensor) -> Tensor:
        """(..., E) for tokens (..., H), each by itself. `weight` (E, H) is the layer's."""
        return F.linear(x, weight)

    @abstractmethod
    def choose(self, scores: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The experts (B, S, K), their weights (B, S, K), and each sequence's balance loss (B,).

        `scores` (B, S, E) are of whole sequences, which are padding where `real` (B, S) is false.
        An expert of -1 is none. No sequence may affect another, or the layout would matter.
        """
