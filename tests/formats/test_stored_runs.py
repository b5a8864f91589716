"""Run folders that earlier releases wrote. They are never changed: a new format adds a folder."""

import json
import shutil
from pathlib import Path

import pytest

import shoal
from shoal.checkpoint._manifest import VERSION
from tests.runs import command, metrics

HERE = Path(__file__).parent
DATA = {"gpt": "text.txt", "ernie": "text.txt", "ctr": "clicks.csv", "fno": "fields.npz"}


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("recipe", DATA)
def test_stored_run_resumes_with_the_metrics_that_it_had(recipe, version, tmp_path):
    """Each has the metrics of 4 steps, and the checkpoint of step 2."""
    stored = HERE / f"version-{version}" / recipe
    run = shutil.copytree(stored, tmp_path / "run")
    command("train", recipe, "--data", HERE / "data" / DATA[recipe], "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    for key in ("loss", "grad_norm", "val_loss"):
        expected = [line[key] for line in metrics(stored, key)]
        assert [line[key] for line in metrics(run, key)] == pytest.approx(expected, rel=1e-4)


def test_stored_click_export_scores_as_it_did():
    rows, scores = json.loads((HERE / "version-1" / "ctr-export" / "expected.json").read_text())
    predictor = shoal.ClickPredictor(HERE / "version-1" / "ctr-export")
    assert predictor.score(rows).tolist() == pytest.approx(scores, rel=1e-5)
