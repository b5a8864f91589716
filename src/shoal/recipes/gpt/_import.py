"""Reads a Hugging Face model's weights in parts, and upcycles a dense model's to experts."""

import os
import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from shoal.data import PretrainedModel
from shoal.recipes.gpt._architectures import OWN_TYPE, read_config
from shoal.recipes.gpt._model import GPT
from shoal.recipes.gpt._names import GPT2_JOINED, Name

Index = tuple[slice, ...]
Reader = Callable[[Index], Tensor]

# What older releases of transformers saved, and newer ones compute.
_DERIVED = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


def _shifted(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)


class _Source:
    """Notes which weights are asked for, so that none is dropped unnoticed."""

    def __init__(self, model: PretrainedModel) -> None:
        self._model, self._kind = model, model.settings["model_type"]
        trunk = {"gpt2": "transformer.", OWN_TYPE: ""}.get(self._kind, "model.")
        # A model that was saved without its head has no prefix.
        self._stored = {
            name if name.startswith((trunk, "lm_head")) else trunk + name: name
            for name in model.weights
            if not _DERIVED.fullmatch(name)
        }
        self.unused = dict.fromkeys(self._stored)

    def whole(self, name: str, *shape: int) -> Reader:
        if name not in self._stored:
            raise self._model.refusal(f"lacks the weight {name}; give a whole model.")
        self.unused.pop(name, None)
        return self._model.reader(self._stored[name], torch.Size(shape))

    def reader(self, key: str, shape: torch.Size) -> Reader:
        name = Name.parse(key)
        if self._kind == OWN_TYPE:
            return self.whole(key, *shape)
        if self._kind == "gpt2":
            return self._of_gpt2(name, shape)
        older = "model.layers.0.block_sparse_moe.gate.weight" in self._stored
        if name.module != "mlp.experts":
            return self.whole(name.in_llama(older), *shape)
        stacked = f"model.layers.{name.layer}.mlp.experts"
        if f"{stacked}.down_proj" not in self._stored:
            each = [self.whole(name.in_llama(older, e), *shape[1:]) for e in range(shape[0])]
            return lambda index: torch.stack([read(index[1:]) for read in each[index[0]]])
        if name.field == "down":
            return self.whole(f"{stacked}.down_proj", *shape)
        both = self.whole(f"{stacked}.gate_up_proj", shape[0], 2 * shape[1], shape[2])
        return lambda i: both((i[0], _shifted(i[1], shape[1] * (name.field == "up")), i[2]))

    def _of_gpt2(self, name: Name, shape: torch.Size) -> Reader:
        if name.layer is None:
            return self.whole(name.in_gpt2(), *shape)
        joined = name.module in GPT2_JOINED
        start = shape[0] * GPT2_JOINED.index(name.module) if joined else 0
        read = self.whole(name.in_gpt2(), *shape[1:], shape[0] * (3 if joined else 1))
        return lambda index: read((*index[1:], _shifted(index[0], start))).t()


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _outline(pretrained: PretrainedModel) -> GPT:
    config, vocab_size = read_config(pretrained)
    with torch.device("meta"):
        return GPT(config, vocab_size, config.positions or 1)


def weight_readers(pretrained: PretrainedModel) -> dict[str, Reader]:
    """For each weight of the model as it was published, under Shoal's name."""
    model, source = _outline(pretrained), _Source(pretrained)
    readers = {key: source.reader(key, tensor.shape) for key, tensor in _tensors(model).items()}
    if "lm_head.weight" in source.unused:
        head, rows = source.whole("lm_head.weight", *model.head.weight.shape), (slice(0, 64),)
        if not head(rows).equal(readers["embedding.weight"](rows)):
            raise pretrained.refusal(
                "has tie_word_embeddings, but an lm_head.weight of its own; correct config.json."
            )
    for name in source.unused:
        raise pretrained.refusal(f"has {name}, which Shoal has no place for; give another model.")
    return readers


def upcycled(readers: Mapping[str, Reader], key: str, index: Index) -> Tensor | float | None:
    """A routed expert starts as the dense MLP, and a shared one adds nothing. None for the rest."""
    name = Name.parse(key)
    if name.module == "mlp.experts":
        matrix, _, bias = name.field.partition("_")
        return readers[f"blocks.{name.layer}.mlp.{matrix}.{bias or 'weight'}"](index[1:])
    return 0.0 if name.module == "mlp.shared" and name.field == "down" else None


@torch.no_grad()
def load(source: str | os.PathLike[str]) -> nn.Module:
    """The model in an export or on the hub, on the CPU. It maps tokens (batch, seq) to logits."""
    pretrained = PretrainedModel(os.fspath(source))
    model, readers = _outline(pretrained).to_empty(device="cpu"), weight_readers(pretrained)
    if model.config.tie_embeddings:
        model.head.weight = model.embedding.weight
    for key, tensor in _tensors(model).items():
        tensor.copy_(readers[key](tuple(slice(0, size) for size in tensor.shape)))
    return model.eval()
