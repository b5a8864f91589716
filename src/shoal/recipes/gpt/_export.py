"""Writes a model as a Hugging Face folder."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from shoal.data import replacing_model, write_weights
from shoal.data.text import Tokenizer
from shoal.recipes.gpt._architectures import OWN_TYPE, settings_of
from shoal.recipes.gpt._config import ModelConfig
from shoal.recipes.gpt._model import GPT
from shoal.recipes.gpt._names import GPT2_JOINED, Name

State = Mapping[str, Tensor]
Weights = Iterator[tuple[str, Tensor]]

_NOTE = """No transformers class computes this model, so it keeps Shoal's names. Load it with

    model = shoal.recipes.gpt.load({folder!r})    # tokens (batch, seq) to logits

or train on from it with `shoal train gpt --init-from`. AutoTokenizer loads its tokenizer.
"""


def _llama_weights(state: State, config: ModelConfig, kind: str) -> Weights:
    for key in state:
        name = Name.parse(key)
        if name.module == "mlp.experts":
            stack = state[key]
            yield from ((name.in_llama(kind == "mixtral", e), stack[e]) for e in range(len(stack)))
        elif name.module != "mlp.shared":
            yield name.in_llama(kind == "mixtral"), state[key]
    for layer in range(config.layers) if kind in ("qwen2_moe", "glm4_moe") else ():
        yield from _shared_weights(state, config, layer, kind == "qwen2_moe")


def _shared_weights(state: State, config: ModelConfig, layer: int, gated: bool) -> Weights:
    """The shared experts side by side. Qwen2 weighs them by a gate, which at zero gives a half."""
    prefix = f"model.layers.{layer}.mlp.shared_expert{'' if gated else 's'}"
    for field in ("gate", "up", "down"):
        if config.shared_experts:
            stack = state[f"blocks.{layer}.mlp.shared.{field}"]
            rows = (stack.mT * (1 + gated) if field == "down" else stack).flatten(0, 1)
        else:
            rows = torch.zeros(config.expert_hidden or 0, config.hidden)
        yield f"{prefix}.{field}_proj.weight", rows.T if field == "down" else rows
    if gated:
        yield f"{prefix}_gate.weight", torch.zeros(1, config.hidden)


def _gpt2_weights(state: State, config: ModelConfig) -> Weights:
    def for_each_head(tensor: Tensor) -> Tensor:
        heads = tensor.unflatten(0, (-1, config.head_width))
        return heads.repeat_interleave(config.heads // len(heads), 0).flatten(0, 1)

    for key in state:
        if (name := Name.parse(key)).module in GPT2_JOINED[1:]:
            continue
        tensor = state[key]
        if name.module in GPT2_JOINED:
            parts = (state[key.replace(name.module, module)] for module in GPT2_JOINED)
            tensor = torch.cat([for_each_head(part) for part in parts])
        yield name.in_gpt2(), tensor.t() if name.layer else tensor


def export(model: GPT, state: State, tokenizer: Tokenizer | None, folder: Path) -> str:
    """Write `state`, and say how to load it.

    `model` gives only the shape. `state` has no tied head, which transformers ties again.
    """
    config = replace(model.config, positions=model.context)
    end = tokenizer.end_id if tokenizer else None
    settings = {
        **settings_of(config),
        "vocab_size": model.embedding.num_embeddings,
        "bos_token_id": tokenizer.opening[0] if tokenizer and tokenizer.opening else end,
        "eos_token_id": end,
        "dtype": "float32",
    }
    if (kind := settings["model_type"]) == OWN_TYPE:
        weights = iter(state.items())
    else:
        weights = (
            _gpt2_weights(state, config) if kind == "gpt2" else _llama_weights(state, config, kind)
        )
    with replacing_model(folder) as staging:
        write_weights(((name, tensor.float()) for name, tensor in weights), staging)
        (staging / "config.json").write_text(json.dumps(settings, indent=1))
        if tokenizer is not None:
            tokenizer.save(staging)
        if kind == OWN_TYPE:
            (staging / "LOADING.md").write_text(_NOTE.format(folder=folder.name), encoding="utf-8")
    if kind != OWN_TYPE:
        architecture = settings["architectures"][0]
        return f"load it with transformers.{architecture}.from_pretrained({str(folder)!r})"
    return (
        f"transformers has no such model, so load it with shoal.recipes.gpt.load({str(folder)!r})"
    )
