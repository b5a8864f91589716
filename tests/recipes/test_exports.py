"""An export keeps the tuning, and its source's other files."""

import json
import logging
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import families
from tests.runs import command, refusal
from tests.tiers import integration
from tests.tuning import exported, logits_of, tune

SMALL_STEPS = "--optim.lr 2e-5"


def publish(folder, dtype=torch.bfloat16, **changes):
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256}
    return families.publish("llama", folder / "base", dtype, **sizes | changes)


def weights_in(folder):
    return {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}


def share_kept(base, exact, rounded):
    before, wanted, got = (
        torch.cat([x.double().flatten() for _, x in sorted(weights_in(folder).items())])
        for folder in (base, exact, rounded)
    )
    return float((got - before) @ (wanted - before) / (wanted - before).square().sum())


@pytest.mark.parametrize(
    ("recipe", "options", "dtype"),
    [
        ("lm", SMALL_STEPS, torch.bfloat16),
        ("gpt", "--lora.rank 4 --optim.lr 1e-4", torch.bfloat16),
        ("lm", "--optim.lr 3e-6", torch.float16),
    ],
)
def test_half_precision_keeps_updates_under_half_a_step(recipe, options, dtype, tmp_path, caplog):
    run = tune(recipe, base := publish(tmp_path, dtype), tmp_path / "run", options)
    exact = exported(run, "--dtype fp32", name="exact")
    with caplog.at_level(logging.INFO, "shoal"):
        rounded = exported(run, "--dtype bf16" * (recipe == "gpt"))
    kept, before, wanted = share_kept(base, exact, rounded), weights_in(base), weights_in(exact)
    assert kept == pytest.approx(1, abs=0.05)
    assert float(re.findall(r"keeps (.+)% of", caplog.text)[-1]) == pytest.approx(
        100 * kept, abs=0.06
    )
    for key, values in weights_in(rounded).items():
        assert values.dtype == dtype
        up, down = (values.nextafter(values + way * torch.inf) for way in (1, -1))
        assert ((down < wanted[key]) & (wanted[key] < up)).all()
        assert values[wanted[key] == before[key]].equal(before[key][wanted[key] == before[key]])
    save_file({key: x.to(dtype) for key, x in wanted.items()}, rounded / "model.safetensors")
    assert share_kept(base, exact, rounded) < 0.5  # That is with the nearest values.


def test_an_earlier_stages_tuning_stays_and_untuned_weights_go_to_the_nearest(tmp_path):
    base = publish(tmp_path, torch.float32)
    first = tune("lm", base, tmp_path / "first", "--train mlp --optim.lr 1e-4")
    run = tune("lm", first, tmp_path / "run", "--train q_proj --optim.lr 1e-3")
    exact, rounded = (weights_in(exported(run, f"--dtype {d}", name=d)) for d in ("fp32", "bf16"))
    for key, values in rounded.items():
        assert values.equal(exact[key].bfloat16()) != ("mlp" in key or "q_proj" in key), key


@pytest.mark.integration
def test_an_export_repeats_on_any_layout_and_keeps_tied_weights_equal(on, tmp_path):
    base = publish(tmp_path, tie_word_embeddings=True)
    weights = weights_in(base)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    one = tune("lm", base, tmp_path / "one", SMALL_STEPS, "--precision fp64")
    options = "train lm --layout fsdp=2 --config", one / "config.toml", "--nproc 2"
    on(2, command, *options, "--out", tmp_path / "two")
    first, second = (weights_in(exported(tmp_path / n, name=f"{n}-out")) for n in ("one", "two"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["lm_head.weight"].equal(first["model.embed_tokens.weight"])
    assert not first["lm_head.weight"].equal(weights["lm_head.weight"])


def test_an_update_that_half_precision_cannot_hold_is_refused(tmp_path):
    run = tune("lm", publish(tmp_path), tmp_path / "run", "--train model.norm --optim.lr 1e-6")
    message = refusal("export", run, "--out", tmp_path / "out")
    assert "keep only 0.0% of the update" in message and "--dtype fp32" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("recipe", ["gpt", integration("lm")])
def test_an_export_has_its_sources_other_files_and_no_stale_or_private_ones(recipe, tmp_path):
    base = publish(tmp_path, torch.float32)
    wanted = ["tokenizer.model", "preprocessor_config.json", "LICENSE", "README.md", "docs/a/b.png"]
    unwanted = ["pytorch_model.bin", "m.gguf", "onnx/model.onnx_data", ".env", "old/config.json"]
    for name in (*wanted, *unwanted, "old/model.safetensors", "../secret"):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(f'{{"name": "{name}"}}')
    (base / "notes.txt").symlink_to(tmp_path / "secret")
    first = tune(recipe, base, base / "first")  # Its data lies in the model's folder too.
    run = tune(recipe, first, tmp_path / "run")
    shutil.rmtree(base)
    (run / "origin/model/key.txt").symlink_to(tmp_path / "secret")
    out = exported(run)
    ours = ["config.json", "generation_config.json", "model.safetensors", ".further-files.json"]
    ours += ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    files = [str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()]
    assert sorted(files) == sorted(wanted + ours)
    assert all(json.loads((out / name).read_text()) == {"name": name} for name in wanted)

    (out / "README.md").write_text("My own card")
    exported(run)
    exported(tune(recipe, publish(tmp_path, torch.float32), tmp_path / "plain"))
    assert (out / "README.md").read_text() == "My own card"
    assert not (out / "tokenizer.model").exists()


def test_the_sources_files_never_overrule_the_runs_template_and_tokens(tmp_path):
    base, template = publish(tmp_path, torch.float32), families.TEMPLATE.replace("<s>", "w1")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": families.TEMPLATE}))
    (base / "special_tokens_map.json").write_text('{"extra_special_tokens": ["<end>"]}')
    (own := tmp_path / "own.jinja").write_text(template)
    out = exported(tune("lm", base, tmp_path / "run", "--add-tokens <new> --chat-template", own))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == template and "<new>" in tokenizer.all_special_tokens
    assert transformers.ProcessorMixin.get_processor_dict(out)[0]["chat_template"] == template
    assert logits_of(transformers.AutoModelForCausalLM.from_pretrained(out)).shape[-1] == 65


@pytest.mark.parametrize("recipe", ["gpt", "lm"])
def test_an_end_token_that_only_the_config_names_is_kept(recipe, tmp_path):
    base = publish(tmp_path, torch.float32, eos_token_id=9)
    (base / "tokenizer_config.json").write_text("{}")
    (text := tmp_path / "text.txt").write_text("w1 w3 " * 50)
    run = tune(recipe, base, tmp_path / "run", "--seq-len 8 --data", text, "--val-data", text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out := exported(run))
    assert (tokenizer.eos_token_id, len(tokenizer)) == (9, len(families.WORDS))
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == 9


def test_an_encoders_export_has_its_sources_other_files(text, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    transformers.BertForPreTraining(config).save_pretrained(base := tmp_path / "base")
    letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz."]
    (base / "vocab.txt").write_text(vocabulary := "\n".join(letters))
    command("train ernie --steps 1 --init-from", base, "--data", text, "--out", tmp_path / "run")
    shutil.rmtree(base)
    assert (exported(tmp_path / "run") / "vocab.txt").read_text() == vocabulary
