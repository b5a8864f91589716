"""Any loss of each target's logits, for a head that cannot take the usual one by itself."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.parallel import recomputed

Criterion = Callable[[Tensor, Tensor], Tensor]
"""(T,) losses for logits (T, vocabulary) and targets (T,)."""

cross_entropies: Criterion = partial(F.cross_entropy, reduction="none")
# Always as many, since all ranks must call the head equally often.
_CHUNKS = 8


def losses_through(
    head: Callable[[Tensor], Tensor],
    criterion: Criterion,
    sums: bool,
    rows: Tensor,
    targets: Tensor,
) -> Tensor:
    """The summed loss or each target's, for rows (T, hidden), a chunk of logits at a time."""

    def losses(some: Tensor, wanted: Tensor) -> Tensor:
        logits = head(some[None])[0]
        return criterion(logits.to(torch.promote_types(logits.dtype, torch.float32)), wanted)

    chunks = zip(rows.tensor_split(_CHUNKS), targets.tensor_split(_CHUNKS), strict=True)
    each = torch.cat([recomputed(losses, *chunk) for chunk in chunks])
    return each.sum() if sums else each
