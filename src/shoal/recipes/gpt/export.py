"""Writes a model as a Hugging Face folder."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.data import Stored, write_weights
from shoal.errors import ShoalError
from shoal.recipes.gpt.architectures import OWN_TYPE, counterpart, settings_of
from shoal.recipes.gpt.config import ModelConfig
from shoal.recipes.gpt.model import GPT
from shoal.recipes.gpt.names import GPT2_JOINED, Name
from shoal.recipes.language import Delta, Deltas, Rounding

State = Mapping[str, Tensor]
Weights = Iterator[tuple[str, Tensor]]

_NOTE = """No transformers class computes this model, so it keeps Shoal's names. Load it with

    model = shoal.recipes.gpt.load({folder!r})    # tokens (batch, seq) to logits

or train on from it with `shoal train gpt --init-from`. AutoTokenizer loads its tokenizer.
"""


def _folded(name: Name, config: ModelConfig) -> float:
    """Fold the routed scale into the experts' last matrices, for a class that has none."""
    return config.routed_scale if name.field == "down" and counterpart(config) != "glm4_moe" else 1


def _llama_weights(state: State, config: ModelConfig, kind: str) -> Weights:
    for key in state:
        name = Name.parse(key)
        if name.module == "mlp.experts":
            stack = state[key] * _folded(name, config)
            yield from ((name.in_llama(kind == "mixtral", e), stack[e]) for e in range(len(stack)))
        elif name.module != "mlp.shared":
            yield name.in_llama(kind == "mixtral"), state[key]
    for layer in (
        range(config.dense_layers, config.layers) if kind in ("qwen2_moe", "glm4_moe") else ()
    ):
        yield from _shared_weights(state, config, layer, kind == "qwen2_moe")


def _shared_weights(state: State, config: ModelConfig, layer: int, gated: bool) -> Weights:
    """Return the shared experts side by side.

    Qwen2 weighs them by a gate, which at zero gives a half.
    """
    for field in ("gate", "up", "down"):
        if config.shared_experts:
            stack = state[f"blocks.{layer}.mlp.shared.{field}"]
            rows = (stack.mT * (1 + gated) if field == "down" else stack).flatten(0, 1)
        else:
            rows = torch.zeros(config.expert_hidden or 0, config.hidden)
        yield (
            Name(str(layer), "mlp.shared", field).shared(gated),
            rows.T if field == "down" else rows,
        )
    if gated:
        yield f"model.layers.{layer}.mlp.shared_expert_gate.weight", torch.zeros(1, config.hidden)


def _for_each_head(tensor: Tensor, config: ModelConfig) -> Tensor:
    heads = tensor.unflatten(0, (-1, config.head_width))
    return heads.repeat_interleave(config.heads // len(heads), 0).flatten(0, 1)


def _gpt2_weights(state: State, config: ModelConfig) -> Weights:
    for key in state:
        if (name := Name.parse(key)).module in GPT2_JOINED[1:]:
            continue
        tensor = state[key]
        if name.module in GPT2_JOINED:
            parts = (state[key.replace(name.module, module)] for module in GPT2_JOINED)
            tensor = torch.cat([_for_each_head(part, config) for part in parts])
        yield name.in_gpt2(), tensor.t() if name.layer else tensor


class _Whole(Mapping[str, Tensor]):
    """Each weight is read when it is asked for."""

    def __init__(self, weights: Mapping[str, Stored]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[name].whole()

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def write_model(
    model: GPT, stored: Mapping[str, Stored], token_ids: Mapping[str, Any], dtype: torch.dtype,
    staging: Path, folder: Path, rounding: Rounding | None = None,
) -> str:  # fmt: skip
    """Write the weights and config.json, and say how to load them once they are in `folder`.

    `model` gives only the shape. `stored` has no tied head, which transformers ties again.
    """
    config = replace(model.config, positions=model.context, mtp_depth=0)
    stored = {name: x for name, x in stored.items() if not name.startswith("ahead.")}
    settings = {
        **settings_of(config),
        "vocab_size": model.embedding.num_embeddings,
        **token_ids,
        "dtype": str(dtype).removeprefix("torch."),
    }
    kind = settings["model_type"]

    def as_files(weights: Mapping[str, Stored]) -> Weights:
        state = _Whole(weights)
        if kind == OWN_TYPE:
            return iter(state.items())
        return (
            _gpt2_weights(state, config) if kind == "gpt2" else _llama_weights(state, config, kind)
        )

    def dtype_of(name: str) -> torch.dtype:
        steers = name.endswith(("correction_bias", "router.bias"))  # It moves in tiny steps.
        return torch.promote_types(dtype, torch.float32) if steers else dtype

    write_weights(
        (rounding or Rounding()).cast(stored, as_files, dtype_of, dtype.itemsize == 2), staging
    )
    (staging / "config.json").write_text(json.dumps(settings, indent=1))
    if kind != OWN_TYPE:
        architecture = settings["architectures"][0]
        return f"load it with transformers.{architecture}.from_pretrained({str(folder)!r})"
    (staging / "LOADING.md").write_text(_NOTE.format(folder=folder.name), encoding="utf-8")
    return (
        f"transformers has no such model, so load it with shoal.recipes.gpt.load({str(folder)!r})"
    )


def _side_by_side(delta: Delta, name: Name, kind: str) -> Delta:
    """Join the adapters of shared experts into one, for the MLP in which those lie side by side."""
    if name.field != "down":
        return replace(delta, a=delta.a.flatten(0, 1), b=torch.block_diag(*delta.b))
    b = torch.cat(list(delta.b), 1) * (1 + (kind == "qwen2_moe"))
    return replace(delta, a=torch.block_diag(*delta.a), b=b)


def their_deltas(deltas: Deltas, config: ModelConfig) -> Deltas:
    """Convert deltas to the model as transformers holds it, which joins some weights."""
    if (kind := counterpart(config)) == OWN_TYPE:
        raise ShoalError("transformers has no such model for peft to adapt; leave --adapter out.")
    rename = Name.in_gpt2 if kind == "gpt2" else Name.in_llama
    factors = {key: delta for key, delta in deltas.items() if isinstance(delta, Delta)}
    theirs: Deltas = {rename(Name.parse(key)): deltas[key] for key in deltas if key not in factors}
    for key, delta in factors.items():
        name = Name.parse(key)
        if name.module in GPT2_JOINED[1:] and kind == "gpt2":
            continue
        if name.module == GPT2_JOINED[0] and kind == "gpt2":
            parts = [factors[key.replace(name.module, module)] for module in GPT2_JOINED]
            b = torch.block_diag(*(_for_each_head(part.b, config) for part in parts))
            delta = replace(delta, a=torch.cat([part.a for part in parts]), b=b)
        if kind == "gpt2":
            theirs[name.in_gpt2()] = replace(delta, is_transposed=True)
        elif name.module == "mlp.shared":
            theirs[name.shared(kind == "qwen2_moe")] = _side_by_side(delta, name, kind)
        elif name.module != "mlp.experts":
            theirs[name.in_llama()] = delta
        elif name.field == "up":
            b = torch.cat([factors[key.removesuffix("up") + "gate"].b, delta.b], 1)
            theirs[name.stacked()] = replace(delta, b=b)
        elif name.field == "down":
            theirs[name.stacked()] = replace(delta, b=delta.b * _folded(name, config))
    return theirs
