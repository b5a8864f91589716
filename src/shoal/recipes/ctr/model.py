"""The click model, as single-device code, and how its weights carry over to other columns.

Shapes: B rows, L the most ids in one, F embedded columns, N numbers, D the size of an id's vector,
W a table row's width, K labels, X features, E experts, T ids of all rows' histories.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from shoal.batches import ReadsOnHost
from shoal.data.tabular import Schema, unpadded
from shoal.nn import Linear
from shoal.ops import Moments, linear, linear_and_moments
from shoal.ops.numba import Array, array, kernel
from shoal.recipes.ctr.config import CTRConfig, ModelConfig
from shoal.sparse import EmbeddingBag, Table


def _stack(widths: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(m for sizes in pairwise(widths) for m in (Linear(*sizes), nn.ReLU())))


class Cross(nn.ModuleList):
    """DCN-v2's layers (Wang et al., 2021), each of which adds x0 * (W x + b) to x."""

    def __init__(self, features: int, layers: int) -> None:
        super().__init__(Linear(features, features) for _ in range(layers))

    def forward(self, first: Tensor) -> Tensor:
        x = first
        for layer in self:
            x = x + first * layer(x)
        return x


class MMoE(nn.Module):
    """Ma et al., 2018. The experts have all but the last of the hidden layers, and towers that."""

    def __init__(self, features: int, hidden: Sequence[int], experts: int, labels: int) -> None:
        super().__init__()
        shared = hidden[:-1] or hidden
        tower = hidden[len(shared) - 1 :]
        self.experts = nn.ModuleList(_stack([features, *shared]) for _ in range(experts))
        self.gates = Linear(features, labels * experts)
        self.towers = nn.ModuleList(
            _stack(tower).append(Linear(tower[-1], 1)) for _ in range(labels)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, X) to logits (B, K)."""
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        shares = self.gates(x).unflatten(1, (len(self.towers), len(self.experts))).softmax(2)
        mixed = shares.to(outputs.dtype) @ outputs
        return torch.cat([tower(mixed[:, k]) for k, tower in enumerate(self.towers)], 1)


class HistoryAttention(nn.Module):
    """DIN's unit (Zhou et al., 2018), which also sees how far back in the history an id is."""

    _HIDDEN = 32

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.out = Linear(3 * width + 2, self._HIDDEN), Linear(self._HIDDEN, 1)

    def forward(self, past: Tensor, candidates: Tensor, ages: Tensor) -> Tensor:
        """Return (T, 1) weights, for rows (T, W) and ages (T,) that are 0 for the latest."""
        recency = 1 / (1 + ages[:, None].to(past.dtype))
        x = torch.cat([past, candidates, past * candidates, recency, recency.log()], 1)
        return recency + self.out(self.hidden(x).relu())

    def for_each(self, past: Tensor, candidates: Tensor) -> Tensor:
        """Return the (B, H) weights of one history (H, W) for each of the candidates (B, W).

        The first layer is linear in the candidate, so one loop does all pairs. It runs on the CPU,
        and takes no gradient.
        """
        recency = 1 / torch.arange(len(past), 0, -1, dtype=past.dtype, device=past.device)
        of_past, of_candidate, of_both, of_age = self.hidden.weight.split(
            [past.shape[1]] * 3 + [2], 1
        )
        ages = torch.stack([recency, recency.log()], 1)
        bias = past @ of_past.T + ages @ of_age.T + self.hidden.bias
        weight = of_candidate + past[:, None] * of_both
        scores = _through_relu(*map(array, (candidates.T, weight, bias, self.out.weight[0])))
        return torch.from_numpy(scores).T + (recency + self.out.bias)


@kernel
def _through_relu(x: Array, weight: Array, bias: Array, out: Array) -> Array:
    """Return (H, B) out @ relu(weight[h] @ x + bias[h]), for x (W, B) and weight (H, units, W)."""
    scores, unit = np.zeros((len(weight), x.shape[1]), x.dtype), np.empty(x.shape[1], x.dtype)
    for past in range(len(weight)):
        for number in range(len(out)):
            unit[:] = bias[past, number]
            for column in range(len(x)):
                factor = weight[past, number, column]
                for row in range(len(unit)):
                    unit[row] += factor * x[column, row]
            for row in range(len(unit)):
                scores[past, row] += out[number] * max(unit[row], x.dtype.type(0))
    return scores


def row_width(config: ModelConfig, dim: int) -> int:
    """Return a row's width. The linear term follows the vector, so that one lookup gets both."""
    return dim + (config.style in ("deepfm", "wide-deep"))


