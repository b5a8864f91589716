"""Runs a model on the next token of some sequences and on new prompts, with a key-value cache.

Shapes: B running sequences, T tokens in a step, L cached positions, N key-value heads, G query
heads for each of those, D head size, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shoal.devices import device_of
from shoal.nn import PackedBatch, Routing
from shoal.ops import IGNORED

# The cache grows by a quarter at a time, and by at least this many positions.
_GROWTH = 64
# A step of fixed shapes attends to a multiple of this many positions.
_FIXED_POSITIONS = 256


class Decoder(Protocol):
    """A model and its cache, whose rows are the running sequences."""

    def admits(self, running: int, first: Sequence[int], prompt: Sequence[int]) -> bool:
        """Return whether a prompt can start beside `running` sequences and a step's `first`."""

    def step(
        self, kept: Sequence[int], tokens: Sequence[int], prompts: Sequence[Sequence[int]],
        copies: Sequence[int], routing: Routing | None,
    ) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
        """Give the `kept` rows one of `tokens` each, and add `copies` rows for each prompt.

        Return each row's logits (B, V), and where in the flattened input its new tokens lay.
        """


class _LayerCache:
    """One layer's keys or values, as (rows, N, positions, D)."""

    def __init__(self, like: Tensor) -> None:
        self.store = like.new_zeros(0, like.shape[2], 0, like.shape[3])

    def reserve(self, rows: int, positions: int) -> None:
        held, heads, room, size = self.store.shape
        if rows > held or positions > room:
            wanted = room if positions <= room else positions + max(_GROWTH, positions // 4)
            # Masked positions are multiplied by zero, so they may not hold NaN.
            old, self.store = self.store, self.store.new_zeros(max(rows, held), heads, wanted, size)
            self.store[:held, :, :room] = old


def _uploaded(numbers: Sequence[Any], device: torch.device) -> Tensor:
    return device_of(device).upload(torch.tensor(numbers, dtype=torch.int64), device)


class DecodingStep:
    """One call's tokens (1, T): one for each running sequence, and then the new prompts, packed.

    Attention layers call `attend` as they would a packed batch's. The nth call has the nth cache.
    A step that `is_fixed` has no prompts. It is padded to a power of two of sequences and to whole
    runs of positions, so that many steps in a row launch the same kernels on the same shapes.
    """

    def __init__(
        self, layers: list[tuple[_LayerCache, _LayerCache]], lengths: Sequence[int],
        tokens: Sequence[int], prompts: Sequence[Sequence[int]], copies: Sequence[int],
        device: torch.device, is_fixed: bool,
    ) -> None:  # fmt: skip
        rows, self._seen = len(tokens), max(lengths, default=0) + 1
        if is_fixed:  # The padding writes to the cache's free rows.
            rows = 1 << (rows - 1).bit_length()
            self._seen += -self._seen % _FIXED_POSITIONS
        self._layers, self._calls, self._running = layers, 0, rows
        padding = [0] * (rows - len(tokens))
        given = [[*tokens, *padding]], [[*lengths, *padding]], [[*range(rows)]]
        self.tokens, self.positions, (self._rows,) = _uploaded(given, device)
        self._lengths, self._visible = self.positions[0], dict[int | None, Tensor]()
        self._room = rows + sum(copies), max([self._seen, *map(len, prompts)])
        self._prompts: PackedBatch | None = None
        self.places = list(self._rows[: len(tokens), None])
        """For each row, where its tokens lie."""
        self.last = self._rows
        """(B,) the tokens whose logits are wanted."""
        if prompts:
            padded = pad_sequence([torch.tensor(each) for each in prompts], True).to(device)
            sizes = torch.tensor([len(each) for each in prompts], device=device)
            packed = PackedBatch.of(padded, torch.full_like(padded, IGNORED), sizes, True, True)
            owners = [number for number, count in enumerate(copies) for _ in range(count)]
            self._prompts, self._slots = packed, packed.slots[owners] + len(tokens)
            self.tokens = torch.cat([self.tokens, packed.tokens], 1)
            self.positions = torch.cat([self.positions, packed.positions], 1)
            self.places += [self._slots[row, : len(prompts[n])] for row, n in enumerate(owners)]
            self.last = torch.stack([places[-1] for places in self.places])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Cache keys and values (1, T, N, D), and attend to them from queries (1, T, heads, D)."""
        if self._calls == len(self._layers):
            self._layers.append((_LayerCache(key), _LayerCache(value)))
        (keys, values), count, out = self._layers[self._calls], self._running, []
        self._calls += 1
        for cache, new in ((keys, key[0]), (values, value[0])):
            cache.reserve(*self._room)
            cache.store[self._rows, :, self._lengths] = new[:count]
            if self._prompts is not None:
                rows, positions = self._slots.shape
                cache.store[count : count + rows, :, :positions] = new[self._slots].transpose(1, 2)
        if count:
            past_keys, past_values = (
                cache.store[:count, :, : self._seen] for cache in (keys, values)
            )
            out.append(self._to_cached(query[0, :count], past_keys, past_values, **options)[None])
        if self._prompts is not None:
            out.append(
                self._prompts.attend(*(x[:, count:] for x in (query, key, value)), **options)
            )
        return torch.cat(out, 1) if out[1:] else out[0]

    def _to_cached(
        self, query: Tensor, keys: Tensor, values: Tensor, window: int | None = None,
        sinks: Tensor | None = None, softcap: float | None = None, scale: float | None = None,
        dropout: None = None,
    ) -> Tensor:  # fmt: skip
        """Attend from one query (B, heads, D) of each sequence to its (B, N, L, D) cached ones."""
        if (visible := self._visible.get(window)) is None:
            behind = self._lengths[:, None] - torch.arange(self._seen, device=query.device)
            visible = ((behind >= 0) & (behind < (window or self._seen)))[:, None, None]
            self._visible[window] = visible
        grouped = query.unflatten(1, (keys.shape[1], -1)).to(keys.dtype)
        if sinks is None and not softcap:
            out = F.scaled_dot_product_attention(grouped, keys, values, visible, scale=scale)
            return out.flatten(1, 2).to(query.dtype)
        scores = (grouped @ keys.mT).to(torch.promote_types(keys.dtype, torch.float32))
        scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(3, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.to(total.dtype).view(*total.shape[1:]))
        return ((scores - total).exp().to(values.dtype) @ values).flatten(1, 2).to(query.dtype)


class CachedDecoder:
    """The decoder of a model whose tokens meet only in attention. A prompt can start at any step.

    `forward` gives the logits (B, V) of a step's last tokens.
    """

    def __init__(
        self, forward: Callable[[DecodingStep, Routing | None], Tensor], device: torch.device
    ) -> None:
        self._forward, self._device = forward, device
        self._layers: list[tuple[_LayerCache, _LayerCache]] = []
        self._lengths: list[int] = []

    def admits(self, running: int, first: Sequence[int], prompt: Sequence[int]) -> bool:
        return True

    def step(
        self, kept: Sequence[int], tokens: Sequence[int], prompts: Sequence[Sequence[int]],
        copies: Sequence[int], routing: Routing | None,
    ) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
        if moved := [(new, old) for new, old in enumerate(kept) if new != old]:
            targets, sources = _uploaded(moved, self._device).T
            for cache in (cache for layer in self._layers for cache in layer):
                cache.store[targets] = cache.store[sources]
        lengths = [self._lengths[row] for row in kept]
        is_fixed = _pads_steps(self._device) and not prompts
        step = DecodingStep(self._layers, lengths, tokens, prompts, copies, self._device, is_fixed)
        self._lengths = [length + 1 for length in lengths]
        for prompt, count in zip(prompts, copies, strict=True):
            self._lengths += [len(prompt)] * count
        return self._forward(step, routing)[: len(step.places)], step.places


def _pads_steps(device: torch.device) -> bool:
    """The host computes padding at its full cost, and an accelerator at next to none."""
    return device != torch.device("cpu")
