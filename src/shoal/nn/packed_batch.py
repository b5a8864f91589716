"""Where the tokens of a padded batch lie, once its samples are put end to end.

Shapes: B samples, S positions, T tokens that are computed, R of those on this rank, N tokens of
all samples, H hidden.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.distributed import Group, Mesh
from shoal.nn.context_parallel import Ulysses
from shoal.ops import IGNORED, Sequences, attention, places_of


class PackedBatch(NamedTuple):
    tokens: Tensor  # (1, R), or a run of (B, S) if they are not packed
    positions: Tensor
    sequences: Sequences | None
    """The samples, with nothing shared. None if they are not packed."""
    real: Tensor  # (B, S)
    slots: Tensor  # (B, S): which of the T tokens each is
    sources: Tensor  # (T,): the first place of each in the flattened (B, S)
    places: Tensor  # (N,): the places that are real
    targets: Tensor  # (B, S)
    scored: Tensor
    """The places that have a target, and whose token is on this rank."""
    shape: torch.Size
    """Of the samples as they were given."""
    ulysses: Ulysses

    @classmethod
    def of(
        cls, tokens: Tensor, targets: Tensor, lengths: Tensor | None, packs: bool, shares: bool,
        trims: bool = True,
    ) -> "PackedBatch":  # fmt: skip
        """Pack tokens and targets (..., S) of these lengths (...). The host waits once.

        With `shares`, the tokens with which a sample begins as the one before it does are computed
        once. With `trims`, padding past the longest sample is dropped. A batch of no samples
        becomes one token that counts for nothing, since a rank must answer its peers' collectives.
        """
        shape, (tokens, targets) = tokens.shape[:-1], (x.flatten(0, -2) for x in (tokens, targets))
        lengths = tokens.new_full(shape, tokens.shape[1]) if lengths is None else lengths
        lengths, steps = lengths.flatten(), torch.arange(tokens.shape[1], device=tokens.device)
        if not len(tokens):
            tokens, targets = (
                F.pad(tokens, (0, 0, 0, 1)),
                F.pad(targets, (0, 0, 0, 1), value=IGNORED),
            )
            lengths = F.pad(lengths, (0, 1))
        ends, starts = lengths.clamp(min=1), torch.zeros_like(lengths)
        if packs and shares:
            alike = (tokens[1:] == tokens[:-1]).cumprod(1).sum(1)
            starts[1:] = torch.stack([alike, ends[:-1], ends[1:] - 1]).amin(0)
        sizes, shared, scored = torch.stack([ends, starts, (targets != IGNORED).sum(1)]).tolist()
        steps, tokens, targets = (
            x[..., : max(sizes) if trims else None] for x in (steps, tokens, targets)
        )
        present = steps < (ends[:, None] if packs else torch.full_like(ends, len(steps))[:, None])
        own = present & (steps >= starts[:, None])
        count = sum(sizes) if packs else own.numel()
        sources = places_of(own.flatten(), count - sum(shared))
        slots = torch.where(own, own.flatten().cumsum(0).view(own.shape) - 1, 0).cummax(0).values
        rows = 1 if packs else len(tokens)
        return cls(
            tokens.flatten()[sources].view(rows, -1),
            (sources % len(steps)).view(rows, -1),
            Sequences.of(sizes, tokens.device) if packs else None,
            steps < lengths[:, None],
            slots,
            sources,
            places_of(present.flatten(), count),
            targets,
            places_of(targets.flatten() != IGNORED, sum(scored)),
            shape,
            Ulysses(Group((0,), 0), len(sources) // rows),
        )

    def over(self, mesh: Mesh | None) -> "PackedBatch":
        """Keep only this rank's tokens, if the mesh has `cp`. Then the host waits once more."""
        if mesh is None or mesh.group("cp").size == 1:
            return self
        ulysses = Ulysses(mesh.group("cp"), self.ulysses.length)
        owners = self.slots.flatten()[self.scored] % ulysses.length // ulysses.run
        return self._replace(
            tokens=ulysses.own(self.tokens),
            positions=ulysses.own(self.positions),
            scored=self.scored[owners == ulysses.group.rank],
            ulysses=ulysses,
        )

    @property
    def are_pairs(self) -> bool:
        """Then each sample needs its own loss."""
        return len(self.shape) == 2

    def copies(self) -> Tensor:
        """Return (R,) counts of the real tokens that each stands for."""
        counts = torch.zeros_like(self.sources)
        counts.index_add_(0, self.slots.flatten(), self.real.flatten().long())
        return self._own(counts).flatten()

    def samples(self) -> Tensor:
        """Return the sample of each of `tokens`."""
        return self._own(self.sources // self.slots.shape[1])

    def _own(self, x: Tensor) -> Tensor:
        return self.ulysses.own(x.unflatten(0, (len(self.tokens), self.ulysses.length)))

    def unpack(self, x: Tensor) -> Tensor:
        """Turn (1, R, ...) into (B, S, ...), with any values in the padding."""
        every = self.ulysses.whole(x).flatten(0, 1)
        return every.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)

    def pack(self, x: Tensor) -> Tensor:
        """Turn (B, S, ...) into (1, R, ...)."""
        return self._own(x.flatten(0, 1).index_select(0, self.sources))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Apply causal `attention` within each sample to (1, R, heads, size) tensors."""

        def on_own_heads(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            own = None if sinks is None else self.ulysses.own_heads(sinks, query.shape[2])
            return attention(query, key, value, self.sequences, sinks=own, **options)

        return self.ulysses.attend(partial(self._unshared, on_own_heads), query, key, value)

    def _unshared(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Apply a function of (1, N, ...) tensors, in which nothing is shared, to (1, T, ...)."""
        if len(self.places) == len(self.sources):
            return function(*inputs)
        every = self.slots.flatten()[self.places]
        out = function(*(x.index_select(1, every) for x in inputs))
        return out.index_select(1, torch.searchsorted(self.places, self.sources))

    def loss(self, head: Callable[[Tensor, Tensor], Tensor], features: Tensor) -> Tensor:
        """Return what `head` makes of the rows of `features` that have targets, and those.

        That is their summed loss, or else each one's, which are summed here for each sample.
        """
        losses = self._on_targets(head, features)
        if not losses.dim():
            return self.ulysses.summed(losses)
        sums = self.ulysses.summed(self._spread(losses).sum(1))
        return sums[: self.shape.numel()].view(self.shape)

    def per_target(
        self, function: Callable[[Tensor, Tensor], Tensor], features: Tensor, length: int
    ) -> Tensor:
        """Return what `function` makes of each target's row, at its place among `length` positions.

        The samples have their given shape, and places without a target hold 0.
        """
        each = self.ulysses.summed(self._spread(self._on_targets(function, features)))
        padding = [0, 0] * (each.dim() - 2) + [0, length - each.shape[1]]
        return F.pad(each[: self.shape.numel()], padding).unflatten(0, self.shape)

    def _on_targets(self, function: Callable[[Tensor, Tensor], Tensor], features: Tensor) -> Tensor:
        ulysses, slots = self.ulysses, self.slots.flatten()[self.scored]
        own = slots // ulysses.length * ulysses.run + slots % ulysses.length - ulysses.start
        rows = features.flatten(0, -2).index_select(0, own)
        return function(rows, self.targets.flatten()[self.scored])

    def _spread(self, values: Tensor) -> Tensor:
        """Put the targets' values at their places in (B, S, ...)."""
        each = values.new_zeros(self.slots.numel(), *values.shape[1:])
        return each.index_copy(0, self.scored, values).unflatten(0, self.slots.shape)
