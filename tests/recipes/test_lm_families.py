"""Tiny models of all of transformers' MoE families, against transformers' own code."""

import pytest
import torch
from safetensors.torch import load_file

import shoal
from shoal.nn.transformers import can_pack, causal_lm_loss_of
from shoal.recipes import open_run
from tests import families
from tests.closeness import assert_tensors_equal
from tests.runs import command, refusal, words
from tests.tiers import integration
from tests.tuning import first_step, load, padded, step_of

# Plain experts; transposed ones with biases, sinks and windows; and a recurrent state.
USUAL = ("qwen3_moe", "gpt_oss", "qwen3_next")
FAMILIES = [
    pytest.param(family, marks=[] if family in USUAL else pytest.mark.slow)
    for family in families.moe_families()
]
NO_STAGES = {
    *("deepseek_v4", "gemma4_text", "glm_moe_dsa", "hy_v4", "inkling2_loop_text", "inkling2_text"),
    *("kolibri1_1", "zaya"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """Its folder, in bf16 as models are published; the chats; and the options for one batch."""
    root = tmp_path_factory.mktemp(request.param)
    has_balance = hasattr(families.tiny_config(request.param), "router_aux_loss_coef")
    balance = {"output_router_logits": True, "router_aux_loss_coef": 0.5} if has_balance else {}
    folder = families.publish(request.param, root / request.param, torch.bfloat16, **balance)
    chats = families.write_chats(data := root / "chats.jsonl", 6)
    options = "--batch 6 --steps 2 --precision fp64 --optim.lr 0.01 --optim.eps 0.001"
    return (
        folder,
        chats,
        words("lm --init-from", folder, "--data", data, "--val-data", data, options),
    )


def test_an_indexer_breaks_its_ties_alike_in_any_passes(tmp_path):
    folder = families.publish("deepseek_v32", tmp_path / "model")
    families.write_chats(data := tmp_path / "chats.jsonl", 6)
    options = words("lm --init-from", folder, "--data", data, "--val-data", data, "--batch 6")
    options = words(options, "--precision fp64 --out", tmp_path / "run")
    whole, apart = (first_step(words(options, "--micro-batch", size))[1] for size in (6, 1))
    assert_tensors_equal(apart, whole)


def test_there_are_many_families():
    assert len(FAMILIES) >= 54


def test_loss_and_gradients_equal_transformers(family, tmp_path):
    folder, chats, options = family
    line, grads = first_step(words(options, "--out", tmp_path))
    loss, expected = step_of(load(folder, torch.float32), padded(chats))
    assert line["loss"] + line["aux_loss"] == pytest.approx(loss, rel=1e-5)
    assert_tensors_equal(grads, expected, 1e-3)


@pytest.mark.parametrize("tuned", ["whole", integration("adapters")])
@pytest.mark.parametrize(
    "layout", ["ep=2", "fsdp=2", "tp=2", integration("pp=2"), integration("cp=3")]
)
def test_a_layout_equals_one_process(family, layout, tuned, on, tmp_path):
    folder, _, options = family
    options = words(options, "--out", tmp_path, "--lora.rank 2" * (tuned == "adapters"))
    if layout == "pp=2" and folder.name in NO_STAGES:
        assert f"pp cannot split {folder.name}" in refusal("train", options, "--layout pp=2")
        return
    if layout == "cp=3" and not can_pack(load(folder)):
        assert f"cp cannot split {folder.name}" in refusal("train", options, "--layout cp=3")
        return
    expected, wanted = first_step(options, disturbs=True)
    options = words(options, "--micro-batch 2 --recompute" * (tuned == "adapters"))
    line, grads = on(layout, first_step, options, layout, True)[0]
    for key in ("loss", "aux_loss", "grad_norm"):
        assert line[key] == pytest.approx(expected[key], rel=1e-8), key
    assert line["tokens_per_expert"] == expected["tokens_per_expert"]
    assert_tensors_equal(grads, wanted)


@pytest.mark.parametrize("tuned", ["whole", "adapters"])
def test_export_gives_the_same_logits_under_the_same_keys(family, tuned, tmp_path):
    folder, chats, options = family
    run, out = tmp_path / "run", tmp_path / "out"
    command("train", options, "--out", run, "--lora.rank 2" * (tuned == "adapters"))
    command("export", run, "--out", out, "--dtype fp64")
    assert (
        load_file(out / "model.safetensors").keys()
        == load_file(folder / "model.safetensors").keys()
    )
    model, tokens = open_run(run, "cpu")[1], padded(chats)["input_ids"]
    with torch.no_grad(), causal_lm_loss_of(model).as_published():
        ours, theirs, before = (
            each(tokens, use_cache=False).logits for each in (model, load(out), load(folder))
        )
    torch.testing.assert_close(theirs.double(), ours, rtol=0, atol=1e-4)
    assert (theirs - before).abs().max() > 1e-2


def test_it_trains_from_its_architecture_and_answers(family, tmp_path, capsys):
    folder, _, options = family
    command(
        "train lm --architecture", folder, options[3:], "--precision fp32 --out", tmp_path / "run"
    )
    command("export", tmp_path / "run", "--out", tmp_path / "out")
    capsys.readouterr()
    command("generate", tmp_path / "run", "--chat --prompt w3 --temperature 0 --max-tokens 4")
    tokenizer = families.tokenizer()
    asked = tokenizer("<s> user : w3 <end> <s> assistant :", return_tensors="pt")["input_ids"]
    theirs = load(tmp_path / "out")
    theirs.config.output_router_logits = False  # With them, older releases cannot generate.
    answer = theirs.generate(asked, max_new_tokens=4)[0, asked.shape[1] :].tolist()
    assert capsys.readouterr().out.strip() == tokenizer.decode(
        [t for t in answer if t not in (2, 3)]
    )
    assert all(
        x.isfinite().all()
        for x in shoal.full_state_dict(open_run(tmp_path / "run", "cpu")[1]).values()
    )
