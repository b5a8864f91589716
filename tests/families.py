"""Tiny models of transformers' families, each with a tokenizer and a chat template."""

import inspect
import json
from pathlib import Path

import tokenizers
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} : {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant : {% endif %}"
)
WORDS = ["<pad>", "<s>", "</s>", "<end>", "user", "assistant", ":", *(f"w{n}" for n in range(57))]
LAYERS = 4

_SMALL = {
    64: "vocab_size unpadded_vocab_size vocab_size_per_layer_input ngram_vocab_size_base",
    32: "hidden_size n_embd d_model ple_embed_dim",
    24: """intermediate_size ffn_hidden_size dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size shared_intermediate_size shared_expert_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size
        intermediate_size_mlp""",
    16: """moe_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank o_lora_rank
        head_dim
        qk_head_dim swa_head_dim global_head_dim index_head_dim indexer_head_dim rel_extent
        hidden_size_per_layer_input router_hidden_size mamba_d_head mamba_head_dim v_head_dim
        swa_kv_lora_rank swa_q_lora_rank swa_v_head_dim kv_channels""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size block_size
        hc_lowrank loop_gate_rank mamba_dt_rank index_topk indexer_budget sliding_window d_rel
        sliding_window_size gated_norm_rank index_pool_size attention_chunk_size
        swa_qk_rope_head_dim swa_qk_nope_head_dim""",
    4: """num_attention_heads n_head swa_num_attention_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_heads linear_num_value_heads mamba_n_heads
        mamba_num_heads index_block_size index_num_local_tokens num_hidden_layers n_layer""",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token
        moe_topk moe_k top_k_experts index_n_heads indexer_n_heads index_num_heads n_groups o_groups
        linear_num_key_heads zero_expert_num index_topk_blocks heads_per_ngram split_ngram_parts
        num_layers index_num_sink_tokens index_compression global_attn_every_n_layers
        global_attention_every_n_layers attn_layer_period layer_group_size
        n_layers_per_attn_res_block make_ngram_vocab_size_divisible_by""",
    1: """n_group topk_group num_expert_group first_k_dense_replace num_dense_layers bos_token_id
        attn_layer_offset loop_layer_index_start""",
    0: """pad_token_id attention_dropout router_jitter_noise input_jitter_noise resid_pdrop
        embd_pdrop attn_pdrop num_nextn_predict_layers""",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}
# What a family's defaults leave out, or hold to.
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_PARTICULAR = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_text": {
        **{f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")},
        **{f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "head_dim", "v_head_dim")},
        "swa_qk_nope_head_dim": 8,
    },
    "gemma4_text": {**_EXPERTS, "enable_moe_block": True, "final_logit_softcapping": 3.0},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": {**_INDEXER, "indexer_budget": 8, "indexer_compress_ratio": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def moe_families():
    """The model types of all the classes that use transformers' interface for experts."""
    classes = {
        name: getattr(transformers, name, None)
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    }
    sources = {cls: Path(inspect.getfile(cls)).read_text() for cls in classes.values() if cls}
    kinds = (
        cls.config_class for cls, text in sources.items() if "@use_experts_implementation" in text
    )
    return sorted({kind.sub_configs.get("text_config", kind).model_type for kind in kinds})


def tiny_config(family, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    usual = kind().to_dict()
    settings = {
        name: type(usual[name] or 0)(_SIZES[name]) for name in usual.keys() & _SIZES if usual[name]
    }
    for name, value in usual.items():
        if isinstance(value, list) and len(value) == usual.get("num_hidden_layers"):
            kinds = [4 if "heads" in name else each for each in dict.fromkeys(value)]
            settings[name] = [kinds[min(n, len(kinds) - 1)] for n in range(LAYERS)]
    if "kv_lora_rank" in usual:  # Latent attention has a key for each head.
        settings |= {name: 4 for name in settings if name.endswith("key_value_heads")}
        if usual.get("head_dim") == usual.get("qk_rope_head_dim"):
            settings["head_dim"] = 8
    settings |= {"eos_token_id": 2, "initializer_range": 0.1, "max_position_embeddings": 128}
    return kind(**settings | _PARTICULAR.get(family, {}) | changes)


def tokenizer(template=TEMPLATE):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<pad>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=["<end>"],
        chat_template=template,
    )


def publish(family, folder, dtype=torch.float32, **changes):
    """Saves a tiny model whose every weight and bias matters, and returns the folder."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    with torch.no_grad():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.nn.Parameter) or "bias" in name:
                tensor.add_(torch.randn_like(tensor), alpha=0.05)
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_chats(path, count=12):
    """Of uneven lengths, some with a second turn and some that begin alike."""
    draws = torch.Generator().manual_seed(0)

    def text():
        words = torch.randint(57, (int(torch.randint(1, 7, (), generator=draws)),), generator=draws)
        return " ".join(f"w{n}" for n in words.tolist())

    chats = [
        [{"role": role, "content": text()} for role in ("user", "assistant") * (1 + n % 2)]
        for n in range(count)
    ]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return chats
