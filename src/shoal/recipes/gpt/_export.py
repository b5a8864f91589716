"""Writes a model as the transformers architecture that computes the same thing."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.data._hub import write_weights
from shoal.data._tokenizer import Tokenizer
from shoal.errors import ShoalError
from shoal.recipes.gpt._config import ModelConfig
from shoal.recipes.gpt._model import GPT

_LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
    "mlp.router": "block_sparse_moe.gate",
}
_MIXTRAL_EXPERTS = {"gate": "w1", "down": "w2", "up": "w3"}
_GPT2_NAMES = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "norm": "transformer.ln_f",
    "head": "lm_head",
    "attention_norm": "ln_1",
    "attention.query": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}


def _require_counterpart(config: ModelConfig) -> None:
    sparse, gpt2 = config.experts > 0, config.style == "gpt2"
    obstacles = {
        "--model.style gpt2 with experts": gpt2 and sparse,
        "--model.style gpt2 with --model.kv-heads": gpt2 and config.kv_heads != config.heads,
        "--model.gate sigmoid": sparse and config.gate == "sigmoid",
        "--model.shared-experts": config.shared_experts > 0,
        "expert weights that do not sum to 1 (--model.normalize)": sparse and not config.normalize,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ShoalError(
                f"Mixtral, Llama and GPT-2 cannot express {obstacle}, so this run has no export; "
                "use it through shoal generate and shoal eval."
            )


def _parts(name: str) -> tuple[str | None, str, str]:
    """ "blocks.3.attention.key.weight" as ("3", "attention.key", "weight")."""
    match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(\w+)", name)
    assert match is not None
    return match[1], match[2], match[3]


def _llama_weights(state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in state.items():
        layer, module, field = _parts(name)
        prefix = f"model.layers.{layer}." if layer else ""
        if module == "mlp.experts":
            for expert, matrix in enumerate(tensor):
                yield (
                    f"{prefix}block_sparse_moe.experts.{expert}.{_MIXTRAL_EXPERTS[field]}.weight",
                    matrix,
                )
        else:
            yield f"{prefix}{_LLAMA_NAMES[module]}.{field}", tensor


def _gpt2_weights(state: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in state.items():
        layer, module, field = _parts(name)
        if module == "attention.query":
            tensor = torch.cat([state[name.replace("query", p)] for p in ("query", "key", "value")])
        if module in _GPT2_NAMES:
            # Inside its blocks GPT-2 keeps matrices as (in, out).
            prefix, tensor = (f"transformer.h.{layer}.", tensor.t()) if layer else ("", tensor)
            yield f"{prefix}{_GPT2_NAMES[module]}.{field}", tensor


def _settings(model: GPT) -> dict[str, Any]:
    config = model.config
    if config.style == "gpt2":
        return {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "n_embd": config.hidden,
            "n_inner": config.expert_hidden,
            "n_layer": config.layers,
            "n_head": config.heads,
            "n_positions": model.seq_len,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": config.norm_eps,
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        }
    llama = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": config.hidden,
        "intermediate_size": config.expert_hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "max_position_embeddings": model.seq_len,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_base,
    }
    mixtral = {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "num_local_experts": config.experts,
        "num_experts_per_tok": config.top_k,
        "router_aux_loss_coef": config.balance_loss,
        "sliding_window": None,
    }
    return llama | mixtral if config.experts else llama


def export(
    model: GPT, state: Mapping[str, Tensor], tokenizer: Tokenizer | None, folder: Path
) -> str:
    """Write `state` as a Hugging Face folder, and return the name of its architecture.

    `model` gives only the shape. `state` has no tied head, which transformers ties again.
    """
    _require_counterpart(model.config)
    end = tokenizer.end_id if tokenizer else None
    settings = {
        **_settings(model),
        "vocab_size": model.embedding.num_embeddings,
        "tie_word_embeddings": model.config.tie_embeddings,
        "bos_token_id": end,
        "eos_token_id": end,
        "dtype": "float32",
    }
    weights = (_gpt2_weights if model.config.style == "gpt2" else _llama_weights)(state)
    write_weights(((name, tensor.float()) for name, tensor in weights), folder)
    (folder / "config.json").write_text(json.dumps(settings, indent=1))
    if tokenizer is not None:
        tokenizer.save(folder)
    return settings["architectures"][0]
