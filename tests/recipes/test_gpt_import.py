"""Runs that start from transformers' models must start with those models' logits."""

import json

import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from shoal.data.text.stores import find_stores
from shoal.data.text.tokenizer import train_tokenizer
from shoal.recipes import gpt
from shoal.recipes.registry import open_run
from tests.runs import TINY_GPT, assert_same_curve, command, metrics, refusal
from tests.tiers import integration, integration_except

LLAMA = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 32,
}  # fmt: skip
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 16,
}  # fmt: skip
MODELS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "llama": {**LLAMA, "head_dim": 12, "tie_word_embeddings": True, "rope_parameters": LLAMA3},
    "mistral": {**LLAMA, "sliding_window": None},
    "qwen3": {**LLAMA, "head_dim": 8},
    "mixtral": {**LLAMA, "num_local_experts": 4},
    "qwen3_moe": {
        **LLAMA, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 3,
        "moe_intermediate_size": 12,
    },
}  # fmt: skip
FROZEN = "--steps 1 --optim.lr 0 --batch 4 --seq-len 16 --val-limit 4"


def publish(kind, folder, text, **saving):
    config = AutoConfig.for_model(
        kind, vocab_size=304, bos_token_id=0, eos_token_id=0, **MODELS[kind]
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(folder, **saving)
    train_tokenizer([text.read_text()], 300).save(folder)
    return model


def assert_logits(run, reference, atol=1e-4):
    tokens = torch.randint(300, (2, 32))
    torch.testing.assert_close(
        open_run(run, "cpu")[1](tokens), reference(tokens).logits, rtol=0, atol=atol
    )


@pytest.mark.parametrize("kind", integration_except(MODELS, "gpt2", "qwen3_moe"))
@pytest.mark.parametrize(
    ("layout", "saving"),
    [("dp=1", {"save_original_format": False}), ("fsdp=2,tp=2", {"max_shard_size": "8KB"})],
)
def test_model_starts_with_transformers_logits(on, kind, layout, saving, text, tmp_path):
    reference = publish(kind, tmp_path / "model", text, **saving)
    options = f"train gpt {FROZEN} --layout {layout} --init-from", tmp_path / "model"
    on(layout, command, *options, "--data", text, "--out", tmp_path / "run")
    assert_logits(tmp_path / "run", reference)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", "--model.gate switch"),
        ("llama", "--model.shared-experts 1"),
        ("qwen3", "--model.gate sigmoid --model.top-k 3"),
    ],
)
def test_upcycled_model_starts_with_the_dense_ones_logits(on, kind, options, text, tmp_path):
    reference = publish(kind, tmp_path / "model", text)
    command(
        "train gpt",
        FROZEN,
        "--init-from",
        tmp_path / "model",
        "--data",
        text,
        "--out",
        tmp_path / "dense",
    )
    for source in ("model", "dense"):
        words = f"train gpt {FROZEN} --model.experts 4 {options} --layout ep=2 --init-from"
        on(
            2,
            command,
            words,
            tmp_path / source,
            "--data",
            text,
            "--out",
            out := tmp_path / f"from {source}",
        )
        assert len(metrics(out)[0]["tokens_per_expert"][0]) == 4
        assert_logits(out, reference)


def test_norms_on_heads_train_the_same_under_tp(on, text, tmp_path):
    for layout in ("dp=1", "tp=2"):
        options = f"--model.qk-norm --steps 3 --precision fp64 --layout {layout} --data"
        on(layout, command, "train gpt", TINY_GPT, options, text, "--out", tmp_path / layout)
    assert_same_curve(tmp_path / "tp=2", tmp_path / "dp=1")


@pytest.mark.parametrize(
    ("settings", "options", "phrase"),
    [
        ({"model_type": "falcon"}, "", "of type falcon"),
        ({"hidden_act": "gelu"}, "", "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, "", "rope_type 'linear'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 2}}, "", "mscale 2"),
        ({"quantization_config": {"bits": 4}}, "", "quantization_config"),
        ({"num_hidden_layers": 1}, "", "model.layers.1."),
        ({"num_hidden_layers": 3}, "", "lacks the weight model.layers.2."),
        ({"intermediate_size": 8}, "", "of shape [24, 16]"),
        ({"tie_word_embeddings": True}, "", "lm_head.weight of its own"),
        ({"hidden_size": "wide"}, "", "hidden is 'wide'"),
        ({}, "--model.experts 8", "--model.experts was 4 and is now 8"),
        ({}, "--seq-len 33", "32 positions"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused(settings, options, phrase, text, tmp_path):
    publish("mixtral", tmp_path, text)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert phrase in refusal(
        "train gpt --init-from", tmp_path, options, "--data", text, "--out", tmp_path / "run"
    )


def test_tokenizers_opening_token_and_chat_template_are_kept(text, tmp_path):
    publish("llama", model := tmp_path / "model", text)
    theirs = AutoTokenizer.from_pretrained(model, chat_template="{{ messages[0].content }}!")
    theirs.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    theirs.save_pretrained(model)
    command("prepare", text, "--tokenizer", model, "--out", tmp_path / "store")
    assert find_stores(tmp_path / "store")[0].tokens.tolist() == [
        *theirs.encode(text.read_text()),
        0,
    ]
    command(
        "train gpt",
        FROZEN,
        "--init-from",
        model,
        "--data",
        tmp_path / "store",
        "--out",
        tmp_path / "run",
    )
    command("export", tmp_path / "run", "--out", tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == theirs.chat_template


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", integration("HuggingFaceTB/SmolLM2-135M-Instruct")]
)
def test_hub_model_has_transformers_logits(name, hub):
    hub(name)
    tokens = AutoTokenizer.from_pretrained(name)(
        "The state of our Union is strong.", return_tensors="pt"
    )
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(**tokens).logits
        torch.testing.assert_close(gpt.load(name)(tokens.input_ids), expected, rtol=0, atol=1e-3)
