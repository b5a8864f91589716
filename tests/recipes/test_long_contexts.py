"""`cp` against one process, and sliding windows and YaRN against transformers."""

import json
from functools import cache

import pytest
import torch
from plans import activations
from transformers import AutoModelForCausalLM

import shoal
from shoal.cli.train import specify_command
from shoal.distributed import Place, local
from shoal.ops import attention
from shoal.parallel import placements
from shoal.training import Trainer
from tests import families
from tests.closeness import assert_tensors_equal
from tests.recipes.test_gpt_import import FROZEN, assert_logits, publish
from tests.recipes.test_tuning import root, tuning  # noqa: F401
from tests.runs import TINY_GPT, assert_same_curve, command, metrics, refusal, words
from tests.tiers import integration, slow
from tests.tuning import first_step

# No cp divides these lengths, nor all of these heads.
MODELS = {
    "switch": "--model.gate switch --model.style gpt2 --model.capacity-factor 0.7 --seq-len 17",
    "gshard": "--model.gate gshard --model.capacity-factor 0.8 --model.z-loss 0.01 --seq-len 19 "
    "--model.heads 6 --model.kv-heads 2 --model.head-size 4 --model.sliding-window 5",
    "sigmoid": "--model.gate sigmoid --model.bias-rate 0.01 --model.heads 4 --model.kv-heads 1 "
    "--seq-len 5",
}


def trainer_of(arguments, layout="dp=1"):
    spec = specify_command(words(arguments, "--layout", layout), Place.from_environment())
    return Trainer(spec, shoal.init(layout, device="cpu", dtensor_rules=False))


@pytest.fixture(scope="module")
def one_process(text, tmp_path_factory):
    @cache
    def run(gate):
        common = "--steps 4 --val-limit 5 --batch 5 --precision fp64 --data"
        arguments = words("train gpt", TINY_GPT, MODELS[gate], common, text)
        command(arguments, "--out", out := tmp_path_factory.mktemp(gate))
        return arguments, out

    return run


@pytest.mark.parametrize(
    ("gate", "layout"),
    [
        ("switch", "cp=3 --micro-batch 2"),
        integration("sigmoid", "cp=4"),
        integration("gshard", "cp=2,tp=2"),
        ("gshard", "cp=2,fsdp=2 --recompute"),
        integration("switch", "cp=2,ep=2"),
        integration("sigmoid", "cp=2,pp=2"),
        slow("sigmoid", "cp=2,dp=2"),
        slow("gshard", "cp=4"),
        slow("switch", "cp=2,fsdp=2,ep=2 --sharding-stage 2"),
        slow("gshard", "cp=2,tp=2,pp=2 --offload activations optimizer"),
    ],
)
def test_split_sequences_follow_one_process(on, one_process, gate, layout, tmp_path):
    arguments, reference = one_process(gate)
    on(layout.split()[0], command, arguments, "--layout", layout, "--out", tmp_path)
    assert_same_curve(tmp_path, reference)
    ours, expected = metrics(tmp_path)[-1], metrics(reference)[-1]
    assert ours["aux_loss"] == pytest.approx(expected["aux_loss"], rel=1e-8)
    for key in ("tokens_per_expert", "dropped_tokens"):
        assert ours[key] == expected[key]


def test_a_run_resumes_across_cp(on, one_process, tmp_path):
    arguments, reference = one_process("switch")
    for stop, layout in enumerate(("cp=2,fsdp=2", "ep=2", "cp=3", "dp=1"), 1):
        on(layout, command, arguments, f"--layout {layout} --stop-at {stop} --out", tmp_path)
    assert_same_curve(tmp_path, reference)


@pytest.mark.parametrize("recipe", ["gpt", "lm --balance-loss 0.3"])
@pytest.mark.parametrize(
    ("data", "layout", "extra"),
    [
        ("chats", "cp=2,ep=2", "--micro-batch 1 --batch 3"),
        integration("pairs", "cp=3", "--lora.rank 2"),
        slow("pairs", "cp=2,pp=2", ""),
        slow("chats", "cp=2,fsdp=2", "--recompute"),
        slow("chats", "cp=2,tp=2", ""),
        slow("text", "cp=2,fsdp=2", "--seq-len 15"),
    ],
)
def test_packed_samples_are_split(on, root, text, recipe, data, layout, extra, tmp_path):  # noqa: F811
    more = words("--data", text, "--val-data", text) * (data == "text")
    options = words(tuning(root, recipe, data), more, extra, "--out", tmp_path)
    expected, wanted = first_step(options, disturbs=True)
    line, grads = on(layout, first_step, options, layout, True)[-1]
    for key in expected.keys() & {"loss", "aux_loss", "grad_norm", "reward_margin", "step_tokens"}:
        assert line[key] == pytest.approx(expected[key], rel=1e-8), key
    assert line["tokens_per_expert"] == expected["tokens_per_expert"]
    assert_tensors_equal(grads, wanted)


