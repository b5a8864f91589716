"""Times order a log, and are never ids."""

import numpy as np
import pandas
import pytest
from sklearn.metrics import roc_auc_score

import shoal
from shoal.data.tabular import times
from shoal.recipes.ctr.config import CTRConfig
from shoal.recipes.ctr.recipe import CTRRecipe
from shoal.training import split_samples
from tests.clicks import SMALL, plain_log, saved
from tests.recipes.test_ctr_files import read
from tests.runs import command, metrics, refusal

FIRST = 1_709_251_200  # 2024-03-01, in UTC
SECONDS = FIRST + 3607 * np.random.default_rng(0).permutation(200)
MOMENTS = pandas.to_datetime(SECONDS, unit="s")
DAYS = MOMENTS.floor("D")
FORMS = {
    "seconds.csv": SECONDS,
    "milliseconds.csv": SECONDS * 1000,
    "nanoseconds.parquet": SECONDS * 10**9,
    "floats.csv": SECONDS.astype(float),
    "typed.parquet": MOMENTS,
    "zoned.parquet": MOMENTS.tz_localize("UTC").tz_convert("Asia/Tokyo"),
    "iso.jsonl": MOMENTS,
    "offsets.csv": MOMENTS.tz_localize("UTC").tz_convert("America/New_York"),
    "typed by hand.csv": MOMENTS.strftime("%d.%m.%Y %I:%M:%S %p"),
    "a spreadsheet's.csv": (25_569 + SECONDS / 86_400).round(6),
    "days, plain.csv": DAYS.strftime("%Y%m%d"),
    "days, in words.csv": DAYS.strftime("%d %b %Y"),
}


def held_out(path, **options):
    """The rows that validation and the test get."""
    splits = split_samples(CTRRecipe(CTRConfig(data=(str(path),), **options), None))
    rest, *held = (set(x.to_whole(np.arange(len(x))).tolist()) for x in splits if x)
    assert len(rest.union(*held)) == len(rest) + sum(map(len, held)) == len(splits[0].whole)
    return held


@pytest.mark.parametrize("name", FORMS)
def test_time_in_any_form_is_its_seconds(tmp_path, name):
    schema, clicks = read(saved(plain_log(200).assign(event_time=FORMS[name]), tmp_path / name))
    expected = SECONDS - SECONDS % 86_400 if "days" in name else SECONDS
    assert clicks.rows.times[:, 0].tolist() == expected.tolist()
    assert [column.name for column in schema.id_columns] == ["item", "user"]
    assert schema.time_columns[0].periods == ("hour", "weekday")["days" in name :]


def test_latest_rows_are_held_out_and_the_test_has_the_very_latest(tmp_path, monkeypatch):
    monkeypatch.setattr(times, "_ROWS_AT_ONCE", 17)
    path, order = saved(plain_log(200).assign(ts=SECONDS), tmp_path / "a.csv"), SECONDS.argsort()
    assert held_out(path, test_share=0.05) == [set(order[-30:-10]), set(order[-10:])]
    for off in ({"time": "none"}, {"val_split": "random"}):
        assert sorted(row // 10 for row in held_out(path, **off)[0]) == list(range(20))


def test_any_number_that_is_named_orders_the_rows(tmp_path):
    path = saved(plain_log(200).assign(**{"Visit No": SECONDS // 3607 % 1000}), tmp_path / "a.csv")
    assert held_out(path, time="visit no") == [set((SECONDS // 3607 % 1000).argsort()[-20:])]
    assert "has no column vizit" in refusal(
        "train ctr --time vizit --data", path, "--out", tmp_path / "r"
    )


def test_folders_of_years_months_and_days_order_the_rows(tmp_path):
    for seed, day in enumerate(
        ["2023/month=12/day=31", "2024/month=1/day=2", "2024/month=1/day=10"]
    ):
        saved(plain_log(100, seed), tmp_path / "logs" / f"year={day}" / "a.csv")
    schema, clicks = read(tmp_path / "logs")
    assert [column.name for column in schema.features] == ["item", "price", "user"]
    assert clicks.rows.times[[*held_out(tmp_path / "logs")[0]]].tolist() == [[10, 1, 2024]] * 30


def test_events_time_is_told_from_other_dates_and_from_ids(tmp_path):
    others = {"signup_date": MOMENTS[::-1], "phone": FIRST + SECONDS % 9, "candidate": SECONDS}
    rows = plain_log(200).assign(timestamp=SECONDS, **others)
    schema = read(saved(rows, tmp_path / "day=2024-03-01" / "a.csv").parent)[0]
    assert schema.order == ("timestamp",)
    assert [column.name for column in schema.time_columns] == ["day", "signup_date", "timestamp"]


def test_hour_counts_only_if_training_has_every_one(tmp_path):
    def periods(hours):
        rows = plain_log(2000).assign(ts=FIRST + np.arange(2000) * hours * 3600 // 2000)
        return read(saved(rows, tmp_path / f"{hours}.csv"))[0].time_columns[0].periods

    assert [periods(n) for n in (24, 48, 24 * 8)] == [(), ("hour",), ("hour", "weekday")]


def test_hour_is_learned_and_a_request_may_lack_the_time(tmp_path):
    draws, seconds = np.random.default_rng(0), FIRST + np.arange(8000) * 40
    rows = plain_log(8000).assign(ts=seconds, label=draws.random(8000) < 0.1)
    rows.loc[(seconds // 3600 % 24 == 20) & (draws.random(8000) < 0.5), "label"] = True
    command(
        "train ctr", SMALL, "--data", saved(rows, tmp_path / "a.csv"), "--out", tmp_path / "run"
    )
    score, later = shoal.ClickPredictor(tmp_path / "run").score, rows.drop(columns="ts")
    evening, noon = (score(later.assign(ts=f"2025-01-01 {hour}:30")).mean() for hour in (20, 12))
    assert evening > 3 * noon
    assert score(later).mean() == pytest.approx(rows.label.mean(), rel=0.25)


@pytest.mark.parametrize("user", [np.arange(3000) % 50, np.arange(60_000) % 50_000])
def test_only_a_column_that_never_repeats_in_the_whole_log_is_skipped(tmp_path, user):
    log = plain_log(len(user)).assign(user=user, request=[f"r{n}" for n in range(len(user))])
    schema = read(saved(log, tmp_path / "a.csv"))[0]
    assert [column.name for column in schema.id_columns] == ["item", "user"]


def test_new_day_is_scored_first_and_then_trained_on_whole(tmp_path):
    first, second = (saved(plain_log(640, n), tmp_path / f"{n}.csv") for n in (1, 2))
    command("train ctr", SMALL, "--data", first, "--out", tmp_path / "a")
    options = "--batch 64 --data", second, "--init-from", tmp_path / "a", "--out", tmp_path / "b"
    command("train ctr", *options, "--stop-at 4")
    command("train ctr", *options)
    day = pandas.read_csv(second)
    expected = roc_auc_score(day.label, shoal.ClickPredictor(tmp_path / "a").score(day))
    (line,) = metrics(tmp_path / "b", "val_auc")
    assert (line["step"], line["val_auc"]) == (0, pytest.approx(expected))
    assert len(metrics(tmp_path / "b")) == 10
    assert "give --data that it has not seen" in refusal("eval", tmp_path / "b")
