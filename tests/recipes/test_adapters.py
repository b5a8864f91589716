"""Adapters go from peft to Shoal and back, with the same logits."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file

from shoal.nn.transformers import causal_lm_loss_of
from shoal.recipes import open_run
from tests import families
from tests.runs import refusal
from tests.tiers import integration, integration_except
from tests.tuning import exported, load, logits_of, publish_wrapper, tune

LORA = "--lora.rank 2"
STILL = "--optim.lr 0 --steps 1"
both_recipes = pytest.mark.parametrize("recipe", ["gpt", "lm"])


def publish(folder, family="qwen3_moe"):
    kinds = {"layer_types": ["full_attention"]} if family == "gpt_oss" else {}
    return families.publish(family, folder / "base", num_hidden_layers=1, **kinds)


def by_peft(model, folder, **settings):
    """Save an adapter that peft has made and that changes every output, and return its model."""
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=3, **settings))
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return tuned


def assert_same_logits(actual, expected):
    torch.testing.assert_close(
        logits_of(actual).float(), logits_of(expected).float(), rtol=0, atol=2e-5
    )


def assert_peft_loads(run, base):
    """The adapter names `base`, and on it gives the logits of the run's own model."""
    model = peft.AutoPeftModelForCausalLM.from_pretrained(exported(run, "--adapter", name="back"))
    assert model.peft_config["default"].base_model_name_or_path == str(base)
    recipe, own, _ = open_run(run, "cpu")
    if recipe.recipe_name == "gpt":
        wanted = own(torch.arange(7, 40)[None]).detach()
    else:
        with causal_lm_loss_of(own).as_published():
            wanted = logits_of(own)
    torch.testing.assert_close(logits_of(model), wanted, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("recipe", "family"),
    integration_except(
        [
            *(("lm", family) for family in ("qwen3_moe", "gpt_oss", "llama")),
            *(("gpt", family) for family in ("gpt2", "llama", "qwen3_moe")),
        ],
        ("lm", "qwen3_moe"),
        ("gpt", "llama"),
    ),
)
def test_all_stages_of_adapters_load_on_the_original_model(recipe, family, tmp_path):
    base = publish(tmp_path, family)
    first = tune(recipe, base, tmp_path / "first", "--lora.rank 3 --lora.alpha 1 --add-tokens <a>")
    options = LORA, "--lora.targets attention --add-tokens <b>"
    second = tune(recipe, first, tmp_path / "second", *options, data="pairs")
    assert_peft_loads(second, base)
    adapter = (tmp_path / "back").rename(tmp_path / "adapter")
    assert_peft_loads(tune(recipe, adapter, tmp_path / "third", LORA), base)


@pytest.mark.parametrize("recipe", [integration("gpt"), "lm"])
def test_a_stage_on_an_adapter_of_peft_loads_on_the_original_model(recipe, tmp_path):
    base, stacks = publish(tmp_path), ["mlp.experts.down_proj", "mlp.gate.weight"]
    settings = {"target_modules": ["q_proj", "lm_head"], "target_parameters": stacks}
    tuned = by_peft(load(base, torch.float32), tmp_path / "adapter", use_rslora=True, **settings)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_same_logits(
        load(exported(tune(recipe, tmp_path / "adapter", tmp_path / "still", STILL))), tuned
    )
    assert_peft_loads(tune(recipe, tmp_path / "adapter", tmp_path / "run", LORA), base)


@pytest.mark.parametrize(
    ("recipe", "family", "first", "second"),
    [
        ("lm", "llama", "", ""),
        integration("lm", "llama", f"{LORA} --train norm", ""),
        ("gpt", "llama", LORA, "--model.rope-base 50"),
        integration("gpt", "llama", LORA, "--model.experts 2"),
    ],
)
def test_an_adapter_brings_a_base_that_was_never_published(recipe, family, first, second, tmp_path):
    source = tune(recipe, publish(tmp_path, family), tmp_path / "first", first)
    assert_peft_loads(tune(recipe, source, tmp_path / "run", LORA, second), tmp_path / "back/base")


def test_an_adapter_names_the_runs_own_copy_of_a_base_that_was_replaced(tmp_path):
    run = tune("lm", base := publish(tmp_path), tmp_path / "run", LORA)
    shutil.rmtree(base)
    families.publish("qwen3_moe", base, num_hidden_layers=1, initializer_range=0.3)
    assert_peft_loads(run, run / "origin/model")


@both_recipes
@pytest.mark.parametrize(
    ("family", "home", "names"),
    [
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
        integration("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
    ],
)
def test_factors_for_each_expert_are_read_as_peft_does(recipe, family, home, names, tmp_path):
    base, factors = publish(tmp_path, family), {}
    width = 24 if family == "mixtral" else 16
    for name, (inputs, outputs) in zip(names, [(32, width), (32, width), (width, 32)], strict=True):
        for expert in range(4):
            key = f"base_model.model.model.layers.0.{home}.experts.{expert}.{name}"
            factors[f"{key}.lora_A.weight"] = 0.2 * torch.randn(3, inputs)
            factors[f"{key}.lora_B.weight"] = 0.2 * torch.randn(outputs, 3)
    settings = peft.LoraConfig(base_model_name_or_path=str(base), r=3, target_modules=list(names))
    settings.save_pretrained(adapter := tmp_path / "adapter")
    save_file(factors, adapter / "adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(load(base, torch.float32), adapter)
    assert not logits_of(theirs).allclose(logits_of(load(base, torch.float32)), atol=0.01)
    run = tune(recipe, adapter, tmp_path / "run", LORA, STILL)
    assert_same_logits(load(exported(run)), theirs)
    assert_peft_loads(run, base)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], integration(["q_proj", "qkv"])])
def test_an_adapter_on_a_multimodal_wrapper_is_read(targets, tmp_path):
    wrapper, stacks = publish_wrapper(base := tmp_path / "base"), ["mlp.experts.gate_up_proj"]
    tuned = by_peft(wrapper, tmp_path / "adapter", target_modules=targets, target_parameters=stacks)
    run = tune("lm", tmp_path / "adapter", tmp_path / "run", LORA, STILL)
    ours = type(wrapper).from_pretrained(exported(run)).state_dict()
    torch.testing.assert_close(ours, tuned.merge_and_unload().state_dict())
    assert_peft_loads(run, tmp_path / "back/base" if "qkv" in targets else base)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    by_peft(load(publish(folder)), folder / "adapter", target_modules=["q_proj"])
    return folder / "adapter"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("init_lora_weights", way) for way in ("pissa", "pissa_niter_4", "olora", "loftq")),
        *(("use_dora", True), ("bias", "all"), ("use_qalora", True), ("peft_type", "IA3")),
        ("of_a_later_release", {"scale": 2}),
    ],
)
def test_a_setting_that_is_not_known_to_be_harmless_is_refused(plain, field, value, tmp_path):
    settings = shutil.copytree(plain, tmp_path / "adapter") / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {field: value}))
    message = refusal("train lm --init-from", settings.parent, "--out", tmp_path / "run")
    assert f"is an adapter with {field} {value!r}" in message
