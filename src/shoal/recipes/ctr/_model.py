"""DeepFM, Wide & Deep and a pooled-slot DNN, as single-device code.

Shapes: B rows, L the most ids in one, F id columns, N numbers, D the size of an id's vector.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from shoal.nn import Linear
from shoal.ops import Moments, linear, linear_and_moments
from shoal.parallel import ReadsOnHost
from shoal.recipes.ctr._click_rows import unpadded
from shoal.recipes.ctr._config import ModelConfig
from shoal.recipes.ctr._schema import Schema
from shoal.sparse import EmbeddingBag, Table


def row_width(config: ModelConfig, dim: int) -> int:
    """An id's weight in the linear term comes after its vector, so that one lookup gets both."""
    return dim + (config.style != "dnn")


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
        self.style, self.dim = config.style, table.dim - row_width(config, 0)
        numbers = schema.numbers
        self.ids = EmbeddingBag(table, config.pooling)
        widths = [len(schema.id_columns) * table.dim + 2 * numbers, *config.hidden, 1]
        layers = [_FirstLayer(widths[0], widths[1]), *(Linear(*s) for s in pairwise(widths[1:]))]
        self.deep, self.out = nn.ModuleList(layers[:-1]), layers[-1]
        wide, pairs = numbers and self.style != "dnn", numbers and self.style == "deepfm"
        self.number_weights = nn.Parameter(torch.empty(2 * numbers)) if wide else None
        self.number_vectors = nn.Parameter(torch.empty(numbers, self.dim)) if pairs else None

    def forward(self, ids: Tensor, counts: Tensor, numbers: Tensor) -> Tensor:
        """(B,) logits for padded ids (B, L), counts (B, F), and numbers with flags (B, 2N)."""
        sizes, present = counts.flatten(), unpadded(ids, counts.sum(1))
        rows = self.ids(present, sizes.cumsum(0) - sizes).unflatten(0, counts.shape)
        numbers = numbers.to(rows.dtype)
        first, *rest = (*self.deep, self.out)
        x, sums, squares = first(rows, numbers)
        for layer in rest:
            x = layer(x.relu())
        logits = x[:, 0].to(rows.dtype)
        if self.style == "dnn":
            return logits
        logits = logits + sums[:, self.dim]
        if self.number_weights is not None:
            logits = logits + numbers @ self.number_weights
        if self.style == "deepfm":
            logits = logits + self._pairs(sums[:, : self.dim], squares[:, : self.dim], numbers)
        return logits

    def _pairs(self, sums: Tensor, squares: Tensor, numbers: Tensor) -> Tensor:
        """The sum of the dot products of all pairs of columns' vectors, from their two sums."""
        if self.number_vectors is not None:
            values = numbers[:, : len(self.number_vectors)]
            sums = sums + values @ self.number_vectors
            squares = squares + values.square() @ self.number_vectors.square()
        return (sums.square() - squares).sum(1) / 2
