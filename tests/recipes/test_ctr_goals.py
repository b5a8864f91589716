"""Weights, ranking metrics, several labels, cross layers and histories."""

import json

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from safetensors.torch import load_file
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, roc_auc_score

import shoal
from shoal.recipes.ctr.metrics import area_under_curve, curves
from tests.clicks import SMALL, log_of, next_items, plain_log, saved
from tests.runs import assert_same_curve, command, metrics, refusal, words

EVERYTHING = "--label click buy --weight weight --group-by user --columns seen=history:item"


def grouped_auc(frame):
    groups = [g for _, g in frame[frame.weight > 0].groupby("user") if g.label.nunique() == 2]
    areas = [roc_auc_score(g.label, g.score, sample_weight=g.weight) for g in groups]
    return np.average(areas, weights=[g.weight.sum() for g in groups]) if groups else None


@given(st.lists(st.tuples(*[st.integers(0, n) for n in (3, 1, 4, 2)]), min_size=1, max_size=30))
def test_grouped_auc_with_ties_is_sklearns(rows):
    frame = pandas.DataFrame(rows, columns=["score", "label", "weight", "user"], dtype=float)
    assert area_under_curve(*frame.to_numpy().T) == pytest.approx(grouped_auc(frame))


def test_calibration_curve_is_sklearns():
    logits, noise = np.random.default_rng(0).logistic(size=(2, 1000))
    labels = (noise < logits / 2).astype(float)
    real, predicted = calibration_curve(
        labels, 1 / (1 + np.exp(-logits)), n_bins=10, strategy="quantile"
    )
    points = sorted(curves(logits, labels, np.ones(1000))["calibration"])
    np.testing.assert_allclose(points, np.stack([predicted, real], 1))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("goals")
    train, test = (saved(log_of(n, n), folder / f"{n}.parquet") for n in (4000, 700))
    return words(SMALL, "--precision fp64 --data", train, "--val-data", test)


@pytest.fixture(scope="module")
def two_goals(files, tmp_path_factory):
    command("train ctr", files, EVERYTHING, "--out", out := tmp_path_factory.mktemp("run"))
    return out


def test_metrics_of_each_label_are_sklearns_on_the_rows_that_have_it(two_goals, files, tmp_path):
    command("predict", two_goals, "--data", files[-1], "--out", tmp_path / "scores.csv")
    scores, found = pandas.read_csv(tmp_path / "scores.csv"), metrics(two_goals, "val_loss")[-1]
    assert [*scores] == ["score_click", "score_buy"]
    total = 0
    for name in ("click", "buy"):
        rows = pandas.read_parquet(files[-1])
        rows = rows.assign(label=rows[name], score=scores[f"score_{name}"]).dropna(subset="label")
        weighted, rate = {"sample_weight": rows.weight}, np.average(rows.label, 0, rows.weight)
        loss = log_loss(rows.label, rows.score, **weighted)
        expected = {
            "auc": roc_auc_score(rows.label, rows.score, **weighted),
            "gauc": grouped_auc(rows),
            "calibration": np.average(rows.score, 0, rows.weight) / rate,
            "ne": loss / log_loss(rows.label, [rate] * len(rows), **weighted),
        }
        assert {key: found[f"val_{key}_{name}"] for key in expected} == pytest.approx(expected)
        assert expected["auc"] > 0.6
        total += loss
        assert f"Calibration: {name}" in (two_goals / "report.html").read_text()
    assert found["val_loss"] == pytest.approx(total)


def test_weights_undo_the_sampling_of_negatives(tmp_path):
    rows = plain_log(40_000)
    sampled = rows[(rows.label == 1) | (rows.index % 5 == 0)]
    data = saved(sampled.assign(w=5 - 4 * sampled.label), tmp_path / "sampled.csv")
    rates, test = [], plain_log(5000, 1)
    for number, option in enumerate(("--weight w", "--columns w=skip")):
        command("train ctr", SMALL, option, "--data", data, "--out", tmp_path / str(number))
        rates.append(shoal.ClickPredictor(tmp_path / str(number)).score(test).mean())
    assert rates[0] == pytest.approx(test.label.mean(), abs=0.03)
    assert rates[1] > test.label.mean() + 0.2


@pytest.mark.parametrize(
    ("change", "options", "phrase"),
    [
        ({"weight": -1}, "--weight weight", "weight is '-1', not a weight"),
        ({"weight": None}, "--weight weight", "weight is empty, not a weight"),
        ({}, "--weight wieght", "wieght"),
        ({}, "--group-by visitor", "visitor"),
        ({}, "--label click click", "name each once"),
        ({}, "--columns seen=history:price", "needs price to be a column of ids"),
        ({}, "--label buy", "has no buy"),
    ],
)
def test_bad_goal_is_named(tmp_path, change, options, phrase):
    data = saved(log_of(50).assign(**change), tmp_path / "log.csv")
    arguments = "train ctr --label click", options, "--data", data, "--out", tmp_path / "run"
    assert phrase in refusal(*arguments)


