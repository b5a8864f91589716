import json
import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal.data import Stored, model_folder
from shoal.data.text import corpus
from shoal.recipes import gpt
from shoal.recipes.gpt.export import write_model
from shoal.recipes.registry import open_run
from tests.closeness import assert_tensors_equal
from tests.data.test_stores import megatron_prefix
from tests.runs import TINY_GPT, command, metrics

EXPORTS = {
    "MixtralForCausalLM": "--model.kv-heads 1",
    "LlamaForCausalLM": "--model.experts 0 --model.tie-embeddings True",
    "GPT2LMHeadModel": "--model.experts 0 --model.style gpt2",
    "Qwen3MoeForCausalLM": "--model.qk-norm --model.head-size 12 --model.gate switch",
}


@pytest.fixture(scope="module", params=EXPORTS)
def exported(request, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    options = f"{EXPORTS[request.param]} --steps 40 --optim.lr 0.02 --data"
    command("train gpt", TINY_GPT, options, text, "--out", folder / "run")
    command("export", folder / "run", "--out", folder / "model")
    reference = AutoModelForCausalLM.from_pretrained(folder / "model")
    assert type(reference).__name__ == request.param
    return folder, reference


def test_transformers_gives_the_same_logits_and_gradients(exported, tmp_path):
    folder, reference = exported
    _, model, _ = open_run(folder / "run", "cpu")
    tokens, targets = torch.randint(300, (2, 4, 16))
    theirs = reference(tokens, labels=targets, shift_labels=targets)
    torch.testing.assert_close(model(tokens), theirs.logits, rtol=0, atol=1e-4)
    theirs.loss.backward()
    (model(tokens, targets) / targets.numel()).backward()
    # Exported in the weights' place, our gradients arrive under transformers' names and shapes.
    grads = {name: Stored.of(p.grad) for name, p in model.named_parameters()}
    write_model(model, grads, {}, torch.float32, tmp_path, tmp_path)
    ours = dict(AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters())
    assert_tensors_equal(ours, {name: p.grad for name, p in reference.named_parameters()}, 1e-4)


def test_greedy_generation_equals_transformers_without_a_cache(exported, capsys):
    folder, reference = exported
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    prompt = tokenizer("The cat", return_tensors="pt").input_ids
    expected = reference.generate(prompt, max_new_tokens=10, do_sample=False, use_cache=False)
    command("generate", folder / "run", "--max-tokens 10 --temperature 0 --prompt", ["The cat"])
    assert capsys.readouterr().out == tokenizer.decode(expected[0]) + "\n"


def test_sampling_is_seeded_and_goes_past_the_trained_length(exported, capsys):
    texts = []
    for seed in (1, 1, 2):
        command("generate", exported[0] / "run", f"--prompt The --max-tokens 60 --seed {seed}")
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]
    assert len(texts[0]) > 60


def test_large_export_comes_in_shards_that_transformers_joins(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(model_folder, "_FILE_BYTES", 20_000)
    command("export", exported[0] / "run", "--out", tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    sharded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(sharded.state_dict(), exported[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ("--model.gate switch", "qwen2_moe"),
        ("--model.shared-experts 2 --model.head-size 4", "qwen2_moe"),
        ("--model.gate sigmoid --model.bias-rate 0.1", "glm4_moe"),
        (
            "--model.gate sigmoid --model.qk-norm --model.shared-experts 2 --model.top-k 1",
            "glm4_moe",
        ),
        ("--model.gate gshard --model.rope-scaling 8 1 4 8", "mixtral"),
        ("--model.experts 0 --model.qk-norm", "qwen3"),
        ("--model.experts 0 --model.style gpt2 --model.kv-heads 1", "gpt2"),
        ("--model.style gpt2 --model.gate sigmoid", "shoal_gpt"),
        ("--model.qk-norm --model.shared-experts 1", "shoal_gpt"),
    ],
)
def test_every_variant_exports_with_its_logits(options, kind, text, tmp_path):
    command(
        "train gpt", TINY_GPT, options, "--steps 6 --optim.lr 0.1 --data", text, "--out", tmp_path
    )
    command("export", tmp_path, "--out", folder := tmp_path / "model")
    assert json.loads((folder / "config.json").read_text())["model_type"] == kind
    tokens = torch.randint(300, (2, 16))
    if kind == "shoal_gpt":
        assert "shoal.recipes.gpt.load" in (folder / "LOADING.md").read_text()
        logits = gpt.load(folder)(tokens)
    else:
        model, notes = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(notes.values())
        logits = model(tokens).logits
    torch.testing.assert_close(logits, open_run(tmp_path, "cpu")[1](tokens), rtol=0, atol=1e-4)


def test_raw_text_is_tokenized_once(text, tmp_path, monkeypatch):
    command("train gpt", TINY_GPT, "--steps 1 --data", text, "--out", tmp_path / "a")
    for name in ("write_store", "train_tokenizer"):
        monkeypatch.setattr(corpus, name, lambda *_: pytest.fail("the cache was not used"))
    command("train gpt", TINY_GPT, "--steps 1 --data", text, "--out", tmp_path / "b")
    assert metrics(tmp_path / "a")[0]["loss"] == metrics(tmp_path / "b")[0]["loss"]


def test_megatron_store_trains_as_it_is(shared_data, tmp_path, capsys):
    options = "--vocab-size 5000 --steps 40 --optim.lr 0.02 --val-limit 64 --data"
    command("train gpt", TINY_GPT, options, megatron_prefix(shared_data), "--out", tmp_path)
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(math.log(5000), abs=0.05)
    assert metrics(tmp_path, "val_loss")[-1]["val_loss"] < 7.5
    command("generate", tmp_path, "--prompt The --max-tokens 5")
    assert len(capsys.readouterr().out) > len("The\n")


@pytest.mark.integration
def test_gpt2_style_moe_learns_a_paddlenlp_store(on, tmp_path):
    np.save(tmp_path / "a_ids.npy", np.arange(3000, dtype=np.uint16) % 7)
    np.savez(tmp_path / "a_idx.npz", lens=np.full(30, 100, np.int32), docs=np.array([0, 30]))
    options = "--model.style gpt2 --model.gate gshard --layout ep=2 --steps 60 --optim.lr 0.02"
    on(2, command, "train gpt", TINY_GPT, options, "--data", tmp_path / "a", "--out", tmp_path)
    assert metrics(tmp_path, "val_loss")[-1]["val_loss"] < 0.1
