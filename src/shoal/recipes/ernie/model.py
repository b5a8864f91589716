"""A post-norm encoder with ERNIE's heads, as single-device code. It never computes on padding.

Shapes: B samples, S the most tokens in one, T tokens in all, M tokens to predict, H hidden.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.nn import Linear, TokenHead
from shoal.nn.attention import Dropout, PackedAttention, Packing
from shoal.ops import IGNORED, chunks_of, places_of
from shoal.recipes.ernie.config import ModelConfig

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
}


class Output(NamedTuple):
    masked: Tensor
    """The summed loss of the masked tokens."""
    order: Tensor
    """(B, 2) logits: in order, or swapped."""
    dialogue: Tensor
    """(B, 2) logits: real, or fake."""
    guesses: Tensor | None
    """(M,) likeliest tokens, but only in eval mode."""


class Block(nn.Module):
    sums_side_inputs = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        assert config.ffn_hidden is not None
        self.attention = PackedAttention(config.hidden, config.heads, config.dropout)
        self.attention_dropout, self.mlp_dropout = Dropout(config.dropout), Dropout(config.dropout)
        self.attention_norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.up = Linear(config.hidden, config.ffn_hidden)
        self.down = Linear(config.ffn_hidden, config.hidden)
        self.mlp_norm = nn.LayerNorm(config.hidden, config.norm_eps)
        self.activation = _ACTIVATIONS[config.activation]

    def forward(self, x: Tensor, packing: Packing, only: Tensor | None, kept: Packing) -> Tensor:
        """(T, H) to the same, or to the rows `only`, which `kept` then describes."""
        rows = x if only is None else x.index_select(0, only)
        gathered = self.attention(rows, kept, x, packing)
        x = self.attention_norm(rows + self.attention_dropout(gathered, kept))
        return self.mlp_norm(x + self.mlp_dropout(self.down(self.activation(self.up(x))), kept))


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.config, hidden = config.settled(), config.hidden
        self.embedding = nn.Embedding(vocab_size, hidden)
        self.positions = nn.Embedding(config.positions, hidden)
        self.types = nn.Embedding(config.token_types, hidden)
        self.tasks = nn.Embedding(config.task_types, hidden) if config.task_types else None
        self.embedding_norm = nn.LayerNorm(hidden, config.norm_eps)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(self.config) for _ in range(config.layers))

    def encode(
        self, tokens: Tensor, types: Tensor, lengths: Tensor, read: Tensor
    ) -> tuple[Tensor, Packing]:
        """Return the rows of each first token and of those to `read`.

        The last block does no more.
        """
        places = torch.arange(tokens.shape[1], device=tokens.device)
        read = read | (places == 0)
        packing, kept = Packing.of(places < lengths[:, None], read)
        x = (
            self.embedding(packing.take(tokens))
            + self.types(packing.take(types))
            + self.positions(packing.positions)
        )
        if self.tasks is not None:
            x = x + self.tasks(tokens.new_zeros(1))
        x = self.dropout(self.embedding_norm(x), packing)
        for block in self.blocks[:-1]:
            x = block(x, packing, None, packing)
        only = places_of(packing.take(read), len(kept.samples))
        return self.blocks[-1](x, packing, only, kept), kept


class Labeller(Encoder):
    """Logits for each sample if it `pools`, and otherwise for each token that is to be read."""

    def __init__(self, config: ModelConfig, vocab_size: int, labels: int, pools: bool) -> None:
        super().__init__(config, vocab_size)
        self.pooler = nn.Linear(config.hidden, config.hidden) if pools else None
        self.classifier_dropout = Dropout(config.dropout)
        self.classifier = nn.Linear(config.hidden, labels)

    def forward(self, tokens: Tensor, types: Tensor, lengths: Tensor, read: Tensor) -> Tensor:
        x, kept = self.encode(tokens, types, lengths, read)
        if self.pooler is not None:
            return self.classifier(self.classifier_dropout(self.pooler(x).tanh(), kept))
        rest = places_of(kept.positions != 0, len(kept.samples) - len(tokens))
        return self.classifier(self.classifier_dropout(x, kept).index_select(0, rest))


class Ernie(Encoder):
    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__(config, vocab_size)
        hidden = config.hidden
        self.transform = Linear(hidden, hidden)
        self.transform_norm = nn.LayerNorm(hidden, config.norm_eps)
        self.head = TokenHead(hidden, vocab_size)
        self.head.weight = self.embedding.weight
        self.pooler = nn.Linear(hidden, hidden)
        self.order, self.dialogue = nn.Linear(hidden, 2), nn.Linear(hidden, 2)

    def forward(
        self,
        tokens: Tensor,
        types: Tensor,
        lengths: Tensor,
        labels: Tensor,
        among: Tensor | None = None,
    ) -> Output:
        """For tokens, types and labels (B, S), and lengths (B,). A type is a half, or a role.

        Guesses are made `among` those ids, by default all.
        """
        x, kept = self.encode(tokens, types, lengths, labels != IGNORED)
        first = places_of(kept.positions == 0, len(tokens))
        masked = places_of(kept.positions != 0, len(kept.samples) - len(tokens))
        pooled = self.pooler(x.index_select(0, first)).tanh()
        x = self.transform(x.index_select(0, masked))
        x = self.transform_norm(_ACTIVATIONS[self.config.activation](x))
        guesses = None if self.training else self._guesses(x, among)
        loss = self.head(x, kept.take(labels)[masked])
        return Output(loss, self.order(pooled), self.dialogue(pooled), guesses)

    def _guesses(self, x: Tensor, among: Tensor | None) -> Tensor:
        ids = torch.arange(self.head.out_features, device=x.device) if among is None else among
        best = [self.head(x[rows]).index_select(1, ids).argmax(1) for rows in chunks_of(x)]
        return ids[torch.cat(best)] if best else ids[:0]
