"""Reads a Hugging Face model's weights in parts, and upcycles a dense model's to experts."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from shoal.data import Index, Stored
from shoal.recipes.gpt.architectures import OWN_TYPE, read_config
from shoal.recipes.gpt.model import GPT
from shoal.recipes.gpt.names import GPT2_JOINED, Name, todays_name
from shoal.recipes.language import Delta, Deltas, Published, Slot

# What older releases of transformers saved, and newer ones compute.
_DERIVED = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


def _shifted(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)


def _stack(parts: list[Stored]) -> Stored:
    shape = torch.Size([len(parts), *parts[0].shape])
    return Stored(
        shape, parts[0].dtype, lambda i: torch.stack([p.read(i[1:]) for p in parts[i[0]]])
    )


class _Source:
    """Notes which weights are asked for, so that none is dropped unnoticed."""

    def __init__(self, published: Published, meta_model: GPT) -> None:
        self._model, self._kind = published.model, published.model.settings["model_type"]
        trunk = {"gpt2": "transformer.", OWN_TYPE: ""}.get(self._kind, "model.")
        # A model that was saved without its head has no prefix.
        self._stored = {
            name if name.startswith((trunk, "lm_head")) else trunk + name: name
            for name in self._model.weights
            if not _DERIVED.fullmatch(name)
        }
        self.unused = dict.fromkeys(self._stored)
        shapes = {
            todays_name(name): self._model.weights[key].shape for name, key in self._stored.items()
        }
        for key, stack in meta_model.named_parameters():
            if (name := Name.parse(key)).module == "mlp.experts" and name.field != "gate":
                rows = stack.shape[1] * (1 if name.field == "down" else 2)
                shapes.pop(name.stacked(), None)  # peft counts on gate and up before down.
                shapes[name.stacked()] = torch.Size([len(stack), rows, *stack.shape[2:]])
        slots = {
            name: Slot(shape, ".h." in name, not name.endswith(".mlp.gate.weight"))
            for name, shape in shapes.items()
        }
        self.deltas = published.deltas(slots, todays_name)

    def whole(self, name: str, *shape: int) -> Stored:
        if name not in self._stored:
            raise self._model.refusal(f"lacks the weight {name}; give a whole model.")
        self.unused.pop(name, None)
        self._model.reader(self._stored[name], torch.Size(shape))
        stored = self._model.weights[self._stored[name]]
        is_an_experts = ".experts." in name and len(shape) == 2  # Its stack gets the delta.
        delta = None if is_an_experts else self.deltas.get(todays_name(name))
        return delta.added_to(stored) if delta else stored

    def weight(self, key: str, shape: torch.Size) -> Stored:
        name = Name.parse(key)
        if self._kind == OWN_TYPE:
            return self.whole(key, *shape)
        if self._kind == "gpt2":
            return self._of_gpt2(name, shape)
        if name.module == "mlp.shared":
            return self._shared(name, shape)
        older = "model.layers.0.block_sparse_moe.gate.weight" in self._stored
        if name.module != "mlp.experts":
            return self.whole(name.in_llama(older), *shape)
        first = shape[1] * (name.field == "up")
        if name.stacked() not in self._stored:
            stack = _stack(
                [self.whole(name.in_llama(older, e), *shape[1:]) for e in range(shape[0])]
            )
            if isinstance(delta := self.deltas.get(name.stacked()), Delta):
                return replace(delta, b=delta.b[:, first : first + shape[1]]).added_to(stack)
            return stack
        if name.field == "down":
            return self.whole(name.stacked(), *shape)
        both = self.whole(name.stacked(), shape[0], 2 * shape[1], shape[2])
        return Stored(shape, both.dtype, lambda i: both.read((i[0], _shifted(i[1], first), i[2])))

    def _shared(self, name: Name, shape: torch.Size) -> Stored:
        """Read the shared experts, which lie side by side in one MLP.

        Qwen2's gate halves their output.
        """
        gated, (count, rows, columns) = self._kind == "qwen2_moe", shape
        key, is_down = name.shared(gated), name.field == "down"
        joined = self.whole(key, *((rows, count * columns) if is_down else (count * rows, columns)))

        def one(number: int) -> Stored:
            def read(i: Index) -> Tensor:
                if is_down:
                    return joined.read((i[0], _shifted(i[1], number * columns))) / (1 + gated)
                return joined.read((_shifted(i[0], number * rows), i[1]))

            return Stored(shape[1:], joined.dtype, read)

        return _stack([one(number) for number in range(count)])

    def _of_gpt2(self, name: Name, shape: torch.Size) -> Stored:
        if name.layer is None:
            return self.whole(name.in_gpt2(), *shape)
        joined = name.module in GPT2_JOINED
        start = shape[0] * GPT2_JOINED.index(name.module) if joined else 0
        theirs = self.whole(name.in_gpt2(), *shape[1:], shape[0] * (3 if joined else 1))
        return Stored(
            shape, theirs.dtype, lambda i: theirs.read((*i[1:], _shifted(i[0], start))).t()
        )

    def adds_nothing(self, name: str) -> bool:
        """Return whether a weight is idle, as are shared experts that only a format asks for."""
        return "shared_expert" in name and not self._model.weights[self._stored[name]].whole().any()


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _outline(published: Published, rows: int = 0) -> GPT:
    config, vocab_size = read_config(published.model)
    with torch.device("meta"):
        return GPT(config, max(vocab_size, rows), config.positions or 1)


def published_weights(published: Published) -> dict[str, Stored]:
    """Return each weight of the model as it was published, under Shoal's name."""
    source = _Source(published, model := _outline(published))
    weights = {key: source.weight(key, tensor.shape) for key, tensor in _tensors(model).items()}
    if "lm_head.weight" in source.unused:
        head, rows = source.whole("lm_head.weight", *model.head.weight.shape), (slice(0, 64),)
        if not head.read(rows).equal(weights["embedding.weight"].read(rows)):
            raise published.model.refusal(
                "has tie_word_embeddings, but an lm_head.weight of its own; correct config.json."
            )
    for name in (name for name in source.unused if not source.adds_nothing(name)):
        raise published.model.refusal(
            f"has {name}, which gpt has no place for; train it with shoal train lm."
        )
    return weights


def published_deltas(published: Published) -> Deltas:
    """Return what its adapter adds, under the names that transformers has for the weights."""
    return _Source(published, _outline(published)).deltas


def upcycled(dense: Mapping[str, Stored], key: str, index: Index) -> Tensor | float | None:
    """Return a routed expert as the dense MLP, a shared one as nothing, and None for the rest."""
    name = Name.parse(key)
    if name.module == "mlp.experts":
        matrix, _, bias = name.field.partition("_")
        return dense[f"blocks.{name.layer}.mlp.{matrix}.{bias or 'weight'}"].read(index[1:])
    return 0.0 if name.module == "mlp.shared" and name.field == "down" else None


@torch.no_grad()
def load(source: str | os.PathLike[str]) -> nn.Module:
    """Return the model in an export or on the hub, on the CPU. It maps tokens (batch, seq) to
    logits.
    """
    published = Published(os.fspath(source))
    model = _outline(published, published.rows_needed()).to_empty(device="cpu")
    weights = published_weights(published)
    if model.config.tie_embeddings:
        model.head.weight = model.embedding.weight
    for key, tensor in _tensors(model).items():
        tensor.copy_(weights[key].whole())
    return model.eval()
