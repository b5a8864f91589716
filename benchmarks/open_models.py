"""Open models' shapes with random weights, and made-up data, for a machine that reaches no hub."""

import json
import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_local_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 151_936,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32,
        "vocab_size": 201_088,
    },
}  # fmt: skip
TINY = {
    "hidden_size": 32, "head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1,
    "num_local_experts": 2, "num_experts_per_tok": 2, "vocab_size": 512, "num_hidden_layers": 1,
    "intermediate_size": 32, "moe_intermediate_size": 32,
}  # fmt: skip
# The least and the most tokens of a chat. Nine in ten of GSM8K's lie between them.
CHAT_TOKENS = 90, 330
_WORDS = ["<pad>", "<s>", "<end>", "user", "assistant", *(f"w{n}" for n in range(500))]
_TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant {% endif %}"
)


def write_model(name: str, folder: Path, device: str | None = None, **changes: Any) -> Path:
    """Write a config and a tokenizer, and with a `device` to draw them on, weights in bf16."""
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "dtype": "bfloat16"}
    config = transformers.AutoConfig.for_model(**MODELS[name] | ids | changes)
    config.save_pretrained(folder)
    if device:
        torch.manual_seed(0)
        with torch.device(device):
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    levels = tokenizers.models.WordLevel({word: n for n, word in enumerate(_WORDS)}, "<pad>")
    (
        words := tokenizers.Tokenizer(levels)
    ).pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<end>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=_TEMPLATE, **special
    ).save_pretrained(folder)
    return folder


def write_mxfp4(folder: Path) -> Path:
    """Give a gpt-oss in bf16 random experts in MXFP4, as that model is published."""
    if (path := folder / "model.safetensors").exists():
        weights, draws = load_file(path), torch.Generator().manual_seed(0)
        draw = partial(torch.randint, dtype=torch.uint8, generator=draws)
        for key in [key for key, x in weights.items() if x.dim() == 3]:
            experts, inputs, outputs = weights.pop(key).shape
            weights[f"{key}_blocks"] = draw(0, 256, (experts, outputs, inputs // 32, 16))
            weights[f"{key}_scales"] = draw(119, 123, (experts, outputs, inputs // 32))
        save_file(weights, path, {"format": "pt"})
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _text(draws: random.Random, words: int) -> str:
    return " ".join(draws.choices(_WORDS[5:], k=words))


def write_chats(path: Path, count: int, tokens: tuple[int, int] = CHAT_TOKENS) -> Path:
    draws = random.Random(0)

    def chat(words: int) -> str:
        turns = ("user", words // 3), ("assistant", words - words // 3)
        return json.dumps({"messages": [{"role": r, "content": _text(draws, n)} for r, n in turns]})

    path.write_text("".join(f"{chat(draws.randint(*tokens) - 6)}\n" for _ in range(count)))
    return path


def write_text(path: Path, tokens: int) -> Path:
    path.write_text(_text(random.Random(0), tokens))
    return path
