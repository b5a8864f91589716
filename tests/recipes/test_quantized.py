"""Tuning on quantized bases, against transformers on the weights that each library decodes."""

import copy
import json
import shutil
from functools import cache
from unittest import mock

import open_models
import pytest
import torch
from safetensors.torch import load_file
from tracing import trace

import shoal
from shoal.cli.train import specify_command
from shoal.data import Stored
from shoal.distributed import Place
from shoal.nn.transformers.double import in_double
from shoal.ops import PACKINGS
from shoal.recipes import open_run
from shoal.recipes.lm.quantized import decoded_files, packed
from shoal.training import Trainer
from tests import families
from tests.closeness import assert_tensors_equal
from tests.quantized import PUBLISHERS, decoded, publish_fp8, publish_nf4, rewrite
from tests.recipes.test_lm_fast_path import on_stand_in
from tests.runs import command, metrics, refusal, words
from tests.tiers import integration, integration_except
from tests.training.test_plan import plan
from tests.tuning import exported, first_step, load, logits_of, padded, step_of, tune

FACTORS = {
    "weight": ("a", "b"),
    "gate_up_proj": ("in_a", "up_b"),
    "down_proj": ("down_a", "down_b"),
}
TWO_STEPS = "--batch 4 --steps 2 --lora.rank 3 --precision fp64 --optim.lr 0.02 --optim.clip 0"
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """`base(name)` gives the options for it, and transformers' model of its decoded weights."""

    @cache
    def publish(name):
        folder = tmp_path_factory.mktemp("base") / "model"
        if name in PUBLISHERS:
            return [PUBLISHERS[name](folder)], decoded(folder)
        family, quantize = name.split()
        windows = {"layer_types": ["full_attention"] * 2} if family == "gpt_oss" else {}
        families.publish(family, folder, torch.bfloat16, num_hidden_layers=2, **windows)
        for key, weight in (model := load(folder)).named_parameters():
            if key.endswith(("_proj", "_proj.weight")):
                is_transposed = family == "gpt_oss" and weight.dim() == 3
                own = Stored.of(weight.detach().bfloat16())
                weight.data = packed(key, own, PACKINGS[quantize], is_transposed).whole().double()
        return [folder, "--quantize", quantize], model

    return publish


def second_step(arguments, layout):
    """Return its loss, the adapters before it, their gradients, and the quantized weights."""
    spec = specify_command(words(arguments, "--layout", layout), Place.from_environment())
    trainer = Trainer(spec, shoal.init(layout, device="cpu", dtensor_rules=False))
    trainer.step(1)
    values, grads = {}, {}

    def keep():
        for name, p in trainer.model.named_parameters():
            if p.requires_grad:
                values[name], grads[name] = (shoal.whole(x).detach().clone() for x in (p, p.grad))

    loss = trainer.step(2, keep)["loss"]
    coded = {name for name, p in trainer.model.named_parameters() if p.dtype == torch.uint8}
    return loss, values, grads, coded


def merge(model, factors):
    """Add adapters to the weights. Return the factors as leaves, and what they added."""
    leaves, merged = {}, {}
    for name, weight in model.named_parameters():
        home, _, slot = name.rpartition(".")
        names = [f"{home}.lora.{factor}" for factor in FACTORS.get(slot, "??")]
        if names[0] in factors:
            a, b = (leaves.setdefault(n, factors[n].clone().requires_grad_()) for n in names)
            is_transposed = getattr(model.get_submodule(home), "is_transposed", False)
            merged[name] = 2 * (b @ a).mT if is_transposed else 2 * b @ a
            weight.requires_grad_().data += merged[name].detach()
    return leaves, merged


def by_transformers(model, factors, chats):
    """Return the loss, and the factors' gradients by way of the merged weights'."""
    leaves, merged = merge(model := copy.deepcopy(model), factors)
    loss, grads = in_double(step_of, model, padded(chats))
    torch.autograd.backward(list(merged.values()), [grads[name] for name in merged])
    return loss, {name: leaf.grad for name, leaf in leaves.items()}


BASES = (*PUBLISHERS, "qwen3_moe nf4", "gpt_oss nf4", "qwen3_moe fp8")
LAYOUTS = ("dp=1", "ep=2", "tp=2", "pp=2", "fsdp=2", "fsdp=2,ep=2", "fsdp=2,tp=2")
QUICK = ("mxfp4", "ep=2"), ("fp8", "tp=2"), ("nf4", "pp=2"), ("qwen3_moe nf4", "tp=2")
QUICK += ("gpt_oss nf4", "fsdp=2"), ("qwen3_moe fp8", "dp=1")


