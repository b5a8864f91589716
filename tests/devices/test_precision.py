"""The precision policy: its defaults, passes in half precision, and masters in fp32."""

import copy
import json
from unittest import mock

import pytest
import torch
from stand_in import standing_in
from torch import nn

import shoal
from shoal.cli.train import specify_command
from shoal.parallel import Options, Precision, place, round_weights
from shoal.planning.stand_ins import StandIn
from tests.recipes.test_ernie import TINY_ERNIE
from tests.runs import (
    TINY_GPT,
    assert_identical,
    assert_same_curve,
    command,
    refusal,
    weights,
    words,
)
from tests.tiers import integration


def test_passes_are_those_of_a_model_in_bf16_and_small_updates_still_add_up():
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.RMSNorm(8))
    nn.init.normal_(model[1].weight)
    reference, ids = copy.deepcopy(model).bfloat16(), torch.arange(9)
    options = Options(precision=Precision(torch.bfloat16, half_weights=True))
    place(model, shoal.init(device="cpu", dtensor_rules=False), None, None, options)

    def assert_same_passes():
        round_weights(model)
        with torch.autocast("cpu", torch.bfloat16):
            out = model(ids)
        torch.testing.assert_close(out, expected := reference(ids), rtol=0, atol=0)
        actual = torch.autograd.grad(out[0].sum(), [*model.parameters()])
        wanted = torch.autograd.grad(expected[0].sum(), [*reference.parameters()])
        torch.testing.assert_close(actual, [grad.float() for grad in wanted], rtol=0, atol=0)

    assert_same_passes()
    with torch.no_grad():
        for _ in range(128):
            model[3].weight += 2.0**-12
        reference[3].weight += 2.0**-5
    assert_same_passes()


@pytest.fixture(scope="module")
def options(text):
    gpt = words("gpt", TINY_GPT, "--model.style gpt2")
    recipes = {"gpt": gpt, "ernie": words("ernie", TINY_ERNIE)}
    return lambda name: words("train", recipes[name], "--steps 4 --device cpu --data", text)


@pytest.mark.parametrize(
    ("recipe", "layout", "precision"),
    [
        ("gpt", "fsdp=2,ep=2", "bf16"),
        integration("gpt", "pp=2", "fp16"),
        integration("ernie", "tp=2", "bf16"),
    ],
)
def test_split_run_follows_fp32_and_resumes_exactly(
    on, options, tmp_path, recipe, layout, precision
):
    half = f"--precision {precision} --half-weights --loss-scale 256 --layout {layout} --out"
    command(options(recipe), "--out", tmp_path / "full")
    on(layout, command, options(recipe), half, tmp_path / "half")
    for stop in (2, 4):
        on(layout, command, options(recipe), half, tmp_path / "resumed", f"--stop-at {stop}")
    assert_same_curve(tmp_path / "half", tmp_path / "full", 0.03)
    assert_identical(tmp_path / "resumed", tmp_path / "half")
    assert {w.dtype for w in weights(tmp_path / "half").values()} == {torch.float32}
    command("generate", tmp_path / "half", "--max-tokens 2 --prompt [MASK]")


def test_full_precision_is_refused(tmp_path):
    message = refusal("train gpt --half-weights --precision fp32 --out", tmp_path)
    assert "add --precision bf16" in message


def settled(*parts):
    config = specify_command(words(*parts), None).config
    return config.precision, config.half_weights


def test_a_gpu_gets_bf16_and_the_cpu_fp32(options, tmp_path):
    gpt = words(options("gpt")[1:], "--out", tmp_path)
    assert settled(gpt) == ("fp32", False)
    assert settled(gpt, "--precision bf16") == ("bf16", False)
    with standing_in():
        assert settled(gpt) == settled(options("ernie")[1:], "--out", tmp_path) == ("bf16", True)
        assert settled(gpt, "--precision fp32") == ("fp32", False)
        assert settled(gpt, "--half-weights False") == ("bf16", False)
        assert settled(gpt, "--deny-ops linear") == ("bf16", False)
        assert settled("fno --device cpu --out", tmp_path) == ("fp32", False)
        with mock.patch.object(StandIn, "precisions", lambda _: ("fp32", "fp16")):
            assert settled(gpt) == ("fp32", False)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_stored_run_keeps_its_precision_on_a_gpu(options, tmp_path, precision):
    gpt = words(options("gpt")[1:], "--out", tmp_path)
    command("train", gpt, "--stop-at 1 --precision", precision)
    stored = tmp_path / "config.toml"
    for text in (stored.read_text(), stored.read_text().replace("half_weights = false\n", "")):
        stored.write_text(text)
        with standing_in():
            assert settled(gpt) == settled(gpt, "--precision auto") == (precision, False)
    assert "half_weights" not in text


def test_a_plan_takes_the_precision_of_its_card(options, capsys):
    def plan(*more):
        command("plan", options("gpt")[1:], "--card", *more)
        return capsys.readouterr().out

    assert "TFLOP/s in bf16" in plan("h100 --gpus 1")
    usual, wide, narrow = (
        json.loads(plan("cpu --json --layout fsdp=2 --precision", each))[0]["peak_gib"]
        for each in ("auto", "fp32", "bf16")
    )
    assert usual == wide != narrow
