"""Muon against its formula in NumPy and against torch's, and then on every layout."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import shoal
from shoal.optim import muon
from tests.closeness import assert_tensors_equal
from tests.recipes.test_tuning import root, tuning  # noqa: F401
from tests.runs import TINY_GPT, assert_same_curve, command, weights, words
from tests.tiers import integration, slow


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.wide, self.tall = (
            nn.Embedding(9, 6),
            nn.Linear(6, 10),
            nn.Linear(10, 6),
        )
        self.moe = shoal.MoE(6, 5, 4, activation="gelu")

    def forward(self, tokens):
        return self.moe(self.tall(self.wide(self.embedding(tokens)).tanh())).square().sum()


def by_singular_values(matrix):
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_each_matrix_follows_the_formula_and_the_rest_adamw():
    model, tokens = Model().double(), torch.randint(9, (8, 7))
    expected, optimizer = copy.deepcopy(model), shoal.optim.Muon(model, lr=0.01)
    named, momenta = dict(expected.named_parameters()), {}
    biases = [named.pop(name) for name in list(named) if name.endswith("bias")]
    groups = [{"params": [named.pop("embedding.weight")]}, {"params": biases, "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, 0.01, (0.9, 0.95), weight_decay=0.1)
    for _ in range(3):
        for each in (model, expected):
            each.zero_grad()
            each(tokens).backward()
        optimizer.step()
        adamw.step()
        for name, weight in named.items():
            grad = weight.grad.numpy().reshape(-1, *weight.shape[-2:])
            momenta[name] = 0.95 * momenta.get(name, 0) + grad
            update = np.stack([by_singular_values(x) for x in grad + 0.95 * momenta[name]])
            size = 0.2 * max(weight.shape[-2:]) ** 0.5
            weight.data -= 0.01 * (0.1 * weight + size * torch.tensor(update).view(weight.shape))
    assert_tensors_equal(model.state_dict(), expected.state_dict())


def test_an_update_is_torchs_up_to_its_rounding():
    ours = nn.Linear(48, 32, bias=False)
    theirs, before = copy.deepcopy(ours), ours.weight.detach().clone()
    ours.weight.grad = theirs.weight.grad = torch.randn(32, 48)
    shoal.optim.Muon(ours, lr=0.01).step()
    torch.optim.Muon(theirs.parameters(), 0.01, adjust_lr_fn="match_rms_adamw").step()
    assert (ours.weight - theirs.weight).norm() < 0.05 * (theirs.weight - before).norm()


def matrices_done(layout):
    model, done = shoal.distribute(Model(), shoal.init(layout, device="cpu")), []
    optimizer = shoal.optim.Muon(model)
    model(torch.randint(9, (2, 7))).backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muon, "orthogonalized", lambda x: done.append(len(x)) or x)
        optimizer.step()
    return sum(done)


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2,ep=2"])
def test_ranks_share_out_the_matrices(on, layout):
    done = on(layout, matrices_done, layout)
    assert sum(done) == 3 + 2 * 4
    assert min(done) >= 8 // len(done)


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    options = "--optim.name muon --optim.lr 0.02 --model.expert-hidden 23 --model.shared-experts 1"
    arguments = words("train gpt", TINY_GPT, options, "--steps 4 --val-limit 4 --precision fp64")
    command(arguments, "--data", text, "--out", out := tmp_path_factory.mktemp("muon"))
    return words(arguments, "--data", text), out


@pytest.mark.parametrize(
    "layout",
    [
        "fsdp=2,tp=2",
        "pp=2,ep=2",
        "fsdp=3 --offload optimizer",
        slow("dp=2,cp=2"),
        slow("fsdp=2,ep=2,cp=2"),
        slow("dp=2,tp=2,pp=2"),
    ],
)
def test_a_layout_follows_one_process(on, run, layout, tmp_path):
    on(layout.split()[0], command, run[0], "--layout", layout, "--out", tmp_path)
    assert_same_curve(tmp_path, run[1])
    assert_tensors_equal(weights(tmp_path), weights(run[1]))


def test_a_run_resumes_on_any_layout(on, run, tmp_path):
    for stop, layout in enumerate(("tp=2,ep=2", "pp=2", "fsdp=2", "dp=1"), 1):
        on(layout, command, run[0], f"--layout {layout} --stop-at {stop} --out", tmp_path)
    assert_same_curve(tmp_path, run[1])


@pytest.mark.parametrize("recipe", ["lm", integration("lm --lora.rank 2"), integration("ernie")])
def test_other_recipes_take_it(on, recipe, root, text, tmp_path):  # noqa: F811
    ernie = "ernie --model.hidden 16 --model.layers 2 --model.heads 2 --seq-len 16 --vocab-size 200"
    own = words(ernie, "--data", text) if recipe == "ernie" else tuning(root, recipe)
    options = words("train", own, "--optim.name muon --steps 3 --batch 4 --precision fp64 --out")
    command(options, tmp_path / "one")
    on(4, command, options, tmp_path / "split", "--layout fsdp=2,tp=2")
    assert_same_curve(tmp_path / "split", tmp_path / "one")