@pytest.mark.parametrize(
    ("name", "layout"), integration_except([(b, each) for b in BASES for each in LAYOUTS], *QUICK)
)
def test_loss_and_gradients_equal_transformers(on, base, tmp_path, name, layout):
    (source, model), chats = base(name), families.write_chats(data := tmp_path / "chats.jsonl", 4)
    options = words("lm --init-from", source, "--data", data, "--val-data", data, TWO_STEPS)
    loss, factors, grads, coded = on(
        layout, second_step, words(options, "--out", tmp_path / "run"), layout
    )[0]
    expected_loss, expected = by_transformers(model, factors, chats)
    assert loss == pytest.approx(expected_loss, rel=1e-8)
    assert_tensors_equal(grads, expected)
    assert (f"{EXPERTS}.down_proj" in coded) == (name != "nf4")
    assert ("model.layers.0.self_attn.o_proj.weight" in coded) == (name != "mxfp4")
    assert not any(word in key for key in coded for word in ("gate.", "router", "norm", "head"))


@pytest.mark.parametrize(
    "publish",
    [
        pytest.param(lambda folder: publish_nf4(folder, False, "bfloat16"), id="plain nf4"),
        pytest.param(lambda folder: publish_fp8(folder, "deepseek_v3"), id="deepseek"),
        integration(PUBLISHERS["mxfp4"]),
    ],
)
def test_full_tuning_starts_from_the_decoded_weights(tmp_path, publish):
    source = publish(tmp_path / "model")
    run = tune("lm", source, tmp_path / "run", "--optim.lr 0 --precision fp64")
    ours, theirs = shoal.full_state_dict(open_run(run, "cpu")[1]), decoded(source).state_dict()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_fp8_blocks_may_be_cut_short_by_the_matrix():
    """As in DeepSeek-V3, which has 576 rows in blocks of 128."""
    codes, scales = torch.randn(7, 10).to(torch.float8_e4m3fn), torch.rand(2, 3).bfloat16()
    files = {"w": Stored.of(codes), "w_scale_inv": Stored.of(scales)}
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
    weight = decoded_files(files, settings, shoal.ShoalError)["w"]
    expected = codes.float() * torch.kron(scales.float(), torch.ones(4, 4))[:7, :10]
    assert weight.whole().equal(expected)
    assert weight.read((slice(3, 6), slice(5, 9))).equal(expected[3:6, 5:9])


def test_a_process_reads_only_its_own_experts(base):
    folder, read = base("mxfp4")[0][0], []
    files = {
        key: Stored(x.shape, x.dtype, lambda index, x=x: read.append(x[index]) or x[index])
        for key, x in load_file(folder / "model.safetensors").items()
    }
    settings = json.loads((folder / "config.json").read_text())
    codes = decoded_files(files, settings, shoal.ShoalError)[f"{EXPERTS}.down_proj"].codes
    part = codes.read((slice(2, 4), slice(0, 32), slice(0, 32)))
    assert sum(x.numel() for x in read) == part.numel() == codes.shape.numel() // 2


@pytest.mark.parametrize("name", integration_except(BASES, "mxfp4", "qwen3_moe nf4"))
def test_what_was_trained_is_what_ships(base, tmp_path, name):
    source, untuned = base(name)
    run = tune("lm", source, tmp_path / "run", "--lora.rank 3")
    with shoal.nn.transformers.causal_lm_loss_of(model := open_run(run, "cpu")[1]).as_published():
        logits = logits_of(model).double()
    update = (logits - logits_of(untuned)).norm()
    for more, tolerance in (("--dtype fp32", 1e-4), ("", 0.1)):
        merged = exported(run, more)
        assert "quantization_config" not in json.loads((merged / "config.json").read_text())
        assert (logits_of(load(merged)) - logits).norm() < tolerance * update
    assert {x.dtype for x in load_file(merged / "model.safetensors").values()} == {torch.bfloat16}
    command("generate", run, "--chat --prompt w3 --max-tokens 2")

    adapter = exported(run, "--adapter", name="adapter")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    formats = (None, source[2]) if source[1:] else (name, None)
    assert settings["base_model_name_or_path"] == str(source[0])
    assert settings["base_model_quantization"] == {
        "version": 1,
        **dict(zip(("published", "quantize"), formats, strict=True)),
    }
    later = tune("lm", adapter, tmp_path / "later", "--lora.rank 2")
    first, last = metrics(later)[0], metrics(run, "val_loss")[-1]
    assert first["loss"] == pytest.approx(last["val_loss"], rel=1e-5)
    both = json.loads((exported(later, "--adapter") / "adapter_config.json").read_text())
    assert both["base_model_quantization"] == settings["base_model_quantization"]


