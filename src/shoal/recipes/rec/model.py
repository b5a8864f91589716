"""The next-item model, as single-device code. An item has one vector, as input and as output.

Shapes: B samples, L the longest history that counts, N histories, T events in all of them,
D the width, V items in the catalogue, C of those at once.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shoal.batches import ReadsOnHost
from shoal.data.tabular import places_in, spans
from shoal.devices import without_autocast
from shoal.nn import MLP, Linear, RMSNorm
from shoal.nn.attention import Angles, Dropout, Packing, rotary_angles
from shoal.nn.moe import MoE
from shoal.ops import Sequences, attention, linear, rms_norm, rotate, softmax_
from shoal.ops.numba import Array, array, kernel, run_parts, split, uniforms
from shoal.recipes.rec.catalogue import Catalogue
from shoal.recipes.rec.config import ModelConfig
from shoal.recipes.rec.data import MISSED, Histories
from shoal.sparse import EmbeddingBag, Table

_ROTARY_BASE, _NORM_EPS, _ROW_EPS = 1000.0, 1e-6, 1e-12
# A score starts as this multiple of a cosine. The last norm's weight then learns the temperature.
_SHARPNESS = 12
_TIE = 128
_SCORES_AT_ONCE, _FEWEST_ITEMS_AT_ONCE, _MOST_ITEMS_AT_ONCE = 1 << 22, 1 << 10, 1 << 17


class Draw(NamedTuple):
    """What a step has drawn. It is the same in all of its micro-batches, on all ranks."""

    negatives: Array  # rising places in the catalogue
    log_weights: Array  # how many items each stands for
    hidden: float  # the share of the items that are known by their features alone
    key: int  # decides which


class Packed(NamedTuple):
    """Where packed events lie in a grid of (rows, width), whose rows hold whole histories."""

    packing: Packing
    shape: tuple[int, int]
    angles: Angles

    def padded(self, x: Tensor) -> Tensor:
        """Spread (T, ...) over the grid, with zeros between."""
        places = self.packing.samples, self.packing.positions
        return x.new_zeros(*self.shape, *x.shape[1:]).index_put(places, x)

    def distances(self) -> tuple[Tensor, Tensor]:
        """Return how far (width, width) keys lie back, and (rows, width, width) which are seen."""
        owners = self.padded(self.packing.sequences.owners(len(self.packing.samples)) + 1)
        steps = torch.arange(self.shape[1], device=owners.device)
        back = steps[:, None] - steps
        return back.clamp(min=0), (owners[:, :, None] == owners[:, None]) & (back >= 0)


class SoftmaxAttention(nn.Module):
    """SASRec's layer (Kang and McAuley, 2018), with rotary positions."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.projection, self.out = Linear(width, 3 * width, False), Linear(width, width, False)

    def forward(self, x: Tensor, packed: Packed) -> Tensor:
        heads = self.projection(x).view(1, len(x), 3 * self.heads, x.shape[1] // self.heads)
        turned, value = heads.split([2 * self.heads, self.heads], 2)
        query, key = (rotate(turned, *packed.angles) if len(x) else turned).chunk(2, 2)
        return self.out(attention(query, key, value, packed.packing.sequences).reshape(x.shape))


class PointwiseAttention(nn.Module):
    """HSTU's layer (Zhai et al., 2024): SiLU in place of the softmax, and a gate on the result.

    Its bias is by distance alone, since a request has no times.
    """

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.projection, self.out = Linear(width, 4 * width, False), Linear(width, width, False)
        self.distance_bias = nn.Parameter(torch.empty(config.history_length))
        self.norm = RMSNorm(width, _NORM_EPS)

    def forward(self, x: Tensor, packed: Packed) -> Tensor:
        gate, rest = F.silu(self.projection(x)).split([x.shape[1], 3 * x.shape[1]], 1)
        heads = packed.padded(rest).unflatten(2, (3, self.heads, x.shape[1] // self.heads))
        (query, key, value), (back, is_seen) = heads.permute(2, 0, 3, 1, 4), packed.distances()
        weights = F.silu(query @ key.mT + self.distance_bias[back]) * is_seen[:, None]
        gathered = (weights / len(self.distance_bias) @ value).transpose(1, 2)
        return self.out(self.norm(packed.packing.take(gathered).flatten(1)) * gate)


class Pooling(nn.Module):
    """A user tower's first step: the mean of a history, weighted by learned recency."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.distance_bias = nn.Parameter(torch.empty(config.history_length))

    def forward(self, x: Tensor, packed: Packed) -> Tensor:
        back, is_seen = packed.distances()
        logits = self.distance_bias[back] - back.to(self.distance_bias.dtype).log1p()
        weights = logits.masked_fill(~is_seen, -torch.inf).softmax(2)
        return packed.packing.take(weights.to(x.dtype) @ packed.padded(x))


class Block(nn.Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        kind = {"sasrec": SoftmaxAttention, "hstu": PointwiseAttention}.get(config.style)
        self.attention = kind(config, width) if kind else None
        self.attention_norm = RMSNorm(width, _NORM_EPS) if kind else None
        self.mlp: nn.Module | None = None
        if config.experts:
            self.mlp = MoE(width, width, config.experts, min(config.top_k, config.experts))
        elif config.style != "hstu":  # Its gate does an MLP's work.
            self.mlp = MLP(width, 2 * width, gated=True)
        self.mlp_norm = RMSNorm(width, _NORM_EPS) if self.mlp else None
        self.attention_drop, self.mlp_drop = Dropout(config.dropout), Dropout(config.dropout)

    def forward(self, x: Tensor, packed: Packed) -> Tensor:
        """Map (T, D) to the same shape."""
        if self.attention and self.attention_norm:
            attended = self.attention(self.attention_norm(x), packed)
            x = x + self.attention_drop(attended, packed.packing)
        if self.mlp and self.mlp_norm:
            # In training the grid is full, and experts are balanced within each of its rows.
            rows = self.mlp_norm(x).view(
                *(packed.shape if self.training else x.shape[:1]), x.shape[1]
            )
            x = x + self.mlp_drop(self.mlp(rows).view(x.shape), packed.packing)
        return x


class _SampledSoftmax(torch.autograd.Function):
    """The summed loss of users (T, D) who want items (T, D), against the same others (C, D).

    The others' logits get a `bias` (C,), and the `masked` pairs of a user and another do not count.
    Autograd would make six passes over the (T, C) logits, which took as long as their matmuls.
    """

    @staticmethod
    def forward(
        ctx: Any, users: Tensor, wanted: Tensor, others: Tensor, bias: Tensor, masked: Any
    ) -> Tensor:
        others = F.pad(others, (0, 0, 0, 1))  # The last column is for the wanted items.
        logits = linear(users, others, F.pad(bias, (0, 1)))
        logits[masked] = -torch.inf
        logits[:, -1] = own = (users * wanted).sum(1)
        totals = softmax_(logits)
        ctx.save_for_backward(users, wanted, others, logits)
        return (totals - own).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        users, wanted, others, shares = ctx.saved_tensors
        users, missing = users * grad, shares[:, -1:] - 1
        for_users = (linear(shares, others.T) + missing * wanted) * grad
        return for_users, missing * users, linear(users.T, shares.T).T[:-1], None, None


@kernel
def _inner_products(user: Array, vectors: Array, bias: Array, out: Array) -> None:
    for item in range(len(vectors)):
        total = bias[item]
        for column in range(len(user)):
            total += user[column] * vectors[item, column]
        out[item] = total


def _scored(users: Tensor, vectors: Tensor, bias: Tensor) -> Tensor:
    """Return (N, C) scores. One user's are bound by memory, which torch reads on one thread."""
    if len(users) != 1 or not users.is_cpu or users.itemsize < 4:
        return linear(users, vectors, bias)
    scores = users.new_empty(1, len(vectors))
    user, rows, offsets, out = map(array, (users[0], vectors, bias, scores[0]))
    run_parts(
        split(len(rows), 8 * len(user)),
        lambda _, a, b: _inner_products(user, rows[a:b], offsets[a:b], out[a:b]),
    )
    return scores


class RecModel(ReadsOnHost):
    _host_inputs = 3

    def __init__(
        self, config: ModelConfig, catalogue: Catalogue, table: Table, repeats: bool
    ) -> None:
        super().__init__()
        self.config, self.catalogue, self.repeats = config, catalogue, repeats
        self.items = EmbeddingBag(table, "sum")
        self.drop = Dropout(config.dropout)
        self.pooling = Pooling(config) if config.style == "two-tower" else None
        self.blocks = nn.ModuleList(Block(config, table.dim) for _ in range(config.layers))
        self.norm = RMSNorm(table.dim, _NORM_EPS)
        self.draw = Draw(np.empty(0, np.int64), np.empty(0), 0.0, 0)
        self._kept: tuple[Tensor, Tensor] | None = None

    def forward(self, items: Tensor, lengths: Tensor, following: Tensor | None = None) -> Tensor:
        """Each sample has histories of `lengths` (B, any), end to end in `items` (B, any).

        In training, return the summed loss of the `following` (B, L) item of every event. Else
        there is one for each history: return their losses and ranks (N, 2). With no `following`,
        return the users' vectors (N, D). A history with no known item has zeros, and rank -1.
        """
        sizes = lengths.numpy()
        is_given = np.arange(items.shape[1]) < sizes.sum(1)[:, None]
        is_real = sizes > 0 if following is not None else np.ones(sizes.shape, bool)
        past = Histories(items.numpy()[is_given], sizes[is_real])
        if following is None:
            return self._users(past)
        if self.training:
            return self._loss(past, following.numpy().ravel(), items.shape)
        return self._ranks(self._users(past), past, following.numpy()[is_real])

    def vectors(self, places: Array, counted: int = 0) -> Tensor:
        """Return (len(places), D), all of one length. An item without rows, or -1, has zeros.

        The first `counted` are events. Others do not help an item to get or keep its row.
        """
        ids, bounds, weights = self.catalogue.bags(places.clip(0))
        weights = weights * (places >= 0).repeat(np.diff(bounds))
        if self.training and self.draw.hidden:
            is_hidden = uniforms(ids[bounds[:-1]], self.draw.key, 1)[:, 0] < self.draw.hidden
            weights[bounds[:-1][is_hidden & (np.diff(bounds) > 1)]] = 0
        lookup = torch.from_numpy(ids), bounds, torch.from_numpy(weights)
        out = self.items._pooled(*lookup, counted=bounds[counted])
        # An item that waits for admission has no direction, and must get no gradient for one.
        out = out * out.detach().any(1, keepdim=True) if self.training else out
        return rms_norm(out, out.new_ones(out.shape[1]), _ROW_EPS)

    def _encode(self, x: Tensor, lengths: Array, in_rows: Array, shape: tuple[int, ...]) -> Tensor:
        """Encode (T, D) events of histories with these `lengths`, so many in each row of a grid."""
        rows = torch.from_numpy(np.arange(len(in_rows)).repeat(in_rows)).to(x.device)
        positions = torch.from_numpy(spans(np.zeros_like(in_rows), in_rows)).to(x.device)
        packing = Packing(Sequences.of(lengths.tolist(), x.device), rows, positions)
        angles = rotary_angles(positions, x.shape[1] // self.config.heads, _ROTARY_BASE, x.dtype)
        packed = Packed(packing, (shape[0], shape[1]), angles)
        x = self.drop(x, packing)
        x = self.pooling(x, packed) if self.pooling else x
        for block in self.blocks:
            x = block(x, packed)
        return self.norm(x) * (_SHARPNESS / x.shape[1])

    def _loss(self, past: Histories, following: Array, shape: torch.Size) -> Tensor:
        """Return the summed loss of a softmax whose negatives stand for all other items."""
        count, (negatives, log_weights, *_) = len(following), self.draw
        every = self.vectors(np.concatenate([following, past.items, negatives]), counted=count)
        wanted, inputs, others = every.split([count, count, len(negatives)])
        users = self._encode(inputs, past.lengths, np.full(shape[0], shape[1]), shape)
        bias, masked = torch.from_numpy(log_weights).to(others), self._no_rivals(past, following)
        with without_autocast(users.device):
            return _SampledSoftmax.apply(users.to(others.dtype), wanted, others, bias, masked)

    def _no_rivals(self, past: Histories, following: Array) -> tuple[Array, ...]:
        """Return the pairs of an event and a negative that is its target, or has been seen."""
        columns = places_in(self.draw.negatives, following)
        rows = np.flatnonzero(columns >= 0)
        pairs = [(rows, columns[rows])]
        if not self.repeats:
            columns = places_in(self.draw.negatives, past.items)
            rows = np.flatnonzero(columns >= 0)
            later = past.lengths.cumsum()[past.owners()[rows]] - rows
            pairs.append((spans(rows, later), columns[rows].repeat(later)))
        return tuple(map(np.concatenate, zip(*pairs, strict=True)))

    def _users(self, past: Histories) -> Tensor:
        """Return (N, D), from the known items among each history's last L."""
        lengths = past.lengths.clip(max=self.config.history_length)
        latest = Histories(past.items[spans(past.lengths.cumsum() - lengths, lengths)], lengths)
        x = self.vectors(latest.items)
        is_known = x.any(1)
        lengths = np.bincount(latest.owners()[is_known.cpu().numpy()], minlength=len(lengths))
        some = lengths[lengths > 0]
        x = self._encode(x[is_known], some, some, (len(some), some.max(initial=0)))
        users = x.new_zeros(len(lengths), x.shape[1])
        users[torch.from_numpy(lengths > 0)] = x[some.cumsum() - 1]
        return users

    def keep_vectors(self) -> None:
        """Keep all items' vectors in one matrix, for a model that no longer learns."""
        first = self.vectors(np.empty(0, np.int64))
        kept = (
            first.new_empty(len(self.catalogue), first.shape[1]),
            first.new_empty(len(self.catalogue)),
        )
        for start, *parts in self._candidates(_MOST_ITEMS_AT_ONCE >> 3):
            for whole, part in zip(kept, parts, strict=True):
                whole[start : start + len(part)] = part
        self._kept = kept

    def _candidates(self, at_once: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each chunk's start, its vectors (C, D), and a (C,) bias, -inf without a row."""
        for start in range(0, len(self.catalogue), at_once):
            if self._kept:
                yield start, self._kept[0][start:][:at_once], self._kept[1][start:][:at_once]
            else:
                vectors = self.vectors(np.arange(start, min(start + at_once, len(self.catalogue))))
                yield start, vectors, vectors.any(1).to(vectors.dtype).log()

    def scores(self, users: Tensor, past: Histories) -> Iterator[tuple[int, Tensor]]:
        """Yield where each chunk of the catalogue starts, and its scores (N, C).

        An item that may not be recommended has -inf.
        """
        owners, seen = (np.empty(0, np.int64),) * 2 if self.repeats else past.seen()
        at_once = min(_SCORES_AT_ONCE // max(1, len(users)), _MOST_ITEMS_AT_ONCE)
        for start, vectors, bias in self._candidates(max(at_once, _FEWEST_ITEMS_AT_ONCE)):
            with without_autocast(users.device):  # In bf16, many items would tie.
                scores = _scored(users.to(vectors.dtype), vectors, bias)
            some = slice(*seen.searchsorted([start, start + len(vectors)]))
            scores[owners[some], seen[some] - start] = -torch.inf
            yield start, scores

    def _ranks(self, users: Tensor, past: Histories, following: Array) -> Tensor:
        """Return (N, 2): the loss over the whole catalogue, and how many items come first."""
        wanted = self.vectors(following)
        own = (users.to(wanted.dtype) * wanted).sum(1)
        rivals, ahead = torch.full_like(own, -torch.inf), torch.zeros_like(own, dtype=torch.int64)
        # Items with the same features tie, but for rounding. The wanted one then comes last.
        least = own - _TIE * torch.finfo(own.dtype).eps
        is_offered = torch.zeros_like(own, dtype=torch.bool)
        for start, scores in self.scores(users, past):
            rows = np.flatnonzero((following >= start) & (following < start + scores.shape[1]))
            is_offered[rows] = scores[rows, following[rows] - start].isfinite()
            scores[rows, following[rows] - start] = -torch.inf
            ahead += (scores >= least[:, None]).count_nonzero(1)
            scores[:, 0].clamp_(min=torch.finfo(scores.dtype).min / 2)  # All may be -inf.
            rivals = torch.logaddexp(rivals, softmax_(scores))
        ranks = ahead.where(is_offered, MISSED).where(users.any(1), -1)
        return torch.stack([F.softplus(rivals - own, threshold=40), ranks.to(own.dtype)], 1)
