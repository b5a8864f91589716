"""--half-weights: passes in half precision, and masters in fp32."""

import copy

import pytest
import torch
from torch import nn

import shoal
from shoal.parallel import HalfWeights, Options, place, renew_halves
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


def test_passes_are_those_of_a_model_in_bf16_and_small_updates_still_add_up():
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.RMSNorm(8))
    nn.init.normal_(model[1].weight)
    reference, ids = copy.deepcopy(model).bfloat16(), torch.arange(9)
    options = Options(halves=HalfWeights(torch.bfloat16))
    place(model, shoal.init(device="cpu", dtensor_rules=False), None, None, options)

    def assert_same_passes():
        renew_halves(model)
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
    [("gpt", "fsdp=2,ep=2", "bf16"), ("gpt", "pp=2", "fp16"), ("ernie", "tp=2", "bf16")],
)
@pytest.mark.sampled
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
    assert "add --precision bf16" in refusal("train gpt --half-weights --out", tmp_path)
