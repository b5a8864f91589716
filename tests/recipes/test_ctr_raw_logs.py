"""Logs as they are written, against the same tables built with pandas."""

import json

import numpy as np
import pandas
import pytest

import shoal
from tests.clicks import SMALL, log_of, saved
from tests.runs import assert_same_curve, command, refusal

ITEMS = pandas.DataFrame(
    {
        "item": range(1, 70),
        "brand": [f"b{n % 7}" for n in range(69)],
        "cost": np.arange(69) / 4,
        "secret": [f"supplier {n}" for n in range(69)],
    }
)


def ratings(rows=600, seed=0, first=0):
    """Many rows of one user share a time, and the file is in no order."""
    draws = np.random.default_rng(seed)
    sizes = {"user": 25, "item": 60, "rating": 5, "time": 40}
    log = pandas.DataFrame({name: draws.integers(size, size=rows) for name, size in sizes.items()})
    log = log.drop_duplicates(["user", "item", "time"], ignore_index=True)
    return log.assign(time=1_700_000_000 + 60 * (first + log.time), rating=log.rating + 1)


def built(log, earlier=None):
    """With the label, the item's features, and what its user had liked before each row."""
    every = pandas.concat([earlier, log])
    liked = every[every.rating >= 4].sort_values("time", kind="stable")
    seen = [[*liked.item[(liked.user == r.user) & (liked.time < r.time)]] for r in log.itertuples()]
    table = log.assign(label=(log.rating >= 4).astype(int), seen=[each[-4:] for each in seen])
    return table.drop(columns="rating").merge(ITEMS.drop(columns="secret"), "left")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The runs raw and built, and the first one's export."""
    folder = tmp_path_factory.mktemp("raw")
    train = f"train ctr {SMALL} --precision fp64 --steps 8 --model.history-length 4 --data"
    ITEMS.to_csv(folder / "items.csv", sep=";", decimal=",", index=False)
    options = f"--label rating>=4 --history user:item --join {folder}/items.csv:item"
    data = saved(ratings(), folder / "log.csv")
    command(train, data, options, "--columns secret=skip --out", folder / "raw")
    data = saved(built(ratings()), folder / "built.parquet")
    command(train, data, "--columns seen=history:item --out", folder / "built")
    command("export", folder / "raw", "--out", folder / "model")
    return folder


def test_raw_log_trains_as_the_table_built_by_hand(runs):
    assert_same_curve(runs / "raw", runs / "built")


def test_request_needs_only_ids_and_the_export_has_no_unused_column(runs):
    """Item 65 is only in the side table, item 0 only in the log, and user 99 in neither."""
    asked = pandas.DataFrame({"user": [1, 2, 3, 99], "item": [65, 0, 7, 7]})
    full = built(asked.assign(rating=1, time=2e9), ratings())
    raw, by_hand = shoal.ClickPredictor(runs / "model"), shoal.ClickPredictor(runs / "built")
    assert raw.columns == ["item", "user"]
    np.testing.assert_allclose(raw.score(asked), by_hand.score(full))
    assert [*pandas.read_parquet(runs / "model" / "join-0.parquet")] == ["item", "brand", "cost"]
    own = asked.assign(seen=[[5, 6], None, [], None]).to_dict("records")
    full["seen"] = [[5, 6], full.seen[1], [], []]
    np.testing.assert_allclose(raw.score(own), by_hand.score(full))
    with pytest.raises(shoal.ShoalError, match="no column user"):
        raw.score([{"item": 7}])


def test_next_day_goes_on_from_the_histories_of_the_first(runs, tmp_path):
    day = ratings(300, seed=1, first=40)
    for name, log in (("raw", day), ("built", built(day, ratings()))):
        data, run = saved(log, tmp_path / f"{name}.parquet"), tmp_path / name
        options = "--batch 64 --precision fp64 --init-from", runs / name, "--data", data
        for stop in ("--stop-at 2", ""):
            command("train ctr", *options, stop, "--out", run)
        command("predict", runs / name, "--data", data, "--out", tmp_path / f"{name}.csv")
    assert_same_curve(tmp_path / "raw", tmp_path / "built")
    np.testing.assert_allclose(*(pandas.read_csv(tmp_path / f"{n}.csv") for n in ("raw", "built")))
    command("export", tmp_path / "raw", "--since", runs / "model", "--out", tmp_path / "delta")
    predictor, rows = shoal.ClickPredictor(runs / "model"), day[["user", "item"]]
    predictor.apply(tmp_path / "delta")
    assert (predictor.score(rows) == shoal.ClickPredictor(tmp_path / "raw").score(rows)).all()


