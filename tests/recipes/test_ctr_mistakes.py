"""Logs that would train well, into a model that is of no use."""

import numpy as np
import pytest

import shoal
from tests.clicks import log_of, plain_log, saved
from tests.recipes.test_ctr_files import read

LOG = plain_log(1000)
NOISE = np.random.default_rng(0).random(1000)
LEAKS = {
    "a copy": LOG.label.map({0: "no", 1: "yes"}),
    "a copy with a few errors": LOG.label ^ (np.arange(1000) % 250 == 0),
    "zero without a click": LOG.label * (1 + NOISE * 500).astype(int),
    "empty without a click": (NOISE * 9).astype(str).astype(object) * LOG.label.to_numpy(),
    "the rating behind it": np.where(LOG.label, 4 + NOISE * 2, 1 + NOISE * 3).astype(int),
    "whole seconds past a limit": (30 * (NOISE + LOG.label)).astype(int),
    "a number that is larger with a click": NOISE + LOG.label,
}


@pytest.mark.parametrize("label", [0, 1])
def test_log_with_one_class_is_refused(tmp_path, label):
    with pytest.raises(shoal.ShoalError, match=f"label is {label} in every row"):
        read(saved(LOG.assign(label=label), tmp_path / "a.csv"))


def test_class_without_weight_does_not_count(tmp_path):
    with pytest.raises(shoal.ShoalError, match="label is 1 in every row that counts"):
        read(saved(LOG.assign(w=LOG.label), tmp_path / "a.csv"), weight="w")


@pytest.mark.parametrize("leak", LEAKS)
def test_column_that_gives_the_label_away_is_refused(tmp_path, leak):
    path = saved(LOG.assign(dwell=LEAKS[leak]), tmp_path / "a.csv")
    with pytest.raises(shoal.ShoalError, match="dwell alone gives label away"):
        read(path)
    assert "dwell" in [column.name for column in read(path, allow_leak=("Dwell",))[0].features]


def test_strong_feature_is_no_leak(tmp_path):
    rows = LOG.assign(hint=LOG.label ^ (NOISE < 0.05), size=NOISE + 0.8 * LOG.label)
    assert len(read(saved(rows, tmp_path / "a.csv"))[0].features) == 5


def history(folder, separator, spell=str):
    rows = log_of(300).rename(columns={"click": "label"})[["label", "item", "seen"]]
    seen = rows.seen.map(lambda ids: separator.join(map(spell, ids)))
    path = saved(rows.assign(item=rows.item.map(spell), seen=seen), folder / "a.csv")
    return rows, read(path, columns=("seen=history:item",))[1]


@pytest.mark.parametrize("separator", ["^", "#", ":", "/", "-", "_", "\x02", ", "])
def test_history_is_read_with_any_mark_between_its_ids(tmp_path, separator):
    rows, clicks = history(tmp_path, separator)
    ids, counts = clicks.cells(np.arange(300), ["seen"])["seen"]
    assert counts.tolist() == rows.seen.map(len).tolist()
    assert (ids ^ clicks.schema.id_columns[0].key).tolist() == rows.seen.sum()


def test_mark_within_items_does_not_split_a_history(tmp_path):
    rows, clicks = history(tmp_path, "^", "sku-{}".format)
    assert clicks.rows.counts[:, 1].tolist() == rows.seen.map(len).tolist()


def test_history_that_cannot_be_split_is_refused(tmp_path):
    with pytest.raises(shoal.ShoalError, match="each cell of seen reads as one id"):
        history(tmp_path, "x")