@pytest.mark.parametrize(
    ("name", "layout", "more"),
    [
        ("qwen3_moe nf4", "tp=2", "--quantize nf4 --lora.targets experts"),
        integration("mxfp4", "ep=2", "--lora.targets attention"),
        integration("gpt_oss nf4", "fsdp=2", ""),
    ],
)
def test_a_later_stage_keeps_the_base_packed(on, base, tmp_path, name, layout, more):
    first = tune("lm", base(name)[0], tmp_path / "first", "--lora.rank 3 --precision fp64")
    model, data = copy.deepcopy(base(name)[1]), tmp_path / "chats.jsonl"
    merge(model, shoal.full_state_dict(open_run(first, "cpu")[1]))
    options = words("lm --init-from", first, "--data", data, "--val-data", data, more, TWO_STEPS)
    found = on(layout, second_step, words(options, "--out", tmp_path / "run"), layout)[0]
    loss, expected = by_transformers(model, found[1], families.write_chats(data, 4))
    assert found[0] == pytest.approx(loss, rel=1e-8) and f"{EXPERTS}.down_proj" in found[3]
    assert_tensors_equal(found[2], expected)
    if "--quantize" in more:
        assert "packed into nf4" in refusal(
            "train", options, "--quantize fp8 --out", tmp_path / "b"
        )


def test_weights_that_learn_are_not_packed(base, tmp_path):
    source, _ = base("qwen3_moe nf4")
    options = "--train layers.1.self_attn --optim.lr 0"
    run = tune("lm", source, tmp_path / "run", options, data="pairs")
    assert metrics(run)[0]["reward_margin"] == pytest.approx(0, abs=1e-6)
    before, after = (load_file(each / "model.safetensors") for each in (source[0], exported(run)))
    same = [before[key].equal(after[key]) for key in sorted(before) if "o_proj" in key]
    assert same == [False, True]


def without(ending):
    return lambda weights: weights.pop(min(key for key in weights if key.endswith(ending)))


