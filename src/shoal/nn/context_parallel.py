"""`cp`: Ulysses context parallelism.

Each rank has a run of every row's tokens, and in attention all tokens of some heads.
So attention is single-device code, and its work is even however the mask falls. All ranks end with
the same loss. Gradients are those of the sum of these, and are averaged like any replicas'.
Shapes: B rows, T tokens in each, R of them on a rank, N heads, D head size.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.distributed import Exchange, Group, linked, transport


def _padded(x: Tensor, dim: int, size: int) -> Tensor:
    missing = size - x.shape[dim]
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, missing)) if missing else x


class Ulysses(NamedTuple):
    """Rows of `length` tokens, in equal runs over the group. Zeros fill up the last runs."""

    group: Group
    length: int

    @property
    def run(self) -> int:
        return -(-self.length // self.group.size)

    @property
    def start(self) -> int:
        return self.group.rank * self.run

    def own(self, x: Tensor) -> Tensor:
        """Return this rank's (B, R, ...) of (B, T, ...)."""
        if self.group.size == 1:
            return x
        return _padded(x, 1, self.run * self.group.size).narrow(1, self.start, self.run)

    def whole(self, x: Tensor) -> Tensor:
        """Gather the ranks' (B, R, ...) into (B, T, ...)."""
        if self.group.size == 1:
            return x
        return self._joined(self._send(x.expand(self.group.size, *x.shape))())

    def summed(self, x: Tensor) -> Tensor:
        """Sum over the ranks, all of which must then do the same with the result."""
        if (group := self.group).size == 1:
            return x
        return linked(
            x,
            lambda own: transport.all_reduce(transport.dense(own).clone(), "sum", group),
            partial(torch.mul, other=group.size),
        )

    def own_heads(self, values: Tensor, held: int) -> Tensor:
        """Return the (held,) of (N,) values for the query heads that `attend` gives this rank."""
        if self.group.size == 1:
            return values
        return _padded(values, 0, held * self.group.size).narrow(0, held * self.group.rank, held)

    def attend(
        self, function: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Apply a function of (B, T, N, D) tensors to (B, R, N, D) ones.

        Key-value heads that the ranks do not divide are repeated, and filled up with zeros.
        """
        if (ranks := self.group.size) == 1:
            return function(query, key, value)
        heads, kv_heads = query.shape[2], key.shape[2]
        copies = _fairest_copies(heads, kv_heads, ranks)
        if copies > 1:
            key, value = key.repeat_interleave(copies, 2), value.repeat_interleave(copies, 2)
        held = -(-kv_heads * copies // ranks)
        counts = held * heads // (kv_heads * copies), held, held
        arrivals = [
            self._send(_padded(x, 2, count * ranks).unflatten(2, (ranks, count)).movedim(2, 0))
            for x, count in zip((query, key, value), counts, strict=True)
        ]
        out = function(*[self._joined(arrival()) for arrival in arrivals])
        runs = _padded(out, 1, self.run * ranks).unflatten(1, (ranks, self.run)).movedim(1, 0)
        return self._send(runs)().movedim(0, 2).flatten(2, 3).narrow(2, 0, heads)

    def _send(self, parts: Tensor) -> Callable[[], Tensor]:
        ones = [1] * self.group.size
        return Exchange(ones, ones, self.group).start(parts)

    def _joined(self, runs: Tensor) -> Tensor:
        return runs.movedim(0, 1).flatten(1, 2).narrow(1, 0, self.length)


def _fairest_copies(heads: int, kv_heads: int, ranks: int) -> int:
    """Return the fewest copies of each key-value head that give a rank the fewest query heads."""
    sharing = heads // kv_heads
    choices = [copies for copies in range(1, sharing + 1) if sharing % copies == 0]
    loads = [-(-kv_heads * copies // ranks) * (sharing // copies) for copies in choices]
    return choices[loads.index(min(loads))]
