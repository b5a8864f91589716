"""A user's file subclasses a built-in recipe."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import shoal
from tests.closeness import assert_tensors_equal
from tests.recipes.test_tuning import chats_of, root, tuning  # noqa: F401
from tests.runs import TINY_GPT, assert_same_curve, command, metrics, weights, words
from tests.tuning import first_step, load

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_router.py"
MINE = """
import shoal, torch

class Plain(shoal.recipes.gpt.GPTRecipe):
    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.5)

    def scheduled_rate(self, step, steps):
        return self.config.optim.lr / (step + 1)

class Smoothing:
    def token_losses(self, logits, targets):
        return torch.nn.functional.cross_entropy(
            logits, targets, label_smoothing=0.3, reduction="none"
        )

class gpt(Smoothing, shoal.recipes.gpt.GPTRecipe): ...
class lm(Smoothing, shoal.recipes.lm.LMRecipe): ...
"""


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    (path := tmp_path_factory.mktemp("mine") / "mine.py").write_text(MINE)
    return path


def test_its_optimizer_keeps_its_own_peak_under_its_schedule(on, mine, text, tmp_path):
    options = words(f"{mine}:Plain", TINY_GPT, "--precision fp64 --optim.clip 0 --data", text)
    command("train gpt", options[1:], "--steps 1 --optim.lr 0 --out", tmp_path / "start")
    grads = first_step(words(options, "--out", tmp_path / "none"))[1]
    on(2, command, "train", options, "--steps 1 --layout fsdp=2 --out", tmp_path / "run")
    expected = {name: x - 0.5 / 2 * grads[name] for name, x in weights(tmp_path / "start").items()}
    assert_tensors_equal(weights(tmp_path / "run"), expected)


@pytest.mark.parametrize("recipe", ["gpt", "lm"])
def test_its_loss_of_each_token_is_taken_on_any_layout(on, mine, root, recipe, tmp_path):  # noqa: F811
    options = words(tuning(root, f"{mine}:{recipe}"), "--batch 8 --out", tmp_path)
    (line, grads), batch = first_step(options), chats_of(root)
    logits = load(root / "model")(batch["input_ids"]).logits[:, :-1].flatten(0, 1)
    expected = F.cross_entropy(logits, batch["labels"][:, 1:].flatten(), label_smoothing=0.3)
    assert line["loss"] == pytest.approx(float(expected.detach()), rel=1e-6)
    assert_tensors_equal(on(4, first_step, options, "tp=2,cp=2")[0][1], grads)


def test_the_examples_router_trains_alike_resumes_and_exports(on, text, tmp_path):
    options = words(f"train {EXAMPLE}:Cosine", TINY_GPT, "--steps 3 --precision fp64 --data", text)
    command(options, "--out", one := tmp_path / "one")
    for stop, layout in enumerate(("ep=2,cp=2", "fsdp=2,tp=2", "pp=2"), 1):
        on(layout, command, options, f"--layout {layout} --stop-at {stop} --out", tmp_path / "run")
    assert_same_curve(tmp_path / "run", one)
    lines, expected = metrics(tmp_path / "run"), metrics(one)
    for key in ("router_scale", "aux_loss"):
        assert [line[key] for line in lines] == pytest.approx([line[key] for line in expected])
    assert lines[-1]["tokens_per_expert"] == expected[-1]["tokens_per_expert"]
    assert lines[0]["router_scale"] == pytest.approx(torch.e**2, rel=0.01)
    assert lines[0]["router_scale"] != lines[-1]["router_scale"]
    command("export", one, "--out", out := tmp_path / "out")
    assert "blocks.0.mlp.router.own.log_scale" in load_file(out / "model.safetensors")
    assert not (out / "config.json").exists()  # transformers would route in another way.
    assert len(EXAMPLE.read_text().splitlines()) < 50


class First(shoal.Router):
    def choose(self, scores, real):
        weights = scores[..., :1].sigmoid()
        return torch.zeros_like(weights, dtype=torch.int64), weights, weights.mean((1, 2))


def test_a_layer_takes_a_routers_choices_loss_and_load():
    layer, x = shoal.MoE(4, 6, 3, 1, router=First()), torch.randn(2, 5, 4)
    experts, gates = layer.experts, (x @ layer.router.weight[0]).sigmoid()
    inner = F.silu(x @ experts.gate[0].T) * (x @ experts.up[0].T)
    torch.testing.assert_close(layer(x), inner @ experts.down[0].T * gates[..., None])
    torch.testing.assert_close(shoal.aux_loss(layer), gates.mean())
    assert shoal.expert_load(layer)[""].tokens_per_expert == [10, 0, 0]
    with pytest.raises(shoal.ShoalError, match=r"First\.choose gave shapes"):
        shoal.MoE(4, 6, 3, 2, router=First())(x)
