"""Runs a model on the next token of some sequences and on new prompts, with a key-value cache.

Shapes: B running sequences, T tokens in a step, L cached positions, N key-value heads, D head
size, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shoal.devices import device_of
from shoal.distributed import Mesh
from shoal.nn import PackedBatch, Routing
from shoal.ops import IGNORED, Cursor, Graph, cached_attention, record

# The cache grows by a quarter at a time, and by at least this many positions.
_GROWTH = 64
# A step of fixed shapes attends to a multiple of this many positions.
_FIXED_POSITIONS = 256
# Recording a step costs about as much as replaying it this often saves.
_PATIENCE = 3


class Decoder(Protocol):
    """A model and its cache, whose rows are the running sequences."""

    def admits(self, running: int, first: Sequence[int], prompt: Sequence[int]) -> bool:
        """Return whether a prompt can start beside `running` sequences and a step's `first`."""

    def step(
        self, kept: Sequence[int], tokens: Sequence[int], prompts: Sequence[Sequence[int]],
        copies: Sequence[int], routing: Routing | None,
    ) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
        """Give the `kept` rows one of `tokens` each, and add `copies` rows for each prompt.

        Return each row's logits (B, V), and where in the flattened input its new tokens lay. The
        next step may overwrite the logits and the `routing`'s choices.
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
        device: torch.device, is_fixed: bool, least_seen: int = 0,
    ) -> None:  # fmt: skip
        rows, seen = len(tokens), max(max(lengths, default=0) + 1, least_seen)
        if is_fixed:  # The padding writes to the cache's free rows.
            rows, seen = 1 << (rows - 1).bit_length(), seen + -seen % _FIXED_POSITIONS
        self._layers, self._calls, self._running = layers, 0, rows
        padding = [0] * (rows - len(tokens))
        given = [[*tokens, *padding]], [[*lengths, *padding]], [[*range(rows)]]
        self.tokens, self.positions, (self._rows,) = _uploaded(given, device)
        self._cursor = Cursor(self._rows, self.positions[0], seen)
        self._room = rows + sum(copies), max([seen, *map(len, prompts)])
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
        for cache, new in ((keys, key), (values, value)):
            cache.reserve(*self._room)
            if self._prompts is not None:
                rows, positions = self._slots.shape
                theirs = new[0, self._slots].transpose(1, 2)
                cache.store[count : count + rows, :, :positions] = theirs
        if count:
            own = query[0, :count], key[0, :count], value[0, :count], keys.store, values.store
            out.append(cached_attention(*own, self._cursor, **options)[None])
        if self._prompts is not None:
            out.append(
                self._prompts.attend(*(x[:, count:] for x in (query, key, value)), **options)
            )
        return torch.cat(out, 1) if out[1:] else out[0]


class _Recorded(NamedTuple):
    """A step whose graph gives new logits and routes, in the same tensors, for new tokens."""

    graph: Graph
    step: DecodingStep
    logits: Tensor
    routing: Routing | None


class CachedDecoder:
    """The decoder of a model whose tokens meet only in attention. A prompt can start at any step.

    `forward` gives the logits (B, V) of a step's last tokens. On a CPU, steps of equal shapes are
    replayed from a graph, unless the model's `mesh` has other ranks: a graph knows no collectives.
    """

    def __init__(
        self, forward: Callable[[DecodingStep, Routing | None], Tensor], device: torch.device,
        mesh: Mesh | None,
    ) -> None:  # fmt: skip
        self._forward, self._device = forward, device
        self._may_record = (mesh is None or mesh.size == 1) and not _pads_steps(device)
        self._recorded: _Recorded | None = None
        self._recordings = self._streak = self._count = 0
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
        self._lengths = [length + 1 for length in lengths]
        for prompt, count in zip(prompts, copies, strict=True):
            self._lengths += [len(prompt)] * count
        rows, _, positions, _ = self._layers[0][0].store.shape if self._layers else [0] * 4
        if len(self._lengths) > rows or max(self._lengths) > positions:
            self._recorded = None  # The cache is about to move.
        elif self._may_record and not prompts and (out := self._by_graph(lengths, tokens, routing)):
            return out
        is_fixed = _pads_steps(self._device) and not prompts
        step = DecodingStep(self._layers, lengths, tokens, prompts, copies, self._device, is_fixed)
        return self._forward(step, routing)[: len(step.places)], step.places

    def _by_graph(
        self, lengths: Sequence[int], tokens: Sequence[int], routing: Routing | None
    ) -> tuple[Tensor, list[Tensor]] | None:
        """Replay or record a step without prompts, unless its number of sequences is too new."""
        self._streak, self._count = (self._streak + 1) * (len(tokens) == self._count), len(tokens)
        if (recorded := self._recorded) and len(recorded.step.places) == len(tokens):
            recorded.step.tokens.copy_(torch.tensor(tokens))
            recorded.step.positions.copy_(torch.tensor(lengths))
            recorded.graph.replay()
            if routing and recorded.routing:
                routing.choices |= recorded.routing.choices
            return recorded.logits, recorded.step.places
        if self._streak < min(self._recordings, _PATIENCE):
            return None
        self._recorded, self._recordings = None, self._recordings + 1
        positions = self._layers[0][0].store.shape[2]
        step = DecodingStep(self._layers, lengths, tokens, (), (), self._device, False, positions)
        logits, graph = record(lambda: self._forward(step, routing))
        self._recorded = _Recorded(graph, step, logits, routing) if graph else None
        self._may_record = graph is not None
        return logits, step.places


def _pads_steps(device: torch.device) -> bool:
    """The host computes padding at its full cost, and an accelerator at next to none."""
    return device != torch.device("cpu")
