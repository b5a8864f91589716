"""New and untrained tokens, and weights that learn in a frozen model, against transformers."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import families
from tests.runs import assert_identical, assert_same_curve, command, metrics, refusal, words
from tests.tuning import load

FAST = "--batch 4 --steps 3 --precision fp64 --optim.lr 0.01 --optim.eps 0.001"
END = families.WORDS.index("<end>")
CHATS = [
    [{"role": "user", "content": f"w{n} w9"}, {"role": "assistant", "content": f"w{n + 1} <new>"}]
    for n in range(4)
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Has chats with a new token, a template with a new end, and a tied and an untied model."""
    folder = tmp_path_factory.mktemp("tokens")
    families.publish("llama", folder / "tied", num_hidden_layers=2, tie_word_embeddings=True)
    families.publish("qwen2_moe", folder / "untied", qkv_bias=False,
                     shared_expert_intermediate_size=32, router_aux_loss_coef=0.0)  # fmt: skip
    weights = load_file(path := folder / "untied/model.safetensors")
    weights |= {k: torch.zeros_like(x) for k, x in weights.items() if "shared_expert_gate" in k}
    weights["lm_head.weight"][END] = weights["lm_head.weight"][families.WORDS.index("</s>")]
    save_file(weights, path, {"format": "pt"})
    (folder / "new.jinja").write_text(families.TEMPLATE.replace("<end>", "<|done|>"))
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in CHATS))
    return folder


def tuning(root, recipe, source, *more):
    data = root / "chats.jsonl"
    return words("train", recipe, "--init-from", root / source, "--data", data, "--val-data", data,
                 FAST, *more)  # fmt: skip


def with_new_tokens(root):
    return words("--add-tokens <new> --chat-template", root / "new.jinja")


def loss_of(model, folder):
    """Each chat ends in an answer of three tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(CHATS, return_tensors="pt")["input_ids"]
    labels = tokens.clone()
    labels[:, :-3] = -100
    with torch.no_grad():
        return float(model(input_ids=tokens, labels=labels).loss)


def val_loss(run):
    return pytest.approx(metrics(run, "val_loss")[-1]["val_loss"], rel=1e-5)


@pytest.mark.parametrize("recipe", ["gpt", "lm"])
@pytest.mark.parametrize("source", ["tied", "untied"])
def test_new_rows_learn_beside_adapters_and_reach_both_exports(root, recipe, source, tmp_path):
    run, merged, adapter = (tmp_path / name for name in ("run", "merged", "adapter"))
    command(tuning(root, recipe, source, with_new_tokens(root), "--lora.rank 2 --out", run))
    command("export", run, "--dtype fp64 --out", merged)
    command("export", run, "--dtype fp64 --adapter --out", adapter)
    model, base = load(merged), load(root / source)
    with_peft = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    assert loss_of(model, merged) == val_loss(run) == loss_of(with_peft, adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    assert (
        tokenizer.encode("<new> <|done|>") == [64, 65] and "<new>" in tokenizer.all_special_tokens
    )
    assert 65 in model.generation_config.eos_token_id
    head, before = model.lm_head.weight, base.lm_head.weight
    assert head[:64].equal(before) and (head[64:] - before.mean(0)).norm(dim=1).min() > 0.01
    mlps = [(n, p) for n, p in model.named_parameters() if n.endswith("down_proj.weight")]
    assert mlps and not any(p.equal(base.get_parameter(name)) for name, p in mlps)
    command(tuning(root, recipe, adapter, "--steps 1 --optim.lr 0 --out", tmp_path / "back"))
    assert metrics(tmp_path / "back", "val_loss")[-1]["val_loss"] == val_loss(run)


@pytest.mark.parametrize("recipe", ["gpt", "lm"])
def test_a_whole_model_grows_as_in_transformers_and_again_from_its_run(root, recipe, tmp_path):
    still = "--steps 1 --optim.lr 0 --out"
    command(tuning(root, recipe, "untied", with_new_tokens(root), still, tmp_path / "first"))
    command(tuning(root, recipe, tmp_path / "first", "--add-tokens <x>", still, tmp_path / "run"))
    command("export", tmp_path / "run", "--out", tmp_path / "out")
    theirs = load(root / "untied")
    theirs.resize_token_embeddings(67)
    assert load(tmp_path / "out").lm_head.weight.shape == theirs.lm_head.weight.shape
    expected = pytest.approx(loss_of(theirs, tmp_path / "out"), rel=1e-4)
    assert metrics(tmp_path / "run", "val_loss")[-1]["val_loss"] == expected


def test_only_the_row_of_an_untrained_end_learns_beside_adapters(root, tmp_path):
    command(tuning(root, "lm", "untied", "--lora.rank 1 --out", tmp_path / "run"))
    command("export", tmp_path / "run", "--out", tmp_path / "out")
    ours, theirs = (load(each).lm_head.weight for each in (tmp_path / "out", root / "untied"))
    assert (ours != theirs).any(1).nonzero().flatten().tolist() == [END]


@pytest.mark.parametrize(
    ("recipe", "options", "changed"),
    [
        ("lm", "--train layers.1.*norm lm_head", ("1.input_layernorm", "1.post_att", "lm_head")),
        ("gpt", "--train norm --lora.rank 1 --lora.targets attention", ("model.norm", "self_attn")),
    ],
)
def test_train_names_the_weights_that_learn(root, recipe, options, changed, tmp_path):
    arguments = tuning(root, recipe, "tied" if recipe == "gpt" else "untied", options, "--out")
    command(arguments, tmp_path / "whole")
    command(arguments, run := tmp_path / "run", "--stop-at 1")
    command(arguments, run)
    assert_identical(run, tmp_path / "whole")
    command("export", run, "--dtype fp64 --out", out := tmp_path / "out")
    model, base = load(out), load(arguments[3])
    assert loss_of(model, out) == val_loss(run)
    for name, weight in model.named_parameters():
        # The untied model's end was never trained, so its row learns in the embedding too.
        learns = any(part in name for part in changed) or (recipe == "lm" and "embed" in name)
        assert weight.equal(base.get_parameter(name)) != learns, name
    assert "leave --adapter out" in refusal("export", run, "--adapter --out", tmp_path / "adapter")


def test_a_pattern_that_matches_nothing_is_refused(root, tmp_path):
    message = refusal(tuning(root, "lm", "tied", "--train lm_haed --out", tmp_path))
    assert "--train lm_haed matches no parameter" in message and "lm_head" in message


@pytest.mark.integration
@pytest.mark.parametrize("layout", ["tp=2", "fsdp=2,pp=2"])
@pytest.mark.parametrize("source", ["tied", "untied"])
@pytest.mark.parametrize("recipe", ["gpt", "lm"])
def test_new_rows_follow_one_process_on_a_layout(root, on, recipe, source, layout, tmp_path):
    options = tuning(root, recipe, source, with_new_tokens(root), "--lora.rank 2 --train norm")
    command(options, "--out", tmp_path / "one")
    on(layout, command, options, "--layout", layout, "--out", tmp_path / "split")
    assert_same_curve(tmp_path / "split", tmp_path / "one")