class _FirstLayer(Linear):
    """Takes the rows and the numbers without joining them, and returns the rows' moments too."""

    def _multiplications(self, rows: Tensor, _: Tensor) -> int:
        return len(rows) * self.weight.numel()

    def forward(self, rows: Tensor, numbers: Tensor) -> Moments:  # type: ignore[override]
        for_rows, for_numbers = self.weight.split([rows.shape[1:].numel(), numbers.shape[1]], 1)
        x, sums, squares = linear_and_moments(rows, for_rows)
        return x + linear(numbers, for_numbers, self.bias), sums, squares


class ClickModel(ReadsOnHost):
    _host_inputs = 2

    def __init__(self, config: ModelConfig, schema: Schema, table: Table) -> None:
        super().__init__()
        self.config, self.dim = config, table.dim - row_width(config, 0)
        numbers, labels, is_wide = schema.numbers, len(schema.suffixes), row_width(config, 0)
        self.ids = EmbeddingBag(table, config.pooling)
        places = {column.name: place for place, column in enumerate(schema.id_columns)}
        self._histories = {
            f"of_{c.name}".replace(".", "_"): (places[c.name], places[c.shares])
            for c in schema.id_columns
            if c.shares
        }
        # An item's linear term is for when it is the candidate. Older models add a history's too.
        self._vectors_only = {
            places[c.name]
            for c in schema.id_columns
            if c.shares and c.filled is not None and is_wide
        }
        attended = self._histories if config.history == "din" else ()
        self.attention = nn.ModuleDict({name: HistoryAttention(table.dim) for name in attended})
        features = len(schema.embedded) * table.dim + 2 * numbers
        self.cross = Cross(features, config.cross_layers) if config.style == "dcn" else None
        self.mixture = MMoE(features, config.hidden, config.experts, labels) if labels > 1 else None
        if self.mixture is None:
            first, *rest = pairwise([features, *config.hidden, 1])
            layers = [(Linear if self.cross else _FirstLayer)(*first), *(Linear(*s) for s in rest)]
            self.deep, self.out = nn.ModuleList(layers[:-1]), layers[-1]
        wide, pairs = numbers and is_wide, numbers and config.style == "deepfm"
        self.number_weights = nn.Parameter(torch.empty(2 * numbers)) if wide else None
        self.number_vectors = nn.Parameter(torch.empty(numbers, self.dim)) if pairs else None
        # Labels share the linear term and the pairs, and each learns how much it wants of them.
        self.shares = nn.Parameter(torch.empty(labels)) if labels > 1 and is_wide else None

    def forward(
        self,
        ids: Tensor,
        counts: Tensor,
        numbers: Tensor,
        shared: Mapping[int, Tensor] | None = None,
    ) -> Tensor:
        """Return logits (B,) or (B, K), for padded ids (B, L), counts (B, F), and numbers (B, 2N).

        `shared` has the histories that are the same in all rows, by their columns' places.
        """
        present = unpadded(ids, counts.sum(1))
        if self._histories:
            rows = self._with_histories(present, counts, shared or {})
        else:
            rows = self._pooled(present, counts)
        numbers = numbers.to(rows.dtype)
        deep, sums, squares = self._deep(rows, numbers)
        logits = deep.to(rows.dtype)
        if not row_width(self.config, 0):
            return logits
        terms = [sums[:, self.dim]]
        if self.number_weights is not None:
            terms.append(numbers @ self.number_weights)
        if self.config.style == "deepfm":
            terms.append(self._pairs(sums[:, : self.dim], squares[:, : self.dim], numbers))
        for term in terms:
            logits = logits + (term if self.shares is None else term[:, None] * self.shares)
        return logits

    def _pooled(self, ids: Tensor, counts: Tensor) -> Tensor:
        """Return (B, F, W), for the ids of one cell after another."""
        sizes = counts.flatten()
        return self.ids(ids, sizes.cumsum(0) - sizes).unflatten(0, counts.shape)

    def _with_histories(self, ids: Tensor, counts: Tensor, shared: Mapping[int, Tensor]) -> Tensor:
        """Pool as `_pooled` does, with each history's last ids weighed by attention."""
        cells, sizes = torch.repeat_interleave(counts.flatten()), counts.clone()
        samples, columns = cells // counts.shape[1], cells % counts.shape[1]
        ages = counts.flatten().cumsum(0)[cells] - 1 - torch.arange(len(cells))
        sizes[:, [place for place, _ in self._histories.values()]] = 0
        rows = list(self._pooled(ids[sizes.flatten()[cells] > 0], sizes).unbind(1))
        for name, (place, item) in self._histories.items():
            if place in shared:
                rows[place] = self._shared_history(name, shared[place], rows[item])
                continue
            kept = (columns == place) & (ages < self.config.history_length)
            past, owners = self._past(place, ids[kept]), samples[kept].to(rows[item].device)
            if name in self.attention:
                candidates = rows[item].index_select(0, owners)
                past = past * self.attention[name](past, candidates, ages[kept].to(past.device))
            rows[place] = rows[place].index_add(0, owners, past)
            if self.config.pooling == "mean":
                lengths = counts[:, place, None].clamp(1, self.config.history_length)
                rows[place] = rows[place] / lengths.to(past)
        return torch.stack(rows, 1)

    def _past(self, place: int, ids: Tensor) -> Tensor:
        """Return the (T, W) rows of a history's ids."""
        past = self.ids(ids[:, None])
        return (
            nn.functional.pad(past[:, : self.dim], (0, 1)) if place in self._vectors_only else past
        )

    def _shared_history(self, name: str, ids: Tensor, candidates: Tensor) -> Tensor:
        """Return (B, W), for the one history that all of the candidates (B, W) have."""
        past = self._past(self._histories[name][0], ids[-self.config.history_length :])
        pooled = past.sum(0).expand_as(candidates)
        if name in self.attention and len(past):
            attention = self.attention[name]
            assert isinstance(attention, HistoryAttention)
            pooled = attention.for_each(past, candidates) @ past
        return pooled / max(1, len(past)) if self.config.pooling == "mean" else pooled

    def _deep(self, rows: Tensor, numbers: Tensor) -> Moments:
        """Return the deep part's logits, and the sums of the rows and of their squares."""
        if self.cross or self.mixture:
            x, sums = torch.cat([rows.flatten(1), numbers], 1), rows.sum(1)
            x, squares = self.cross(x) if self.cross else x, rows.square().sum(1)
            if self.mixture:
                return self.mixture(x), sums, squares
        first, *rest = (*self.deep, self.out)
        x, sums, squares = (first(x), sums, squares) if self.cross else first(rows, numbers)
        for layer in rest:
            x = layer(x.relu())
        return x[:, 0], sums, squares

    def _pairs(self, sums: Tensor, squares: Tensor, numbers: Tensor) -> Tensor:
        """Return the sum of the dot products of all pairs of columns' vectors, from two sums."""
        if self.number_vectors is not None:
            values = numbers[:, : len(self.number_vectors)]
            sums = sums + values @ self.number_vectors
            squares = squares + values.square() @ self.number_vectors.square()
        return (sums.square() - squares).sum(1) / 2