def halved(ending):
    def change(weights):
        key = min(key for key in weights if key.endswith(ending))
        weights[key] = weights[key][: len(weights[key]) // 2].clone()

    return change


def declared(**config):
    return {"quantization_config": config}


@pytest.mark.parametrize(
    ("name", "change", "settings", "message"),
    [
        ("mxfp4", without("_scales"), {}, f"lacks {EXPERTS}.down_proj_scales"),
        ("mxfp4", halved("_scales"), {}, f"{EXPERTS}.down_proj_scales of shape [2, 32, 2]"),
        ("fp8", without("_scale_inv"), {}, f"lacks {EXPERTS}.0.down_proj.weight_scale_inv"),
        ("fp8", len, declared(quant_method="fp8"), "weight_scale_inv of shape [4, 1], and blocks"),
        (
            "nf4",
            without("q_proj.weight.absmax"),
            {},
            "lacks model.layers.0.self_attn.q_proj.weight.a",
        ),
        (
            "nf4",
            halved("q_proj.weight.absmax"),
            {},
            "q_proj.weight.absmax of shape [8], and blocks",
        ),
        ("nf4", halved("__nf4"), {}, "has a damaged model.layers.0"),
        ("nf4", len, declared(load_in_8bit=True), "quantized by bitsandbytes to int8"),
        ("fp8", len, declared(quant_method="gptq"), "save a copy in bf16"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(base, tmp_path, name, change, settings, message):
    source = rewrite(shutil.copytree(base(name)[0][0], tmp_path / "model"), change, **settings)
    families.write_chats(data := tmp_path / "chats.jsonl", 4)
    options = words("train lm --lora.rank 2 --batch 2 --data", data, "--out", tmp_path / "run")
    assert message in refusal(options, "--init-from", source)


def test_quantize_needs_frozen_weights_that_are_finite(base, tmp_path):
    source = shutil.copytree(base("qwen3_moe nf4")[0][0], tmp_path / "model")
    families.write_chats(data := tmp_path / "chats.jsonl", 4)
    options = words("train lm --quantize nf4 --batch 2 --init-from", source, "--data", data)
    assert "--lora.rank" in refusal(options, "--out", tmp_path / "run")
    key = "model.layers.1.self_attn.k_proj.weight"
    rewrite(source, lambda weights: weights[key][3].fill_(torch.nan))
    assert key in refusal(options, "--lora.rank 2 --out", tmp_path / "run")


@pytest.mark.integration
def test_a_plan_counts_packed_weights_and_suggests_them(tmp_path, capsys):
    sizes = open_models.TINY | {"hidden_size": 512, "moe_intermediate_size": 512}
    model = open_models.write_model("Qwen3-30B-A3B", tmp_path, **sizes | {"num_local_experts": 64})
    options = words("lm --init-from", model, "--lora.rank 1 --lora.targets attention --seq-len 16")
    options += words("--card h100 --data", open_models.write_text(tmp_path / "text.txt", 4000))
    in_bf16, in_nf4 = (plan(capsys, options, more)[0] for more in ("", "--quantize nf4"))
    spared = (in_bf16["memory_gib"]["weights"] - in_nf4["memory_gib"]["weights"]) * 2**30
    # A row of 512 takes 1,024 bytes in bf16, and 256 of codes and 12 of scales in NF4.
    assert spared == pytest.approx(64 * 3 * 512 * (1024 - 268), rel=0.01)
    with mock.patch("shoal.ops.triton.experts.SCRATCH_BYTES", 1 << 22):
        command("plan", options, "--memory", 0.7 * in_bf16["memory_gib"]["weights"])
    *_, advice, train = capsys.readouterr().out.splitlines()
    assert "With --quantize nf4 it fits on 1" in advice and "--quantize nf4" in train


@pytest.mark.parametrize(
    ("name", "layout", "more"),
    [
        integration("mxfp4", "ep=2", "--recompute experts"),
        integration("qwen3_moe nf4", "tp=2", ""),
    ],
)
def test_the_gpu_kernels_follow_fp64(interpreter, on, tmp_path, base, name, layout, more):
    source, *quantize = base(name)[0]
    # Every token takes every expert, so that no rounding changes its choice.
    source = rewrite(shutil.copytree(source, tmp_path / "model"), num_experts_per_tok=4)
    families.write_chats(data := tmp_path / "chats.jsonl", 4)
    options = words("lm --init-from", source, quantize, "--data", data, "--val-data", data)
    options += words("--device cpu --batch 4 --lora.rank 3 --steps 2 --out", tmp_path / "run")
    # With the usual eps, the first update would be only the signs of the gradients.
    options += words("--optim.eps 0.01 --optim.lr 0.05")
    expected = first_step(words(options, "--precision fp64"), disturbs=True)[1]
    half = words(options, more, "--precision fp16 --half-weights --loss-scale 64")
    assert_tensors_equal(on(layout, on_stand_in, half, layout, timeout=280)[0][1], expected, 0.03)


@pytest.mark.integration
def test_compiled_blocks_keep_no_decoded_weights(tmp_path):
    def traced(layers):
        sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": layers}
        model = open_models.write_model("Qwen3-30B-A3B", tmp_path, **open_models.TINY | sizes)
        options = "--quantize nf4 --lora.rank 1 --seq-len 16 --batch 1 --compile --data"
        return trace(words("lm --init-from", model, options, text))

    text = open_models.write_text(tmp_path / "text.txt", 4000)
    few, more = traced(2), traced(3)
    assert more.graphs == few.graphs and not more.breaks
    assert more.peak - few.peak < 2 * 3 * 512 * 512  # Half of a layer's two experts in bf16.


def bytes_held(arguments, layout):
    """Return the bytes of codes and scales that this process holds, and that all together do."""
    spec = specify_command(words(arguments, "--layout", layout), Place.from_environment())
    trainer = Trainer(spec, shoal.init(layout, device="cpu"))
    trainer.step(1)
    packed = [p for p in trainer.model.parameters() if p.dtype == torch.uint8]
    return sum(p.to_local().numel() for p in packed), sum(p.numel() for p in packed)


@pytest.mark.parametrize("name", integration_except(["mxfp4", "qwen3_moe nf4"], "mxfp4"))
def test_fsdp_shards_the_packed_bytes(on, base, tmp_path, name):
    families.write_chats(data := tmp_path / "chats.jsonl", 4)
    options = words("lm --init-from", base(name)[0], "--data", data, "--val-data", data)
    options += words("--batch 4 --lora.rank 1 --precision bf16 --out", tmp_path / "run")
    own, total = on(2, bytes_held, options, "fsdp=2")[0]
    assert own == total // 2