@pytest.mark.parametrize(
    ("label", "rule"),
    [
        ("Rating < 2.5", "rating < 2.5"),
        ("event==buy", "event == 'buy'"),
        ("age>50", "`age>50` == 1"),
    ],
)
def test_label_is_a_comparison_unless_a_column_has_its_name(label, rule, tmp_path, caplog):
    caplog.set_level("INFO", "shoal")
    log = ratings(100).assign(event=lambda x: np.where(x.item % 5, "view", "buy"))
    log["age>50"] = (log.item % 3 == 0).astype(int)
    data = saved(log, tmp_path / "log.csv")
    command(
        "train ctr --steps 1", SMALL, ["--label", label], "--data", data, "--out", tmp_path / "r"
    )
    assert f"{log.eval(rule).mean():.1%} of them clicks" in caplog.text
    assert rule.split()[0].strip("`") not in shoal.ClickPredictor(tmp_path / "r").columns


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        (ITEMS.iloc[[0, 1, 0]], "", "items.csv, line 4 repeats an earlier row's item"),
        (ITEMS.assign(item="x" + ITEMS.item.astype(str)), "", "spell it alike"),
        (ITEMS.rename(columns={"brand": "user"}), "", "and the log both have user"),
        (ITEMS.rename(columns={"item": "sku"}), "", "has no column item"),
        (ITEMS.assign(cost=[*ITEMS.cost[1:], "free"]), "", "items.csv, line 70: cost is 'free'"),
        (ITEMS, "--history user:item --time none", "give --time"),
        (ITEMS, "--history who:item", "has no column who"),
        (ITEMS, "--label rating>high", "no number to compare with"),
        (ITEMS, "--label rating>9", "rating>9 is 0 in every row"),
    ],
)
def test_mistake_is_named(items, options, message, tmp_path):
    join = f"--label rating>=4 --join {saved(items, tmp_path / 'items.csv')}:item"
    data = saved(ratings(), tmp_path / "log.csv")
    assert message in refusal("train ctr", join, options, "--data", data, "--out", tmp_path / "r")


@pytest.mark.parametrize(
    "model", ["--model.history din", "--model.history pooled --model.pooling mean"]
)
def test_shared_columns_score_as_if_each_row_had_them(model, tmp_path):
    data = saved(log_of(300).drop(columns="weight"), tmp_path / "log.parquet")
    options = "--label click buy --columns seen=history:item --model.history-length 4 --steps 5"
    command("train ctr", SMALL, options, model, "--data", data, "--out", tmp_path / "run")
    predictor, rows = shoal.ClickPredictor(tmp_path / "run"), [{"item": n} for n in range(40)]
    for seen in ([3, 1, 999, 2, 1, 5], []):
        shared = {"User": "u7", "seen": seen, "price": 2.5, "unread": 1}
        expected = predictor.score([row | shared for row in rows])
        np.testing.assert_allclose(predictor.score(rows, shared), expected, rtol=1e-5)
    requests = [{"rows": [rows[0] | shared]}, {"shared": shared, "rows": rows, "top": 3}]
    (first, second), _ = predictor._answers(requests, 100)
    assert second["indices"] == expected[:, 0].argsort()[:-4:-1].tolist()
    found = [*first["scores"], *second["scores"]]
    np.testing.assert_allclose(found, expected[[0, *second["indices"]]], rtol=1e-5)
    with pytest.raises(shoal.ShoalError, match="price is in shared and in the rows"):
        predictor.score([{"item": 1, "price": 1}], shared)
    with pytest.raises(shoal.ShoalError, match="no column price"):
        predictor.score(rows, {"user": "u7", "seen": []})


@pytest.mark.parametrize(
    "names", [["user"], ["item"], ["user", "time"], ["time"], ["user", "seen"]]
)
def test_shared_ids_look_their_columns_up(runs, names):
    predictor = shoal.ClickPredictor(runs / "model")
    rows = pandas.DataFrame({"user": [1, 2, 3], "item": [4, 5, 6], "time": ratings().time[:3]})
    shared = {n: {"user": 2, "item": 9, "time": rows.time[1], "seen": [8, 3]}[n] for n in names}
    rows = rows.drop(columns=names, errors="ignore").to_dict("records")
    expected = predictor.score([row | shared for row in rows])
    np.testing.assert_allclose(predictor.score(rows, shared), expected)


def test_embeddings_are_the_exported_rows_of_a_columns_ids(runs, tmp_path):
    command("export", runs / "raw", "--embeddings item --out", tmp_path / "items.parquet")
    written = pandas.read_parquet(tmp_path / "items.parquet")
    key = json.loads((runs / "model" / "model.json").read_text())["column_keys"]["item"]
    table = pandas.read_parquet(runs / "model" / "table.parquet").set_index("id").weight
    assert len(written) > 55
    assert (np.stack(written.embedding) == np.stack(table[written.item ^ key])[:, :4]).all()
