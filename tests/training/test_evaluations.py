"""When a run is evaluated, what it says of that, and that evaluating changes nothing."""

import json

import pytest
import torch

from shoal.training import RunFolder, Trainer
from tests.clicks import SMALL, plain_log, saved
from tests.events import TINY, events_of
from tests.runs import TINY_GPT, command, metrics, weights, words
from tests.tiers import integration

NOISY = """
import torch
import shoal

class Noisy(torch.nn.Linear):
    def forward(self, x):
        noise = torch.rand_like(x)
        return super().forward(x + noise) * (1 if self.training or self.seen else OVERFLOW)

class Mine(shoal.Recipe):
    def samples(self, paths):
        x = torch.linspace(0, 1, 400).view(100, 4)
        return x, x.sum(1, keepdim=True)

    def build_model(self):
        model = Noisy(4, 1)
        model.seen, model.bias.requires_grad = False, False
        return model

    def begin_step(self, model, step, steps):
        model.seen = True

    def loss(self, output, targets):
        return (output - targets).square().mean()
"""


def own_recipe(folder, overflow="1"):
    (folder / "mine.py").write_text(NOISY.replace("OVERFLOW", overflow))
    return [f"{folder / 'mine.py'}:Mine"]


def steps_of(run):
    return [line["step"] for line in metrics(run, "val_loss")]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ("--steps 3", [0, 3]),
        ("--steps 12", [0, 5, 10, 12]),
        ("--steps 30", [0, 8, 16, 24, 30]),
        ("--steps 12 --eval-every 0", [0, 12]),
    ],
)
def test_a_short_run_is_evaluated_at_its_start_and_several_times(options, steps, tmp_path):
    for stop in ("--stop-at 2", ""):
        command("train", own_recipe(tmp_path), options, stop, "--out", tmp_path / "run")
    assert steps_of(tmp_path / "run") == steps


def test_step_0_has_the_loss_of_the_base(text, tmp_path, capsys, caplog):
    command("train gpt", TINY_GPT, "--steps 1 --data", text, "--out", base := tmp_path / "base")
    capsys.readouterr()
    command("eval", base)
    expected = json.loads(capsys.readouterr().out)["val_loss"]
    options = "--batch 8 --steps 2 --optim.lr 5 --keep-best --eval-every 1 --data"
    with caplog.at_level("INFO", "shoal"):
        command("train gpt --init-from", base, options, text, "--out", run := tmp_path / "run")
    first, *later = metrics(run, "val_loss")
    assert (first["step"], first["val_loss"]) == (0, pytest.approx(expected))
    assert f"Base: {base}; data: {text}" in caplog.text
    # Training has made it worse, and yet the best is a model that the run has.
    assert RunFolder(run).best_step() == min(later, key=lambda line: line["val_loss"])["step"]
    assert f"val_loss was {expected:.4f} at step 0" in caplog.text
    assert "training has not improved it" in caplog.text


def test_an_untrained_model_that_overflows_still_trains(tmp_path, caplog):
    with caplog.at_level("INFO", "shoal"):
        command("train", own_recipe(tmp_path, "torch.inf"), "--steps 1 --out", tmp_path / "run")
    first, last = metrics(tmp_path / "run", "val_loss")
    assert first == {"step": 0, "val_loss": None} and last["val_loss"] > 0
    assert "5 parameters, 4 trained" in caplog.text


def train_unevaluated(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "validate", lambda self, step: {"step": step})
        command(*arguments)


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        ("own", "dp=1"),
        ("gpt", "dp=1"),
        integration("ctr", "dp=1"),
        integration("rec", "dp=1"),
        *(integration("gpt", f"{axis}=2") for axis in ("fsdp", "ep", "pp", "tp")),
    ],
)
def test_evaluations_change_nothing(recipe, layout, on, text, tmp_path):
    clicks, events = (
        saved(plain_log(400), tmp_path / "a.csv"),
        saved(events_of(), tmp_path / "b.csv"),
    )
    options = {
        "own": own_recipe(tmp_path),
        "gpt": words("gpt", TINY_GPT, "--model.dropout 0.1 --data", text),
        "ctr": words("ctr", SMALL, "--table.admit-count 2 --data", clicks),
        "rec": words("rec", TINY, "--no-keep-best --patience 0 --data", events),
    }[recipe]
    train = words("train", options, f"--steps 3 --eval-every 1 --layout {layout} --out")
    on(layout, command, train, tmp_path / "with")
    on(layout, train_unevaluated, train, tmp_path / "without")
    assert (steps_of(tmp_path / "with"), steps_of(tmp_path / "without")) == ([0, 1, 2, 3], [])
    for key in ("loss", "grad_norm", "table_rows", "tokens_per_expert"):
        ours, plain = ([x[key] for x in metrics(tmp_path / n, key)] for n in ("with", "without"))
        assert ours == plain
    torch.testing.assert_close(
        weights(tmp_path / "with"), weights(tmp_path / "without"), rtol=0, atol=0
    )


@pytest.mark.integration
@pytest.mark.parametrize("keeping", ["--keep-best", "--patience 2"])
def test_a_tables_test_metrics_are_those_of_the_kept_model(keeping, tmp_path, capsys):
    data, held = (saved(plain_log(300, n), tmp_path / f"{n}.csv") for n in (0, 1))
    options = "--steps 40 --eval-every 2 --optim.lr 0.05 --data", data, "--val-data", held
    command("train ctr", SMALL, keeping, *options, "--test-data", held, "--out", tmp_path / "run")
    capsys.readouterr()
    command("eval", tmp_path / "run")
    kept, (tested,) = json.loads(capsys.readouterr().out), metrics(tmp_path / "run", "test_loss")
    assert RunFolder(tmp_path / "run").best_step() < tested["step"]
    assert (tested["step"] == 40) == (keeping == "--keep-best")
    assert tested["test_loss"] == pytest.approx(kept["val_loss"])
