"""A rec model's lists, in files, in a program and over HTTP, from one day to the next."""

import shutil

import numpy as np
import pandas
import pytest

import shoal
from tests.clicks import saved
from tests.events import TINY, events_of
from tests.recipes.test_ctr_service import eventually, running
from tests.runs import assert_same_curve, command, metrics, refusal

FIRST = events_of()
FIRST.loc[(FIRST.user == "u0").sum() - 1, "item"] = "i999"  # Only a held-out event has it.
# One event for each user, half of them with new items.
SECOND = pandas.DataFrame(
    {"user": [f"u{n}" for n in range(80)], "item": [f"i{n % 40 + 40}" for n in range(80)]}
).assign(time=FIRST.time.max() + 86_400)
SEEN = FIRST.groupby("user").item.agg(list)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """The runs 1 and 2, the first one's export, and the second one's delta."""
    folder = tmp_path_factory.mktemp("days")
    first, second = (saved(log, folder / f"{n}.csv") for n, log in ((1, FIRST), (2, SECOND)))
    command("train rec", TINY, "--steps 20 --data", first, "--out", folder / "1")
    command("train rec --init-from", folder / "1", "--data", second, "--out", folder / "2")
    command("export", folder / "1", "--out", folder / "model")
    command("export", folder / "2", "--since", folder / "model", "--out", folder / "delta")
    return folder


def test_file_program_and_index_give_the_same_lists(days, tmp_path):
    command("predict", days / "1", "--top 5 --data", days / "1.csv", "--out", tmp_path / "top.csv")
    for name in ("item", "user"):
        command("export", days / "1", f"--embeddings {name} --out", tmp_path / f"{name}.parquet")
    items, users = (
        pandas.read_parquet(tmp_path / f"{name}.parquet").set_index(name).embedding
        for name in ("item", "user")
    )
    written = pandas.read_csv(tmp_path / "top.csv")
    assert [*written] == ["user", "rank", "item", "score"] and {*written.user} == {*FIRST.user}
    in_memory, on_disk = (shoal.Recommender(days / "model", memory_mb=mb) for mb in (None, 0.001))
    for user, rows in written.groupby("user"):
        scores = pandas.Series(np.stack(items) @ users[user], items.index)
        best = scores.drop(SEEN[user], errors="ignore").nlargest(5)
        expected = {"items": [*best.index], "scores": pytest.approx([*best], abs=1e-4)}
        assert rows["rank"].tolist() == [1, 2, 3, 4, 5]
        assert {"items": [*rows.item], "scores": [*rows.score]} == expected
        for recommender in (in_memory, on_disk):
            assert recommender.recommend(SEEN[user], 5) == expected | {"personal": True}


def test_stranger_gets_the_popular_items_and_a_list_ends_with_the_catalogue(days):
    recommender, trained_on = shoal.Recommender(days / "model"), FIRST.groupby("user").head(-2)
    counts = trained_on.item.value_counts()
    for seen in ([], ["unknown", None]):
        answer = recommender.recommend(seen, 7)
        assert counts[answer["items"]].tolist() == counts[:7].tolist() and not answer["personal"]
    assert recommender.recommend(["i3", "unknown"]) == recommender.recommend(["i3"])
    assert {*recommender.recommend(["i3"], 999)["items"]} == {*counts.index} - {"i3"}


def test_ids_come_back_as_the_log_has_them(tmp_path):
    for name, ids in (("a", FIRST.item.str[1:].astype(int)), ("b", "00" + FIRST.item.str[1:])):
        data, run = saved(FIRST.assign(item=ids), tmp_path / f"{name}.parquet"), tmp_path / name
        command("train rec", TINY, "--steps 2 --data", data, "--out", run)
        command("predict", run, "--data", data, "--out", tmp_path / "top.parquet")
        assert {*pandas.read_parquet(tmp_path / "top.parquet").item} <= {*ids}
        assert {*shoal.Recommender(run).recommend([str(ids[0])])["items"]} <= {*ids} - {ids[0]}


def test_ids_saved_as_floats_come_back_whole(tmp_path):
    data = saved(FIRST.assign(item=FIRST.item.str[1:].astype(float)), tmp_path / "log.csv")
    command("train rec", TINY, "--steps 1 --data", data, "--out", tmp_path / "run")
    assert {*map(type, shoal.Recommender(tmp_path / "run").recommend([3])["items"])} == {int}


def test_new_day_is_scored_first_and_learned_with_the_earlier_histories(days, tmp_path):
    assert [line["step"] for line in metrics(days / "2", "val_loss")] == [0]
    recommender = shoal.Recommender(days / "model")
    assert not recommender.recommend(["i70"])["personal"]
    recommender.apply(days / "delta")
    answer = recommender.recommend(["i70"], 99)
    assert answer == shoal.Recommender(days / "2").recommend(["i70"], 99)
    assert answer["personal"] and {"i0", "i79"} <= {*answer["items"]}
    source = shutil.copytree(days / "1", tmp_path / "source")
    again = "train rec --data", days / "2.csv", "--out", tmp_path / "run"
    command(*again, "--init-from", source, "--stop-at 1")
    (source / "histories.parquet").unlink()
    command(*again)
    assert_same_curve(tmp_path / "run", days / "2")


def test_item_without_events_is_recommended_by_its_features(tmp_path):
    draws = np.random.default_rng(0)
    rows = [(u, u % 6 * 10 + i, t) for u in range(120) for t, i in enumerate(draws.permutation(9))]
    log = saved(pandas.DataFrame(rows, columns=["user", "item", "time"]), tmp_path / "log.csv")
    items = pandas.DataFrame({"item": range(60), "genre": [f"g{n // 10}|all" for n in range(60)]})
    options = f"--steps 40 --batch 16 --join {saved(items, tmp_path / 'items.csv')}:item --data"
    command("train rec", TINY, options, log, "--out", tmp_path / "run")
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    (tmp_path / "items.csv").unlink()
    recommender = shoal.Recommender(tmp_path / "model")
    for first in range(0, 60, 10):
        assert recommender.recommend(range(first, first + 9), 1)["items"] == [first + 9]
        assert recommender.recommend([first + 9], 1)["items"][0] // 10 == first // 10


def test_export_of_one_recipe_is_refused_by_the_other(days):
    with pytest.raises(shoal.ShoalError, match="is of a rec model"):
        shoal.ClickPredictor(days / "model")
    assert "name item or user" in refusal(
        "export", days / "1", "--embeddings x --out", days / "x.csv"
    )


@pytest.mark.integration
def test_service_recommends_refuses_and_takes_up_a_delta(days, tmp_path):
    (deltas := tmp_path / "deltas").mkdir()
    with running(tmp_path / "log", days / "model", "--max-rows 50 --deltas", deltas) as service:
        expected = shoal.Recommender(days / "model").recommend(["i3", "i70"], 4)
        assert service.ask("/recommend", {"seen": ["i3", "i70"], "top": 4}) == (200, expected)
        assert service.metrics()["shoal_unseen_share", "seen"] == 0.5
        for status, request in (
            (400, {"user": "u1"}),
            (400, {"seen": "i3"}),
            (400, {"seen": [["i3"]]}),
            (400, {"seen": [], "top": 0}),
            (413, {"seen": [], "top": 51}),
            (413, {"seen": ["i3"] * 51}),
        ):
            assert service.ask("/recommend", request)[0] == status, request
        shutil.copytree(days / "delta", deltas / "2")
        eventually(lambda: service.ask("/recommend", {"seen": ["i70"]})[1]["personal"])
