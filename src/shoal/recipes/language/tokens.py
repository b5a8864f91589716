"""The rows of the embedding and the head for tokens that are new, or that were never trained."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.compat import swap_parameters
from shoal.data import Index, Stored
from shoal.distributed import Mesh, chunk
from shoal.nn import Adapter, adapter_of
from shoal.subclass import extend, original_class

_ROWS_AT_ONCE = 4096
# Tokens that training never saw all get the same updates, so their rows end up alike. In SmolLM2
# the cosine between them is 1.000, and 0.993 or less once chats have been learned.
_TWIN_COSINE = 0.998
_FAINT_SHARE = 0.01
ROWS_GAIN = 16
"""Learned rows are stored divided by this, so an optimizer moves them that many times as fast.

At the adapters' own rate, a short run learns its answers long before it learns to end them.
"""


def _rows(weight: Stored, start: int, stop: int) -> Tensor:
    rest = (slice(0, size) for size in weight.shape[1:])
    return weight.read((slice(start, min(stop, weight.shape[0])), *rest))


def grown(weight: Stored, rows: int) -> Stored:
    """Extend a weight to `rows` rows. A new one is the mean of the others, as in transformers."""
    if rows <= (known := weight.shape[0]):
        return weight

    @cache
    def mean() -> Tensor:
        starts = range(0, known, _ROWS_AT_ONCE)
        sums = [_rows(weight, n, n + _ROWS_AT_ONCE).double().sum(0) for n in starts]
        return (torch.stack(sums).sum(0) / known).to(weight.dtype)

    def read(index: Index) -> Tensor:
        (start, stop, _), rest = index[0].indices(rows), index[1:]
        parts = [weight.read((slice(start, min(stop, known)), *rest))] if start < known else []
        if stop > known:
            parts += [mean()[rest][None]] * (stop - max(start, known))
        return torch.cat(parts)

    return Stored(torch.Size([rows, *weight.shape[1:]]), weight.dtype, read)


def rows_of(weight: Stored, ids: Sequence[int]) -> Tensor:
    return torch.cat([_rows(weight, token, token + 1) for token in ids])


def untrained(weight: Stored, ids: Collection[int], spares: Collection[int]) -> set[int]:
    """Find those of the `ids` whose row is next to nothing, or the twin of another or a spare's."""
    if not (own := sorted(token for token in ids if token < weight.shape[0])):
        return set()
    others = sorted(token for token in {*spares} - {*own} if token < weight.shape[0])
    rows = rows_of(weight, [*own, *others[:_ROWS_AT_ONCE]]).float()
    cosines = F.normalize(rows[: len(own)]) @ F.normalize(rows).T
    cosines.diagonal().zero_()
    usual = _rows(weight, 0, _ROWS_AT_ONCE).float().norm(dim=1).median()
    is_faint = rows[: len(own)].norm(dim=1) < _FAINT_SHARE * usual
    flags = (is_faint | (cosines.amax(1) > _TWIN_COSINE)).tolist()
    return {token for token, flag in zip(own, flags, strict=True) if flag}


@dataclass(frozen=True)
class NewRows:
    """Values (tokens, hidden) that take the place of some tokens' rows in a weight."""

    ids: Sequence[int]
    values: Tensor

    def added_to(self, weight: Stored) -> Stored:
        weight = grown(weight, max(self.ids) + 1)
        dtype = torch.promote_types(weight.dtype, self.values.dtype)

        def read(index: Index) -> Tensor:
            part, wanted = (
                weight.read(index).to(dtype, copy=True),
                index[0].indices(weight.shape[0]),
            )
            for token, row in zip(self.ids, self.values, strict=True):
                if wanted[0] <= token < wanted[1]:
                    part[token - wanted[0]] = row[index[1:]]
            return part

        return Stored(weight.shape, dtype, read)


