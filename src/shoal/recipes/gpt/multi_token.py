"""Multi-token prediction as in DeepSeek-V3: each further block predicts one token further on.

Shapes: B samples, S positions, R tokens on this rank, H hidden.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.nn import Linear, PackedBatch
from shoal.nn.attention import Angles
from shoal.ops import IGNORED
from shoal.parallel import AuxiliaryLoss


def shifted(x: Tensor, places: int, filler: int) -> Tensor:
    """Return (B, S) with each place's value taken from that many places later."""
    return F.pad(x, (0, places), value=filler)[:, places:]


class MTPModule(nn.Module):
    def __init__(self, hidden: int, norm: Callable[[], nn.Module], block: nn.Module) -> None:
        super().__init__()
        self.features_norm, self.token_norm = norm(), norm()
        self.join = Linear(2 * hidden, hidden, bias=False)
        self.block, self.norm = block, norm()

    def forward(
        self, x: Tensor, embedded: Tensor, angles: Angles | None, packed: PackedBatch
    ) -> Tensor:
        joined = self.join(torch.cat([self.features_norm(x), self.token_norm(embedded)], -1))
        return self.block(joined, angles, None, packed)


class MultiTokenPrediction(AuxiliaryLoss):
    """Adds the further blocks' loss, by the model's embedding and head."""

    def __init__(self, depths: list[MTPModule], weight: float) -> None:
        super().__init__()
        self.depths, self.coefficient = nn.ModuleList(depths), weight / len(depths)

    def forward(
        self,
        x: Tensor,
        later: list[PackedBatch],
        angles: Angles | None,
        embed: Callable[[Tensor], Tensor],
        head: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Note the loss for features x (1, R, H), and return them unchanged.

        `later` has the samples shifted by 1, 2 and so on.
        """
        features, means = x, []
        for depth, packed in zip(self.depths, later, strict=True):
            x = depth(x, embed(packed.tokens), angles, packed)
            sums = packed.loss(head, depth.get_submodule("norm")(x))
            means.append(sums / (packed.targets != IGNORED).sum(1).clamp(min=1)[: len(sums)])
        # A mean for each sample, so that it does not matter how they are shared out.
        self._loss = self.coefficient * torch.stack(means).sum() / max(1, len(means[0]))
        return features