def feature_axes(
    config: ModelConfig, schema: Schema, width: int, name: str
) -> dict[int, list[tuple[str, str, int]]]:
    """Return the dimensions of a parameter that run over the columns, and each place's meaning."""
    ids = [("id", column.name, n) for column in schema.embedded for n in range(width)]
    values, missing = (
        [(part, column.name, n) for column in schema.number_columns for n in range(column.width)]
        for part in ("value", "missing")
    )
    every, first = ids + values + missing, "deep.0" if config.hidden else "out"
    if re.fullmatch(rf"({first}|mixture\.gates|mixture\.experts\.\d+\.0)\.weight", name):
        return {1: every}
    if name.startswith("cross."):
        return {0: every, 1: every} if name.endswith("weight") else {0: every}
    return {"number_weights": {0: values + missing}, "number_vectors": {0: values}}.get(name, {})


def output_of(name: str, config: ModelConfig) -> int | None:
    """Return the label to whose logit a parameter is added, if it is such a bias."""
    last = 2 * (len(config.hidden) > 1)  # A tower's layer and its ReLU come first.
    found = re.fullmatch(rf"out\.bias|mixture\.towers\.(\d+)\.{last}\.bias", name)
    return int(found[1] or 0) if found else None


def with_earlier_scales(schema: Schema, earlier: Schema) -> Schema:
    def scales(of: Schema) -> dict[tuple[str, int], tuple[float, float]]:
        places = [(column.name, n) for column in of.number_columns for n in range(column.width)]
        return dict(zip(places, zip(of.means, of.deviations, strict=True), strict=True))

    old = scales(earlier)
    pairs = [old.get(place, new) for place, new in scales(schema).items()]
    return replace(schema, means=tuple(m for m, _ in pairs), deviations=tuple(d for _, d in pairs))


def carried_over(
    name: str, weight: Tensor, config: CTRConfig, earlier: Schema, schema: Schema
) -> Tensor:
    width = row_width(config.model, config.table.dim)
    old, new = (feature_axes(config.model, each, width, name) for each in (earlier, schema))
    for dim, features in new.items():
        places = {feature: place for place, feature in enumerate(old[dim])}
        weight = torch.cat([weight, torch.zeros_like(weight.narrow(dim, 0, 1))], dim)
        weight = weight.index_select(
            dim, torch.tensor([places.get(f, len(places)) for f in features])
        )
    return weight
