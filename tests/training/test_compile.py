"""--compile through torch's real compiler, against the same run without it."""

from unittest import mock

import pytest
from stand_in import standing_in

from tests.recipes.test_ernie import TINY_ERNIE
from tests.runs import TINY_GPT, assert_same_curve, command, metrics, words

RECIPES = {"gpt": TINY_GPT, "ernie": TINY_ERNIE}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "model", "layout", "extra"),
    [
        ("gpt", "--model.gate gshard", "ep=2", "--micro-batch 3"),
        ("gpt", "--model.gate sigmoid --model.shared-experts 1", "fsdp=2,ep=2", "--recompute"),
        ("gpt", "--model.gate switch --model.style gpt2", "tp=2,pp=2", "--recompute experts"),
        ("ernie", "", "tp=2", ""),
    ],
)
def test_compiled_run_follows_the_plain_one(on, text, tmp_path, recipe, model, layout, extra):
    options = words("train", recipe, RECIPES[recipe], model, "--steps 3 --precision fp64")
    options += words("--val-limit 8 --device cpu --data", text, "--out")
    command(options, tmp_path / "plain")
    on(layout, command, options, tmp_path / "a", "--compile --layout", layout, extra, timeout=280)
    assert_same_curve(tmp_path / "a", tmp_path / "plain")
    loads = [metrics(tmp_path / run)[-1].get("tokens_per_expert") for run in ("a", "plain")]
    assert loads[0] == loads[1]


def on_stand_in(*parts):
    with standing_in(), mock.patch("shoal.ops.backends._is_sound", return_value=True):
        command(*parts)


@pytest.mark.parametrize("extra", ["", pytest.param("--compile", marks=pytest.mark.slow)])
def test_triton_kernels_on_ep_follow_the_cpu(interpreter, on, text, tmp_path, extra):
    options = words("train gpt", TINY_GPT, "--model.layers 1 --steps 2 --val-limit 2 --device cpu")
    options += words("--data", text, "--out")
    half = f"--layout ep=2 --precision fp16 --loss-scale 256 {extra}"
    on(2, on_stand_in, options, tmp_path / "half", half, timeout=280)
    command(options, tmp_path / "full")
    assert_same_curve(tmp_path / "half", tmp_path / "full", 0.01)
