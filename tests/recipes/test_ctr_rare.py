"""Scores at real click rates, against the rates that made the log and against sklearn."""

import numpy as np
import pandas
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import OneHotEncoder

import shoal
from shoal.data.tabular.inference import _edges
from tests.clicks import SMALL, log_of, rare_clicks, saved
from tests.recipes.test_ctr_files import read
from tests.runs import command


def trained(rows, folder, *options):
    data = saved(rows, folder / "log.parquet")
    command("train ctr --device cpu --data", data, *options, "--out", folder / "run")
    return shoal.ClickPredictor(folder / "run")


@pytest.mark.parametrize("style", ["deepfm", "dcn"])
def test_new_ids_and_a_missing_number_score_as_the_average_does(tmp_path, style):
    def log(rows, seed):
        frame, chance = rare_clicks(rows, seed)
        return frame.assign(
            price=np.random.default_rng(seed).lognormal(3, 1, rows), site="a"
        ), chance

    predictor = trained(log(60_000, 1)[0], tmp_path, "--model.style", style)
    later, chance = log(10_000, 2)
    assert predictor.score(later).mean() == pytest.approx(chance.mean(), rel=0.1)
    for unknown in ({"item": -1}, {"item": -1, "user": -1}, {"price": None}, {"site": "b"}):
        assert 0.8 < predictor.score(later.assign(**unknown)).mean() / chance.mean() < 1.25, unknown


def test_new_user_is_not_taken_for_an_anonymous_one(tmp_path):
    rows, chance = rare_clicks(40_000)
    anonymous = rows.assign(user=None, label=(np.arange(len(rows)) % 200 == 0).astype(int))
    predictor = trained(pandas.concat([rows.astype({"user": str}), anonymous]), tmp_path)
    assert predictor.score(rows.assign(user="new")).mean() > 2 * predictor.score(anonymous).mean()
    assert predictor.score(rows).mean() == pytest.approx(chance.mean(), rel=0.15)


def test_untrained_model_gives_each_labels_weighted_rate(tmp_path):
    rows = log_of(600).drop(columns=["seen", "price"])
    still = "--optim.lr 1e-30 --table.lr 0 --table.init constant(0) --steps 1"
    predictor = trained(rows, tmp_path, SMALL, still, "--label click buy --weight weight")
    known = [rows.dropna(subset=name) for name in ("click", "buy")]
    rates = [np.average(x[name], weights=x.weight) for x, name in zip(known, rows, strict=False)]
    assert predictor.score(rows[:1])[0] == pytest.approx(rates, rel=1e-5)


def test_thinned_ratings_score_no_worse_than_by_logistic_regression(shared_data, tmp_path):
    rows, test = (pandas.read_csv(shared_data / f"insteval-{x}.csv.gz") for x in ("train", "test"))
    rows = rows[(rows.label == 0) | (rows.index % 15 == 0)]
    weights = np.where(test.label == 1, 1 / 15, 1)
    coder, ours = OneHotEncoder(handle_unknown="ignore"), trained(rows, tmp_path).score(test)
    x, later = coder.fit_transform(rows.iloc[:, 1:]), coder.transform(test.iloc[:, 1:])
    for penalty in (0.1, 1):
        theirs = LogisticRegression(C=penalty).fit(x, rows.label).predict_proba(later)[:, 1]
        areas, losses = (
            [measure(test.label, each, sample_weight=weights) for each in (ours, theirs)]
            for measure in (roc_auc_score, log_loss)
        )
        assert areas[0] >= areas[1]
        assert losses[0] <= losses[1]


def test_buckets_are_quantiles_and_a_common_value_has_its_own():
    values = np.random.default_rng(0).lognormal(size=32_000)
    expected = np.quantile(values, np.arange(1, 32) / 32)
    np.testing.assert_allclose(_edges(values), expected, rtol=0.01)
    mostly_zeros = np.append(values[:3100], np.zeros(50_000))
    sizes = np.bincount(np.digitize(mostly_zeros, _edges(mostly_zeros)))
    assert sizes[0] == 50_000
    assert sizes[1:] == pytest.approx([100] * 31, abs=1)


def test_number_that_matters_in_a_narrow_band_is_learned(tmp_path):
    draws = np.random.default_rng(0)
    price = draws.uniform(0, 100, 20_000)
    chance = np.where(abs(price - 50) < 5, 0.3, 0.02)
    rows = pandas.DataFrame({"label": draws.random(20_000) < chance, "price": price})
    inside, outside = trained(rows, tmp_path).score({"price": [50.0, 62.0]})
    assert inside > 5 * outside


def test_training_hides_cells_by_the_row_and_the_epoch(tmp_path):
    clicks = read(saved(rare_clicks(4000)[0], tmp_path / "log.csv"), id_dropout=0.25)[1]
    rows = np.arange(4000)
    first, second = (clicks.batch(rows, np.full(4000, epoch))[0][1] for epoch in (0, 1))
    assert clicks.batch(rows)[0][1].all()
    assert 1 - first.double().mean() == pytest.approx(0.25, abs=0.02)
    assert (first + second == 0).double().mean() == pytest.approx(0.25**2, abs=0.01)
    assert (
        clicks.batch(rows[::-7].copy(), np.zeros(572, int))[0][1].tolist() == first.tolist()[::-7]
    )
