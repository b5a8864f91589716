"""DeepFM, Wide & Deep and a pooled-slot DNN, as single-device code.

Shapes: B rows, L the most ids in one, F id columns, N numbers, D the size of an id's vector.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from shoal.layers._basic import Linear
from shoal.recipes.ctr._config import ModelConfig
from shoal.recipes.ctr._schema import Schema
from shoal.sparse._modules import EmbeddingBag
from shoal.sparse._table import Table


def row_width(config: ModelConfig, dim: int) -> int:
    """An id's weight in the linear term comes after its vector, so that one lookup gets both."""
    return dim + (config.style != "dnn")


class ClickModel(nn.Module):
    def __init__(self, config: ModelConfig, schema: Schema, table: Table) -> None:
        super().__init__()
        self.style, self.dim = config.style, table.dim - row_width(config, 0)
        numbers = schema.numbers
        self.ids = EmbeddingBag(table, config.pooling)
        widths = [len(schema.id_columns) * table.dim + 2 * numbers, *config.hidden]
        self.deep = nn.ModuleList(Linear(*sizes) for sizes in pairwise(widths))
        self.out = nn.Linear(widths[-1], 1)
        wide, pairs = numbers and self.style != "dnn", numbers and self.style == "deepfm"
        self.number_weights = nn.Parameter(torch.empty(2 * numbers)) if wide else None
        self.number_vectors = nn.Parameter(torch.empty(numbers, self.dim)) if pairs else None

    def forward(self, ids: Tensor, counts: Tensor, numbers: Tensor) -> Tensor:
        """(B,) logits for padded ids (B, L), counts (B, F), and numbers with flags (B, 2N)."""
        sizes, totals = counts.flatten(), counts.sum(1)
        if int(totals.sum()) < ids.numel():
            ids = ids[torch.arange(ids.shape[1], device=ids.device) < totals[:, None]]
        rows = self.ids(ids.flatten(), sizes.cumsum(0) - sizes).unflatten(0, counts.shape)
        numbers = numbers.to(rows.dtype)
        x = torch.cat([rows.flatten(1), numbers], dim=1)
        for layer in self.deep:
            x = layer(x).relu()
        logits = self.out(x)[:, 0].to(rows.dtype)
        if self.style == "dnn":
            return logits
        vectors, weights = rows.sum(1).split([self.dim, 1], dim=1)
        logits = logits + weights[:, 0]
        if self.number_weights is not None:
            logits = logits + numbers @ self.number_weights
        return logits + self._pairs(rows, vectors, numbers) if self.style == "deepfm" else logits

    def _pairs(self, rows: Tensor, total: Tensor, numbers: Tensor) -> Tensor:
        """The sum of the dot products of all pairs of columns' vectors, whose sum is `total`."""
        squares = (rows * rows).sum(1)[:, : self.dim].sum(1)
        if self.number_vectors is not None:
            values = numbers[:, : len(self.number_vectors)]
            total = total + values @ self.number_vectors
            squares = squares + values.square() @ self.number_vectors.square().sum(1)
        return (total.square().sum(1) - squares) / 2
