"""Complex values on DTensors and in split models, against one process."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import shoal
from tests.closeness import assert_tensors_equal
from tests.distributed.operations import OPERATIONS, PLACEMENTS, check
from tests.parallel.test_data_parallel import own
from tests.parallel.test_splits import compare_and_update
from tests.runs import assert_same_curve, command, metrics, shell, weights
from tests.tiers import integration_except

EXPRESSIONS = [expression for group in OPERATIONS.values() for expression in group]


@pytest.mark.parametrize(
    "expression", integration_except(EXPRESSIONS, *(group[0] for group in OPERATIONS.values()))
)
def test_operation_matches_one_process_under_every_placement(on, expression):
    for placement in PLACEMENTS:
        on(4, check, expression, placement)


def test_the_manual_carries_the_table():
    manual = (Path(__file__).parents[2] / "docs" / "complex.md").read_text(encoding="utf-8")
    assert [each for each in [*EXPRESSIONS, *PLACEMENTS] if each not in manual] == []


def write_without_autograd():
    mesh, expected = shoal.init("tp=2"), torch.zeros(5, 2)
    expected[:3], expected[4] = 1, 2
    with torch.no_grad():
        x = shoal.shard(torch.zeros(5, 2), mesh, tp=Shard(0))
        x[:3].add_(1)
        x.split(2)[2].fill_(2)
        torch.testing.assert_close(x.full_tensor(), expected)
    with torch.inference_mode():
        x = shoal.shard(torch.zeros(5, 2), mesh, tp=Shard(0))
        x[:3], x[4] = 1, 2
        torch.testing.assert_close(x.full_tensor(), expected)
        with pytest.raises(shoal.ShoalError, match="in inference mode, a slice"):
            x[:3].add_(1)


def test_a_write_without_autograd_works_or_raises(on):
    on(2, write_without_autograd)


class Turn(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(5, 7, dtype=torch.complex128)
        self.down = nn.Linear(7, 5, dtype=torch.complex128)
        self.gain = nn.Parameter(torch.randn(5, dtype=torch.float64))
        self.register_buffer("phase", torch.randn(5, dtype=torch.complex128).sgn())

    def forward(self, z):
        hidden = self.up(z * self.phase)
        return (z + self.down(hidden.conj() * hidden.abs().tanh()) * self.gain).conj()


class Mixed(nn.Module):
    """Real and complex parameters, and lazily conjugated activations between its stages."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(8, 8, dtype=torch.float64)
        self.blocks = nn.ModuleList(Turn() for _ in range(3))

    def forward(self, x):
        z = torch.fft.rfft(self.first(x))
        for block in self.blocks:
            z = block(z)
        return z


PLAN = {"blocks.*.up": shoal.Columns(), "blocks.*.down": shoal.Rows(), "blocks.*": shoal.Stage()}


def error(output, targets):
    return (output - targets).abs().square().mean()


def follows_one_process(layout, folder):
    mesh, alone = shoal.init(layout), Mixed()
    data = torch.randn(7, 8, dtype=torch.float64), torch.randn(7, 5, dtype=torch.complex128)
    model = shoal.distribute(Mixed(mesh.rank), mesh, PLAN)
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01) for each in (alone, model)]
    for step in range(3):
        (expected := error(alone(data[0]), data[1])).backward()
        losses = shoal.forward_backward(model, own(data, mesh), error)
        compare_and_update(model, alone, losses, expected, optimizers, rel=1e-10)
        if step == 1:
            shoal.save(folder, model=model, optimizer=optimizers[1])
            mesh = shoal.init(f"{'tp' if 'fsdp' in layout else 'fsdp'}=2,pp={mesh.size // 2}")
            model = shoal.distribute(Mixed(7), mesh, PLAN)
            optimizers[1] = torch.optim.AdamW(model.parameters(), 0.01)
            shoal.load(folder, model=model, optimizer=optimizers[1])
    assert_tensors_equal(shoal.full_state_dict(model), alone.state_dict())


@pytest.mark.parametrize("layout", ["dp=2", "fsdp=2", "tp=2", "pp=2", "fsdp=2,tp=2", "dp=2,pp=2"])
def test_complex_model_trains_and_resumes_as_in_one_process(on, tmp_path, layout):
    on(layout, follows_one_process, layout, tmp_path / "saved")


class Fit(shoal.Recipe):
    def samples(self, paths):
        draws = torch.Generator().manual_seed(0)
        x = torch.randn(64, 8, generator=draws, dtype=torch.float64)
        return x, torch.fft.rfft(x)

    def build_model(self):
        return Mixed()

    def plan(self):
        return PLAN

    def loss(self, output, targets):
        return error(output, targets)


FIT = f"{__file__}:Fit"


@pytest.mark.slow
def test_verify_passes_a_complex_recipe(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))  # This file imports tests.
    done = shell("shoal verify", [FIT], "--layout fsdp=2 --steps 2")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_users_complex_recipe_is_the_same_on_a_pipeline(on, tmp_path):
    for layout in ("dp=1", "pp=2"):
        options = f"--steps 3 --precision fp64 --layout {layout} --out"
        on(layout, command, "train", [FIT], options, tmp_path / layout)
    assert_same_curve(tmp_path / "pp=2", tmp_path / "dp=1")
    assert weights(tmp_path / "pp=2")["blocks.0.phase"].dtype == torch.complex128
    assert len(metrics(tmp_path / "pp=2")) == 3
