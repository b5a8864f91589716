"""To and from the config.json of the transformers architecture that computes the same thing."""

import re
from pathlib import Path
from typing import Any

from shoal.data import PretrainedModel
from shoal.errors import _one_of, _require_version
from shoal.nn.attention import YARN_TURNS
from shoal.recipes.gpt.config import ModelConfig
from shoal.training import to_table, updated

OWN_TYPE, _OWN_VERSION = "shoal_gpt", 1

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
}
_GPT2 = {
    "hidden": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "expert_hidden": "n_inner",
    "positions": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "tie_embeddings": "tie_word_embeddings",
}
_LLAMA = {
    "hidden": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "expert_hidden": "intermediate_size",
    "positions": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_base": "rope_theta",
    "tie_embeddings": "tie_word_embeddings",
}
_MIXTRAL = _LLAMA | {"experts": "num_local_experts", "top_k": "num_experts_per_tok"}
_QWEN_MOE = _MIXTRAL | {
    "experts": "num_experts",
    "expert_hidden": "moe_intermediate_size",
    "normalize": "norm_topk_prob",
}
_FIELDS = {
    "gpt2": _GPT2,
    **dict.fromkeys(("llama", "mistral", "qwen3"), _LLAMA),
    "mixtral": _MIXTRAL,
    **dict.fromkeys(("qwen2_moe", "qwen3_moe"), _QWEN_MOE),
    "glm4_moe": _QWEN_MOE | {"experts": "n_routed_experts"},
}
_GLM_ROUTING = {"groups": "n_group", "top_groups": "topk_group"}
_GLM_ROUTING["routed_scale"] = "routed_scaling_factor"
_SHARED_UP = r"shared_experts?\.up_proj"
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

# The types that can be read, with what transformers assumes where a config.json is silent.
_SILENT = {
    **dict.fromkeys(("num_key_value_heads", "head_dim", "n_inner")),
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
_READABLE: dict[str, dict[str, Any]] = {
    "gpt2": {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True, "n_positions": 1024},
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4, "norm_topk_prob": False},
    "qwen2_moe": {"num_key_value_heads": 16, "norm_topk_prob": False, "qkv_bias": True},
    "glm4_moe": {
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
    },
}
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "hidden_act": ("silu", "swish"),
    "scale_attn_weights": (True,),
    **dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), (False,)),
    **dict.fromkeys(("attention_bias", "mlp_bias", "qkv_bias"), (False,)),
    **dict.fromkeys(("decoder_sparse_step", "partial_rotary_factor"), (1,)),
    "rope_type": ("default", "llama3", "yarn"),
    "beta_fast": YARN_TURNS[:1],
    "beta_slow": YARN_TURNS[1:],
    "truncate": (True,),
    **dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim"), (None,)),
    "quantization_config": (None,),
}


def counterpart(config: ModelConfig) -> str:
    """Return the model type, which is Shoal's own if transformers has none."""
    if config.style == "gpt2":
        return OWN_TYPE if config.experts or config.sliding_window else "gpt2"
    if not config.experts:
        return "qwen3" if config.qk_norm else "mistral" if config.sliding_window else "llama"
    if config.gate == "sigmoid":
        return (
            "glm4_moe" if config.experts > config.groups and not config.sliding_window else OWN_TYPE
        )
    if config.top_groups < config.groups:
        return OWN_TYPE
    if config.qk_norm:
        return OWN_TYPE if config.shared_experts else "qwen3_moe"
    is_plain = config.normalize and not (config.shared_experts or config.dense_layers)
    return "mixtral" if is_plain else "qwen2_moe"


def settings_of(config: ModelConfig) -> dict[str, Any]:
    """Return the content of config.json for a settled `config`, with its positions."""
    if (kind := counterpart(config)) == OWN_TYPE:
        return {"model_type": kind, "version": _OWN_VERSION, "model": to_table(config)}
    settings: dict[str, Any] = {"architectures": [_CLASSES[kind]], "model_type": kind}
    settings |= {theirs: getattr(config, ours) for ours, theirs in _FIELDS[kind].items()}
    if kind == "gpt2":
        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        return {**settings, "activation_function": "gelu_new", **dropouts}
    settings |= {"head_dim": config.head_width, "hidden_act": "silu"}
    settings["sliding_window"] = config.sliding_window
    if config.sliding_window and kind.startswith("qwen"):
        settings["use_sliding_window"] = True
        if kind != "qwen3_moe":
            settings["layer_types"] = ["sliding_attention"] * config.layers
    if config.yarn:
        settings["rope_scaling"] = {"rope_type": "yarn", "factor": float(config.yarn)}
        settings["rope_scaling"][_SCALING[-1]] = config.yarn_context
    if config.rope_scaling:
        *factors, context = config.rope_scaling
        scaling = dict(zip(_SCALING, [*factors, int(context)], strict=True))
        settings["rope_scaling"] = {"rope_type": "llama3", **scaling}
    if config.experts:
        settings["router_aux_loss_coef"] = config.balance_loss
    if config.dense_layers:
        settings["intermediate_size"] = config.dense_hidden
        if kind != "glm4_moe":
            settings["mlp_only_layers"] = list(range(config.dense_layers))
    shared = max(1, config.shared_experts)  # Both types need one, which may be all zeros.
    if kind == "qwen2_moe":
        width = shared * settings["moe_intermediate_size"]
        settings |= {"qkv_bias": False, "shared_expert_intermediate_size": width}
    if kind == "glm4_moe":
        settings |= {"n_shared_experts": shared, "use_qk_norm": config.qk_norm}
        settings |= {"partial_rotary_factor": 1.0, "first_k_dense_replace": config.dense_layers}
        settings |= {theirs: getattr(config, ours) for ours, theirs in _GLM_ROUTING.items()}
        settings["num_nextn_predict_layers"] = 0
    return settings