def shares(arguments, layout):
    model = trainer_of(arguments, layout).model
    assert all(set(place.dims) >= {"fsdp", "cp"} for place in placements(model).values())
    return {p.numel() // local(p).numel() for p in model.parameters()}


def test_under_fsdp_weights_are_sharded_over_cp_too(on, one_process, tmp_path):
    arguments = words(one_process("sigmoid")[0][1:], "--model.gate naive --out", tmp_path)
    assert on(4, shares, arguments, "fsdp=2,cp=2")[0] == {4}


def test_two_ranks_hold_little_over_half_the_activations_of_8192_tokens(on, text, tmp_path):
    (long := tmp_path / "long.txt").write_text(text.read_text() * 4)
    options = "--seq-len 8192 --batch 1 --model.hidden 32 --model.layers 1 --data"
    arguments = words("gpt", TINY_GPT, options, long, "--out", tmp_path / "run")
    assert max(on(2, activations, arguments, "cp=2")) < 0.6 * activations(arguments, "dp=1")


def test_what_has_no_sequences_to_split_refuses_cp(text, tmp_path):
    message = refusal("train ernie --preset tiny --layout cp=2 --data", text, "--out", tmp_path)
    assert "cp splits the sequences of the recipes gpt and lm" in message
    assert "'dp=2'" in message


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("length", "window"), [(150, 1), (150, 70), (64, 16), (9, 20)])
def test_a_window_hides_earlier_keys(dtype, length, window):
    query, key, value = inputs = [
        torch.randn(2, length, heads, 8, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)
    ]
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key.repeat_interleave(2, 2)) / 8**0.5
    back = torch.arange(length)[:, None] - torch.arange(length)
    weights = scores.masked_fill((back < 0) | (back >= window), -torch.inf).softmax(3)
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, value.repeat_interleave(2, 2))
    ours, grad = attention(*inputs, window=window), torch.randn_like(expected)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, grad) for x in (ours, expected)))
    last = attention(query[:, -3:], key, value, window=window)
    torch.testing.assert_close(last, expected[:, -3:])


YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 20.0}}
YARN["rope_parameters"]["original_max_position_embeddings"] = 8
SLIDES = {"sliding_window": 5, "use_sliding_window": True}


def changed(folder, settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"sliding_window": 5}),
        ("llama", YARN),
        ("qwen3", {**SLIDES, "layer_types": None, "max_window_layers": 0}),
        ("qwen3_moe", SLIDES | YARN),
    ],
)
def test_windows_and_yarn_come_in_with_transformers_logits(kind, settings, text, tmp_path):
    publish(kind, model := tmp_path / "model", text)
    changed(model, settings)
    command("train gpt", FROZEN, "--init-from", model, "--data", text, "--out", tmp_path / "run")
    assert_logits(tmp_path / "run", AutoModelForCausalLM.from_pretrained(model))


def test_a_window_in_some_layers_is_left_to_lm(text, tmp_path):
    publish("qwen3", tmp_path, text)
    changed(tmp_path, {**SLIDES, "layer_types": None, "max_window_layers": 1})
    message = refusal("train gpt --init-from", tmp_path, "--data", text, "--out", tmp_path / "run")
    assert "in only some layers" in message


@pytest.mark.parametrize(
    "design",
    ["--model.experts 0", "", "--model.shared-experts 1", "--model.experts 0 --model.qk-norm"],
)
def test_a_run_extends_a_context_and_exports_it(design, text, tmp_path):
    short, long, out = (tmp_path / name for name in ("short", "long", "out"))
    options = words("--steps 2 --val-limit 2 --optim.lr 0.05 --data", text)
    shape = "--seq-len 8 --model.init-std 0.3 --model.rope-base 30"
    command("train gpt", TINY_GPT, shape, design, options, "--out", short)
    extension = "--seq-len 32 --model.yarn 4 --model.sliding-window 11 --init-from"
    for stop in (1, 2):
        command("train gpt", extension, short, options, f"--stop-at {stop} --out", long)
    command("export", long, "--out", out)
    theirs = AutoModelForCausalLM.from_pretrained(out)
    assert theirs.config.rope_parameters["original_max_position_embeddings"] == 8
    assert (theirs.config.max_position_embeddings, theirs.config.sliding_window) == (32, 11)
    assert_logits(long, theirs)
    command("train gpt", FROZEN, "--init-from", out, "--data", text, "--out", tmp_path / "again")
    assert_logits(tmp_path / "again", theirs)


def test_a_published_model_needs_yarn_for_longer_samples(text, tmp_path):
    model = families.publish("qwen3_moe", tmp_path / "model", max_position_embeddings=16)
    options = words("train gpt --steps 1 --seq-len 40 --init-from", model, "--data", text)
    assert "--model.yarn" in refusal(options, "--out", tmp_path / "run")
    assert "32 positions" in refusal(options, "--model.yarn 2 --out", tmp_path / "run")
    command(options, "--model.yarn 2.5 --out", tmp_path / "run")