@pytest.mark.parametrize(("trainers", "count"), [(2, 0), (2, 3)])
@pytest.mark.parametrize("style", ["deepfm", "dcn"])
def test_sync_mode_follows_one_process(on, addresses, files, tmp_path, style, trainers, count):
    options = words("train ctr", files, EVERYTHING, f"--model.style {style} --steps 8")
    command(options, "--out", tmp_path / "one")
    split = f"--nproc {trainers} --micro-batch 20 --servers", ",".join(addresses[:count]) or "0"
    on(trainers, command, options, *split, "--out", tmp_path / "split")
    assert_same_curve(tmp_path / "split", tmp_path / "one")
    one, split = (metrics(tmp_path / name, "val_loss")[-1] for name in ("one", "split"))
    for key in ("val_gauc_click", "val_auc_buy", "val_ne_buy"):
        assert split[key] == pytest.approx(one[key], rel=1e-8)


def test_export_is_din_then_cross_layers_then_mmoe_as_the_papers_write_them(tmp_path):
    rows = log_of(500)[["click", "buy", "item", "seen"]]
    options = "--label click buy --columns seen=history:item --model.style dcn --precision fp64"
    options += " --model.hidden 6 5 --model.history-length 3 --table.init normal(0,0.5) --data"
    command(
        "train ctr", SMALL, options, saved(rows, tmp_path / "a.parquet"), "--out", tmp_path / "r"
    )
    command("export", tmp_path / "r", "--out", out := tmp_path / "export")
    dense = load_file(out / "dense.safetensors")
    key = json.loads((out / "model.json").read_text())["column_keys"]["item"]
    table = {
        row["id"] ^ key: torch.tensor(row["weight"], dtype=torch.float64)
        for row in parquet.read_table(out / "table.parquet").to_pylist()
    }
    assert table.keys() <= set(range(60))  # The history has no rows of its own.

    def layer(name, x):
        return dense[f"{name}.weight"] @ x + dense[f"{name}.bias"]

    def probabilities(item, seen):
        candidate, interest = table[item], torch.zeros(4)
        for age, past in enumerate(table[each] for each in seen[::-1][:3]):
            recency = torch.tensor([1 / (1 + age)], dtype=torch.float64)
            x = torch.cat([past, candidate, past * candidate, recency, recency.log()])
            score = layer("attention.of_seen.out", layer("attention.of_seen.hidden", x).relu())
            interest = interest + (recency + score) * past
        x = first = torch.cat([candidate, interest])
        for depth in range(2):
            x = first * layer(f"cross.{depth}", x) + x
        experts = torch.stack([layer(f"mixture.experts.{e}.0", x).relu() for e in range(4)])
        for k, gate in enumerate(layer("mixture.gates", x).view(2, 4)):
            hidden = layer(f"mixture.towers.{k}.0", gate.softmax(0) @ experts).relu()
            yield layer(f"mixture.towers.{k}.2", hidden).sigmoid().item()

    cases = [(1, []), (2, [1]), (2, [1, 3]), (2, [3, 1]), (4, [5, 1, 4, 4, 2])]
    found = shoal.ClickPredictor(out).score([{"item": i, "seen": seen} for i, seen in cases])
    np.testing.assert_allclose(found, [[*probabilities(*case)] for case in cases], rtol=1e-10)


@pytest.mark.integration
def test_mmoe_reaches_the_published_aucs_on_the_census(shared_data, tmp_path):
    train, test = (shared_data / f"census-{part}.csv.gz" for part in ("train", "test"))
    options = "--label high_income never_married --columns instance_weight=skip --data"
    command("train ctr", options, train, "--val-data", test, "--out", tmp_path)
    found = metrics(tmp_path, "val_loss")[-1]
    assert found["val_auc_high_income"] >= 0.94
    assert found["val_auc_never_married"] >= 0.99


@pytest.mark.integration
def test_din_beats_a_pooled_history_on_beauty(shared_data, tmp_path):
    parts = next_items(pandas.read_csv(shared_data / "beauty-events.csv.gz"))
    train, test = (saved(part, tmp_path / f"{n}.parquet") for n, part in enumerate(parts))
    options = "--group-by user --columns seen=history:item user=skip --data", train, "--val-data"
    found = []
    for history in ("din", "pooled --model.pooling sum", "pooled --model.pooling mean"):
        out = tmp_path / str(len(found))
        command("train ctr", *options, test, "--model.history", history, "--out", out)
        found.append(metrics(out, "val_loss")[-1]["val_auc"])
    assert found[0] > max(found[1:]) + 0.005
