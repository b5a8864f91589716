"""Run folders that earlier releases wrote. They are never changed: a new format adds a folder."""

import json
import shutil
from pathlib import Path

import pytest

import shoal
from tests.runs import assert_same_curve, command, metrics

HERE = Path(__file__).parent
DATA = {"gpt": "text.txt", "ernie": "text.txt", "ctr": "clicks.csv", "fno": "fields.npz"}


@pytest.mark.parametrize("recipe", DATA)
def test_stored_run_resumes_with_the_metrics_that_it_had(recipe, tmp_path):
    """Each has the metrics of 4 steps, and the checkpoint of step 2."""
    stored = HERE / "version-1" / recipe
    run = shutil.copytree(stored, tmp_path / "run")
    command("train", recipe, "--data", HERE / "data" / DATA[recipe], "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    for key in ("loss", "grad_norm", "val_loss"):
        expected = [line[key] for line in metrics(stored, key)]
        assert [line[key] for line in metrics(run, key)] == pytest.approx(expected, rel=1e-4)


LAYOUTS = {
    "gpt": ("dp=1", "fsdp=2,ep=2", "tp=2,pp=2"),
    "ernie": ("dp=1", "dp=2,fsdp=2", "tp=2,pp=2"),
    "ctr": ("dp=1", "fsdp=2"),
    "fno": ("dp=1", "fsdp=2,tp=2", "dp=2,pp=2"),
}


@pytest.mark.parametrize(("recipe", "layout"), [(r, each) for r in LAYOUTS for each in LAYOUTS[r]])
def test_run_stored_from_a_split_layout_follows_its_curve_on_any(on, recipe, layout, tmp_path):
    """These ran in fp64."""
    stored = HERE / "version-1" / "split" / recipe
    run, data = shutil.copytree(stored, tmp_path / "run"), HERE / "data" / DATA[recipe]
    on(layout, command, "train", recipe, "--layout", layout, "--data", data, "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, stored)


def test_stored_click_export_scores_as_it_did():
    rows, scores = json.loads((HERE / "version-1" / "ctr-export" / "expected.json").read_text())
    predictor = shoal.ClickPredictor(HERE / "version-1" / "ctr-export")
    assert predictor.score(rows).tolist() == pytest.approx(scores, rel=1e-5)