class TokenRows(Adapter):
    """Learns the rows of a few tokens in a frozen embedding or head, as `rows` (tokens, hidden)."""

    def __init__(self, ids: Sequence[int], weight: Tensor) -> None:
        super().__init__({"rows": (len(ids), weight.shape[1])}, {}, ROWS_GAIN, weight)
        self.ids, self._vocabulary = list(ids), len(weight)

    def _join(self, mesh: Mesh) -> None:
        self._tp_group = mesh.group("tp")

    def _values(self, is_split: bool = False) -> Tensor:
        """Return the rows. The gain is kept out of their gradient, and so out of its clipping."""
        stored = self.factors()["rows"] if is_split else self.get_parameter("rows")
        return self.scale * stored.detach() + (stored - stored.detach())

    def look_up(self, _: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
        """Put the rows into what an embedding gave for tokens (...), which is (..., hidden)."""
        if not self.enabled:
            return out
        matches = inputs[0][..., None] == inputs[0].new_tensor(self.ids)
        own = F.embedding(matches.int().argmax(-1), self._values())
        return torch.where(matches.any(-1, keepdim=True), own, out)

    def own_rows(self, held: int) -> tuple[Tensor, Tensor]:
        """Return those of the rows that are among this rank's `held` ones, and their places."""
        is_split = held < self._vocabulary
        part = chunk(self._vocabulary, self._tp_group) if is_split else slice(0, self._vocabulary)
        rows = self._values(is_split)
        own = [n for n, token in enumerate(self.ids) if part.start <= token < part.stop]
        places = torch.tensor([own, [self.ids[n] - part.start for n in own]], device=rows.device)
        sources, targets = places.long()
        return rows[sources], targets


class _WithTokenRows(nn.Module):
    """Mixed into a head or a family's own embedding, to run it with the learned rows put in."""

    lora: TokenRows
    weight: Tensor

    def forward(self, *inputs: Any) -> Tensor:
        if not self.lora.enabled:
            return super().forward(*inputs)
        rows, places = self.lora.own_rows(len(self.weight))
        if isinstance(self, nn.Linear) and len(inputs) == 1:  # Its logits need no copy.
            logits, bias = super().forward(*inputs), self.bias
            theirs = F.linear(inputs[0], rows, None if bias is None else bias[places])
            return logits.index_copy(-1, places, theirs.to(logits.dtype))
        weight = self.weight.to(rows.dtype, copy=True).index_copy_(0, places, rows)
        with swap_parameters(self, weight=weight):
            return super().forward(*inputs)


def token_layers(model: Any) -> dict[str, Any]:
    """Return the embedding and the head, by their names."""
    if hasattr(model, "get_input_embeddings"):
        layers = model.get_input_embeddings(), model.get_output_embeddings()
    else:
        layers = model.embedding, model.head
    return {name: module for name, module in model.named_modules() if module in layers}


def attach_rows(model: nn.Module, ids: Sequence[int]) -> None:
    """Let these tokens' rows learn. A head that is tied to the embedding shares them with it."""
    by_weight: dict[Tensor, Any] = {}
    for layer in token_layers(model).values():
        layer.lora = adapter = TokenRows(ids, layer.weight)
        adapter.rows = by_weight.setdefault(layer.weight, adapter.rows)
        if original_class(layer) is nn.Embedding:  # Under tp, its own forward is not called.
            layer.register_forward_hook(adapter.look_up)
        else:
            extend(layer, _WithTokenRows)


def new_rows_of(model: nn.Module, saved: Any) -> dict[str, NewRows]:
    """Return a checkpoint's learned rows, by the name of the weight."""
    adapters = ((name, adapter_of(layer)) for name, layer in model.named_modules())
    firsts = dict(model.named_parameters())
    return {
        f"{name}.weight": NewRows(adapter.ids, adapter.scale * saved[f"{name}.lora.rows"])
        for name, adapter in adapters
        if isinstance(adapter, TokenRows) and f"{name}.lora.rows" in firsts
    }
