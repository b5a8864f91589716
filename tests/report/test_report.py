import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy.stats import entropy
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from shoal.nn.moe import routing_metrics
from shoal.recipes.ctr.metrics import curves
from shoal.report.charts import Line, duration, line_chart
from shoal.report.history import History
from shoal.training.run_folder import RunFolder
from shoal.training.trainer import Trainer
from tests.runs import TINY_GPT, command, metrics, refusal, weights

NAME = "<img src=x onerror=alert(1)> & \"é'"
EVERY_RUN = ["Loss", "Gradient norm", "Throughput", "Share of peak", "Where a step's time goes"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"

    def assert_inert(self):
        for tag, attributes in self.tags:
            assert tag not in ("script", "link", "a") and "onerror" not in attributes
            assert attributes.get("src", "data:").startswith("data:")


@pytest.fixture(scope="module")
def runs(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    data = shutil.copy(text, folder / f"{NAME}.txt")
    options = TINY_GPT, "--steps 6 --eval-every 3 --checkpoint-every 2 --data", data
    command("train gpt", *options, "--profile --out", folder / NAME)
    command("train gpt", *options, "--optim.lr 0.01 --out", folder / "other")
    return folder / NAME, folder / "other"


@pytest.mark.parametrize(
    ("recipe", "titles"),
    [
        ("ctr --batch 64", ["Table rows", "ROC curve", "Calibration", "Validation: auc"]),
        ("fno --preset tiny --grid 16", ["Prediction beside truth, sample 3"]),
        ("fno --preset tiny --grid 9 --problem darcy", ["Prediction beside truth", "error"]),
    ],
)
def test_report_has_the_recipes_charts(recipe, titles, tmp_path):
    command("train", recipe, "--steps 2 --eval-every 1 --out", tmp_path)
    written = (tmp_path / "report.html").read_text()
    assert [title for title in EVERY_RUN + titles if title not in Page(written).text] == []
    command("report", tmp_path)
    assert (tmp_path / "report.html").read_text() == written


def test_names_stay_text_in_a_report_and_a_comparison(runs, tmp_path):
    command("report", *runs, "--out", tmp_path / "both.html")
    alone, both = (
        Page(path.read_text()) for path in (runs[0] / "report.html", tmp_path / "both.html")
    )
    for page in (alone, both):
        page.assert_inert()
        assert NAME in page.text and "Expert load by layer" in page.text
    differing = both.text.split("Options that differ")[1]
    assert "optim.lr\n0.002\n0.01" in differing and "batch" not in differing
    assert "is not a run folder" in refusal("report", tmp_path)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_browser_shows_the_name_as_text(runs, tmp_path):
    flags = "--headless --disable-gpu --disable-background-networking --disable-component-update"
    words = [*flags.split(), *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={tmp_path}"]
    words += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--dump-dom",
        (runs[0] / "report.html").as_uri(),
    ]
    page = Page(
        subprocess.run(["chromium", *words], capture_output=True, text=True, timeout=100).stdout
    )
    page.assert_inert()
    assert NAME in page.text


def test_report_is_there_and_reloads_itself_during_a_run(text, tmp_path, monkeypatch):
    seen, validate = [], Trainer.validate

    def looking(self, step):
        seen.append((tmp_path / "report.html").read_text())
        return validate(self, step)

    monkeypatch.setattr(Trainer, "validate", looking)
    command("train gpt", TINY_GPT, "--steps 2 --data", text, "--out", tmp_path)
    assert '"refresh"' in seen[0] and '"refresh"' not in (tmp_path / "report.html").read_text()


def test_tensorboard_reads_each_step_once_after_a_resume(runs, tmp_path):
    run = shutil.copytree(runs[1], tmp_path / "run")
    shutil.rmtree(RunFolder(run).checkpoint(6))
    command("train gpt --out", run)
    files = sorted((run / "tensorboard").iterdir())
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    for tag in ("loss", "val_loss"):
        found = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]
        assert found == [(line["step"], np.float32(line[tag])) for line in metrics(run, tag)]


def test_profile_holds_three_steps(runs):
    events = json.loads((runs[0] / "profile" / "rank-00000.json").read_text())["traceEvents"]
    assert sorted(e["name"] for e in events if e["name"].startswith("step ")) == [
        f"step {n}" for n in (3, 4, 5)
    ]


def test_long_history_keeps_exact_means_in_few_spans():
    history = History()
    for step in range(1, 4001):
        history.add({"step": step, "step_seconds": 0.5, "loss": 3 * step, "grad_norm": None})
    assert history.means("loss") == [(8 * n + 4.5, 3 * (8 * n + 4.5)) for n in range(500)]
    assert (history.total("step_seconds"), history.means("grad_norm")) == (2000, [])


@pytest.mark.parametrize(
    "values", [[0, 0], [5, 5], [-3, -3], [1e-30, 1e30], [-1, 1e-9], [0.3, 0.1 + 0.2]]
)
def test_any_values_fall_inside_the_chart(values):
    tags = Page(line_chart([Line("", list(enumerate(values)))], log=True)).tags
    points = next(attributes["points"] for tag, attributes in tags if tag == "polyline")
    assert all(10 <= float(point.split(",")[1]) <= 212 for point in points.split())


@pytest.mark.parametrize("values", [[0, 0.00025], [-1.25e-7, -1.2e-7], [1.0001, 1.0013], [0, 3]])
def test_axis_labels_differ_and_fit_in_the_chart(values):
    chart = line_chart([Line("", [(0, values[0]), (1_250_000, values[1])])])
    labels = re.findall(r'<text class="y" x="([^"]+)"[^>]*>([^<]+)', chart)
    assert len({text for _, text in labels}) == len(labels) > 2
    digit = 13 * 0.64  # Of DejaVu Sans, a wide font.
    assert all(float(end) >= digit * len(text) for end, text in labels)
    middle, text = re.findall(r'<text x="([^"]+)"[^>]*>([^<]+)', chart)[-1]
    assert float(middle) + digit * len(text) / 2 <= 480


def test_a_steps_time_has_a_unit_that_suits_it():
    assert list(map(duration, (0.0123, 134.5, 900, 7200))) == [
        "12.3 ms",
        "134.5 s",
        "15 min",
        "2 h",
    ]


def test_report_names_the_base_the_data_and_what_has_changed_since_step_0(runs):
    text = Page((runs[1] / "report.html").read_text()).text
    count = sum(tensor.numel() for tensor in weights(runs[1]).values())
    assert f"random weights\n{runs[0]}.txt\n{count:,}\n{count:,}\n" in text
    first, *_, last = metrics(runs[1], "val_loss")
    assert all(f"other\n{x['step']}\n{x['val_loss']:.4g}\n" in text for x in (first, last))
    assert "Idle experts" in text and "Routing entropy" in text


def test_routing_metrics_tell_collapse_where_the_busiest_expert_does_not():
    spread, collapsed = [100, 34, 33, 33], [100, 96, 4, 0]
    assert routing_metrics([spread, collapsed, [0, 0, 0, 0]]) == {
        "idle_experts": 2 / 8,
        "routing_entropy": pytest.approx(entropy([spread, collapsed], base=4, axis=1).mean()),
    }


def test_curves_match_scikit_learn():
    draws = np.random.default_rng(0)
    logits, ones = draws.normal(size=100), np.ones(100)
    labels = (draws.logistic(size=100) < logits).astype(float)
    expected = roc_curve(labels, logits.round(1), drop_intermediate=False)[:2]
    np.testing.assert_allclose(curves(logits.round(1), labels, ones)["roc"], np.transpose(expected))
    expected = calibration_curve(labels, 1 / (1 + np.exp(-logits)), n_bins=10, strategy="quantile")
    np.testing.assert_allclose(
        curves(logits, labels, ones)["calibration"], np.flip(np.transpose(expected))
    )