def read_config(source: PretrainedModel) -> tuple[ModelConfig, int]:
    """Return the model's shape, and the size of its vocabulary."""
    given, path = source.settings, Path(source.source, "config.json")
    if (kind := str(given.get("model_type"))) == OWN_TYPE:
        _require_version(path, given.get("version"), _OWN_VERSION)
    elif kind not in _READABLE:
        raise source.refusal(
            f"is a model of type {kind}; train it with shoal train lm, or give one of type "
            f"{_one_of(_READABLE)}."
        )
    try:
        table = given["model"] if kind == OWN_TYPE else _translated(source, kind)
        return updated(ModelConfig(), table, path).settled(), int(given["vocab_size"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise source.refusal(
            f"has a config.json that lacks or garbles {error}; check it."
        ) from None


def _shared_experts(source: PretrainedModel, width: int) -> int:
    """Count the shared experts. An export of a model with none has one of zeros."""
    ups = [weight for name, weight in source.weights.items() if re.search(_SHARED_UP, name)]
    return ups[0].shape[0] // width if ups and ups[0].whole().any() else 0


def _window(source: PretrainedModel, kind: str, settings: dict[str, Any]) -> int | None:
    if kind in ("mistral", "mixtral"):
        return settings.get("sliding_window")
    if not (kind.startswith("qwen") and settings.get("use_sliding_window")):
        return None
    layers, first = range(settings["num_hidden_layers"]), settings.get("max_window_layers", 28)
    slides = {
        "qwen3": [layer >= first for layer in layers],
        "qwen2_moe": [layer < first and layer % 2 == 0 for layer in layers],
    }.get(kind, [True])
    if kind != "qwen3_moe" and settings.get("layer_types"):
        slides = [each == "sliding_attention" for each in settings["layer_types"]]
    if any(slides) and not all(slides):
        raise source.refusal(
            "has a sliding_window in only some layers, which gpt does not compute; train it with "
            "shoal train lm."
        )
    return settings.get("sliding_window", 4096) if any(slides) else None


def _dense_layers(source: PretrainedModel, kind: str, settings: dict[str, Any]) -> int:
    if kind == "glm4_moe":
        return settings["first_k_dense_replace"]
    listed = sorted(settings.get("mlp_only_layers") or []) if kind.endswith("_moe") else []
    if listed != list(range(len(listed))):
        raise source.refusal(
            f"has mlp_only_layers {listed!r:.80}, and gpt's dense layers come first; train it with "
            "shoal train lm."
        )
    return len(listed)


def _translated(source: PretrainedModel, kind: str) -> dict[str, Any]:
    given = source.settings
    rotary = given.get("rope_scaling") or given.get("rope_parameters") or {}
    older = {"rope_type": rotary.get("type"), "num_experts": given.get("num_local_experts")}
    settings: dict[str, Any] = _SILENT | _READABLE[kind] | older | given | rotary
    for name, allowed in _REQUIRED.items():
        if settings.get(name) not in (*allowed, None):
            raise source.refusal(
                f"has {name} {settings[name]!r:.80}, which gpt does not compute; train it with "
                f"shoal train lm, or give a model with {_one_of(map(repr, allowed))}."
            )
    table = {ours: settings[theirs] for ours, theirs in _FIELDS[kind].items()}
    table["sliding_window"] = _window(source, kind, settings)
    usual: dict[str, Any] = {"experts": 0, "normalize": True, "qk_norm": kind.startswith("qwen3")}
    usual["style"] = "gpt2" if kind == "gpt2" else "llama"
    if settings["rope_type"] == "llama3":
        usual["rope_scaling"] = [settings[name] for name in _SCALING]
    if settings["rope_type"] == "yarn":
        usual["yarn_context"] = context = settings.get(_SCALING[-1]) or table["positions"]
        usual["yarn"] = settings.get("factor") or table["positions"] / context
    if kind == "glm4_moe":
        usual |= {"gate": "sigmoid", "qk_norm": settings.get("use_qk_norm", False)}
        usual |= {ours: settings.get(theirs) or 1 for ours, theirs in _GLM_ROUTING.items()}
    if dense := _dense_layers(source, kind, settings):
        usual |= {"dense_layers": dense, "dense_hidden": settings["intermediate_size"]}
    if kind in ("qwen2_moe", "glm4_moe"):
        usual["shared_experts"] = _shared_experts(source, table["expert_hidden"])
    return usual | {name: value for name, value in table.items() if value is not None}
