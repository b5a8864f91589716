"""A model's head, as objectives use it: for the usual loss, or for any other of the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.parallel import recomputed

Criterion = Callable[[Tensor, Tensor], Tensor]
"""(T,) losses for logits (T, vocabulary) and targets (T,)."""

cross_entropies: Criterion = partial(F.cross_entropy, reduction="none")
# Always as many, since all ranks must call the head equally often.
_CHUNKS = 8


@dataclass(frozen=True)
class Head:
    """Turns rows (T, hidden) into losses, without ever holding all their logits."""

    layer: Any
    criterion: Criterion | None = None
    """A recipe's own, in place of the cross-entropy."""
    tail: Callable[[Tensor], Tensor] = lambda logits: logits
    """What the model does to the layer's output."""
    scale: float | None = 1.0
    """The tail's factor, if it is no more than one and the layer can take its own loss."""

    def losses(self, sums: bool, rows: Tensor, targets: Tensor, temperature: float = 1) -> Tensor:
        """Return the summed loss or each target's, of the logits over the temperature."""
        if (
            self.scale is None
            or self.criterion
            or (temperature != 1 and self.layer.bias is not None)
        ):
            own = self.criterion or cross_entropies
            criterion = own if temperature == 1 else lambda x, y: own(x / temperature, y)
            return self.through(criterion, sums, rows, targets)
        self.layer.sums, factor = sums, self.scale / temperature
        return self.layer(rows if factor == 1 else rows * factor, targets)

    def through(self, criterion: Criterion, sums: bool, rows: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of a criterion or each target's, a chunk of logits at a time."""

        def losses(some: Tensor, wanted: Tensor) -> Tensor:
            logits = self.tail(self.layer(some[None]))[0]
            return criterion(logits.to(torch.promote_types(logits.dtype, torch.float32)), wanted)

        chunks = zip(rows.tensor_split(_CHUNKS), targets.tensor_split(_CHUNKS), strict=True)
        each = torch.cat([recomputed(losses, *chunk) for chunk in chunks])
        return each.sum() if sums else each


Readout = Callable[[Head, Tensor, Tensor], Tensor]
"""(T, ...) values for the rows (T, hidden) that have targets, and those targets (T,)."""
