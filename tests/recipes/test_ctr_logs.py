"""Folders of daily logs: partitions, columns that come and go, and feeds that break."""

import pandas
import pytest

import shoal
from tests.clicks import SMALL, plain_log, saved
from tests.runs import assert_identical, command, refusal


def scores(run, data, out):
    command("predict", run, "--data", data, "--out", out)
    return pandas.read_csv(out).score.to_numpy()


def test_partition_keys_are_columns(tmp_path):
    parts = []
    for seed, (day, site) in enumerate([(1, "a/b"), (1, None), (2, "a/b"), (2, "c")]):
        parts.append(plain_log(200, seed).assign(day=f"2024-03-0{day}", site=site))
    whole = pandas.concat(parts)
    whole.to_parquet(tmp_path / "logs", partition_cols=["day", "site"], index=False)
    in_order = pandas.concat(
        pandas.read_parquet(file).assign(
            day=file.parent.parent.name[4:],
            site={"site=a%2Fb": "a/b", "site=c": "c"}.get(file.parent.name),
        )
        for file in sorted((tmp_path / "logs").rglob("*.parquet"))
    )
    for name, data in (("split", tmp_path / "logs"), ("flat", saved(in_order, tmp_path / "a.csv"))):
        command("train ctr", SMALL, "--data", data, "--out", tmp_path / name)
    assert_identical(tmp_path / "split", tmp_path / "flat")
    predictor = shoal.ClickPredictor(tmp_path / "split")
    assert predictor.columns == ["item", "price", "site", "user"]
    one_day = scores(tmp_path / "split", tmp_path / "logs" / "day=2024-03-02", tmp_path / "s.csv")
    assert one_day == pytest.approx(predictor.score(pandas.concat(parts[2:])), rel=1e-5)


def test_column_that_a_day_lacks_is_empty_in_it(tmp_path):
    """The new one comes after the rows from which kinds are guessed."""
    days = [plain_log(31_000), plain_log(500, 1).drop(columns="price").assign(site="a")]
    for number, day in enumerate(days):
        saved(day, tmp_path / "logs" / f"{number}.parquet")
    flat = saved(pandas.concat(days), tmp_path / "flat.parquet")
    for name, data in (("days", tmp_path / "logs"), ("flat", flat)):
        options = "--batch 8192 --columns site=id" if name == "flat" else "--batch 8192"
        command("train ctr", SMALL, options, "--data", data, "--out", tmp_path / name)
    assert_identical(tmp_path / "days", tmp_path / "flat")
    assert "site" in shoal.ClickPredictor(tmp_path / "days").columns


@pytest.fixture(scope="module")
def first_day(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = saved(plain_log(3000), folder / "1.csv")
    command("train ctr", SMALL, "--data", data, "--out", folder / "run")
    return folder / "run"


@pytest.mark.parametrize("style", ["deepfm", "dcn", "dnn"])
def test_retraining_takes_up_new_columns_and_keeps_what_was_learned(tmp_path, style):
    first, second = plain_log(1000), plain_log(500, 1).assign(age=1.5, kind="new")
    options = SMALL, f"--model.style {style} --precision fp64 --data"
    command("train ctr", *options, saved(first, tmp_path / "1.csv"), "--out", tmp_path / "a")
    options += saved(second, tmp_path / "2.csv"), "--init-from", tmp_path / "a"
    still = "--optim.lr 1e-30 --table.lr 0 --table.init constant(0)"
    command("train ctr", *options, still, "--columns age=number kind=id --out", tmp_path / "b")
    before, after = (shoal.ClickPredictor(tmp_path / name) for name in "ab")
    assert after.columns == ["age", "item", "kind", "price", "user"]
    assert after.score(second) == pytest.approx(before.score(second), rel=1e-9)
    command("train ctr", *options, "--columns user=skip --out", tmp_path / "c")
    assert shoal.ClickPredictor(tmp_path / "c").columns == ["item", "price"]


@pytest.mark.parametrize("how", ["renamed.csv", "renamed.jsonl", "empty.csv", "in one file.csv"])
def test_day_without_a_column_is_refused_until_that_is_skipped(first_day, tmp_path, how):
    day = plain_log(500, 1)
    rows = day.assign(user=None) if "empty" in how else day.rename(columns={"user": "user_id"})
    saved(rows, tmp_path / "day" / how)
    options = "--data", tmp_path / "day"
    if "one file" in how:
        saved(day, tmp_path / "day" / "whole.csv")
    else:
        assert "500 rows lack user" in refusal("eval", first_day, *options)
    options += "--init-from", first_day, "--out", tmp_path / "run"
    assert "500 rows lack user" in refusal("train ctr", *options)
    command("train ctr", *options, "--columns user=skip")


def test_retraining_refuses_to_read_a_column_another_way(first_day, tmp_path):
    options = "--data", saved(plain_log(99), tmp_path / "a.csv"), "--init-from", first_day
    message = refusal("train ctr", *options, "--columns item=number --out", tmp_path / "run")
    assert "item=number changes a column" in message


@pytest.mark.parametrize("verb", ["eval", "predict"])
def test_unseen_shares_are_reported_and_a_broken_feed_is_named(first_day, tmp_path, caplog, verb):
    caplog.set_level("INFO", "shoal")

    def told(rows, name):
        out = ["--out", tmp_path / "scores.csv"] if verb == "predict" else []
        command(verb, first_day, "--data", saved(rows, tmp_path / name), out)
        return caplog.text

    day = plain_log(400, 1)
    sound = told(day, "sound.csv")
    assert "Unseen ids: item 0.0%, user 0.0%" in sound
    assert "Warning" not in sound
    day.loc[:99, "user"] = day.user.str.upper()
    broken = told(day, "broken.csv")
    assert "Unseen ids: item 0.0%, user 25.0%" in broken
    assert broken.count("Warning") == 1
    assert "25.0% of the ids in user are unseen, against 0.0%" in broken
