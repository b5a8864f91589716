"""Training the rec recipe: its loss, its metrics, its splits and its layouts."""

import json

import numpy as np
import pandas
import pytest
import torch
import torch.nn.functional as F

import shoal
from shoal.cli.train import specify_command
from shoal.data.tabular import events as sorting
from shoal.recipes.rec import model as rec_model
from shoal.recipes.registry import open_run
from tests.clicks import saved
from tests.events import TINY, events_of, from_end
from tests.runs import assert_same_curve, command, metrics, refusal, words
from tests.tiers import integration

LOG = events_of()
EXACT = f"train rec {TINY} --precision fp64 --steps 6 --eval-every 3"


def trained(folder, log, *options, name="log.csv"):
    command(EXACT, *options, "--data", saved(log, folder / name), "--out", folder / "run")
    return folder / "run"


def identity(run):
    return shoal.Recommender(run / "checkpoints" / "step-000006").identity


def by_hand(lists, wanted):
    """HR@10 and NDCG@10, for each user's list and held-out item."""
    places = [lists[u].index(i) if i in lists[u][:10] else None for u, i in wanted.items()]
    gains = [0 if place is None else 1 / np.log2(place + 2) for place in places]
    return np.mean([place is not None for place in places]), np.mean(gains)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    options = "--steps 90 --eval-every 30 --batch 16 --table.dim 16 --optim.lr 0.01 --data"
    command("train rec", TINY, options, saved(LOG, folder / "log.csv"), "--out", folder / "run")
    return folder / "run"


@pytest.mark.parametrize(("split", "back"), [("val", 1), ("test", 0)])
def test_metrics_are_those_of_the_written_lists(learned, split, back, tmp_path, monkeypatch):
    monkeypatch.setattr(rec_model, "_MOST_ITEMS_AT_ONCE", 8)
    monkeypatch.setattr(rec_model, "_FEWEST_ITEMS_AT_ONCE", 8)
    past, wanted = LOG[from_end(LOG) > back], LOG[from_end(LOG) == back].set_index("user").item
    command(
        "predict", learned, "--data", saved(past, tmp_path / "a.csv"), "--out", tmp_path / "o.csv"
    )
    lists = pandas.read_csv(tmp_path / "o.csv").sort_values("rank").groupby("user").item.agg(list)
    line = max(metrics(learned, f"{split}_loss"), key=lambda line: line[f"{split}_ndcg_10"])
    assert (line[f"{split}_hr_10"], line[f"{split}_ndcg_10"]) == pytest.approx(
        by_hand(lists, wanted)
    )
    assert line[f"{split}_hr_10"] > 1.5 * line[f"{split}_popular_hr_10"]


def test_popularity_is_that_of_the_training_events(tmp_path):
    """Whole numbers are their own ids, and the lower of two equally popular ones comes first."""
    log = LOG.assign(item=LOG.item.str[1:].astype(int))
    order = log[from_end(log) > 1].item.value_counts().sort_index()
    order = order.sort_values(ascending=False, kind="stable").index
    seen = log[from_end(log) > 0].groupby("user").item.agg(set)
    lists = {user: [item for item in order if item not in own] for user, own in seen.items()}
    (line,) = metrics(trained(tmp_path, log), "test_loss")
    expected = by_hand(lists, log[from_end(log) == 0].set_index("user").item)
    assert (line["test_popular_hr_10"], line["test_popular_ndcg_10"]) == pytest.approx(expected)


def test_eval_scores_a_files_last_events_as_the_test_did(learned, capsys, monkeypatch):
    monkeypatch.setattr(rec_model, "_MOST_ITEMS_AT_ONCE", 8)
    monkeypatch.setattr(rec_model, "_FEWEST_ITEMS_AT_ONCE", 8)
    command("eval", learned, "--data", learned.parent / "log.csv")
    found = {k.replace("val", "test"): v for k, v in json.loads(capsys.readouterr().out).items()}
    assert {"step": 90, **found} == pytest.approx(metrics(learned, "test_loss")[0], rel=1e-5)


@pytest.mark.parametrize("split", ["last", "time"])
def test_no_held_out_event_reaches_training(split, tmp_path):
    """Under --split time, 10% and 10% of 20 days are at least the last three."""
    held = from_end(LOG) < 2 if split == "last" else LOG.time > LOG.time.max() - 3 * 86_400
    changed = LOG.assign(item=LOG.item.where(~held, "new" + LOG.item))
    earlier = LOG.assign(item=LOG.item.where(from_end(LOG) != 5, "i0"))
    first, second, third = (
        identity(trained(tmp_path / str(n), log, f"--val-share 0.1 --split {split}"))
        for n, log in enumerate((LOG, changed, earlier))
    )
    assert first == second != third


def test_validation_files_follow_the_training_events(tmp_path):
    """They hold what --split last would, and the test's file repeats all that came before."""
    val = saved(LOG[from_end(LOG) == 1], tmp_path / "val.csv")
    options = "--val-data", val, "--test-data", saved(LOG, tmp_path / "test.csv")
    apart, whole = trained(tmp_path / "a", LOG[from_end(LOG) > 1], *options), trained(tmp_path, LOG)
    assert_same_curve(apart, whole)
    assert metrics(apart, "test_loss") == metrics(whole, "test_loss")


def test_order_format_and_spelling_of_the_events_change_nothing(tmp_path, monkeypatch):
    plain = trained(tmp_path / "plain", LOG)
    monkeypatch.setattr(sorting, "_EVENTS_AT_ONCE", 50)
    other = pandas.concat([LOG, LOG[:40]]).sample(frac=1, random_state=0)
    other = other.assign(time=pandas.to_datetime(other.time, unit="s").dt.strftime("%d/%m/%Y"))
    for number in range(7):
        part = other[number::7].set_axis(["User ID", "SKU", "Day"], axis=1)
        saved(part, tmp_path / "parts" / f"{number}.{('csv', 'parquet', 'jsonl')[number % 3]}")
    names = "--user user_id --item sku --time day --data"
    command(EXACT, names, tmp_path / "parts", "--out", tmp_path / "run")
    assert identity(tmp_path / "run") == identity(plain)


def test_sort_on_disk_keeps_the_files_order_within_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "_EVENTS_AT_ONCE", 64)
    draws, events = np.random.default_rng(0), np.zeros(3000, sorting.EVENT)
    for name, size in (("user", 70), ("part", 2), ("time", 9), ("item", 12)):
        events[name] = draws.zipf(1.3, len(events)) % size - 5 * (name == "user")
    dropped = sorting.sort_events(np.array_split(events, 90), 2, tmp_path)
    frame = pandas.DataFrame(events).drop_duplicates(["user", "time", "item"])
    frame, found = frame.sort_values(["user", "part", "time"]), sorting.Events.mapped(tmp_path, 2)
    assert (dropped, found.items.tolist()) == (len(events) - len(frame), frame.item.tolist())
    sizes = pandas.crosstab(frame.user, frame.part)
    assert found.users.tolist() == sizes.index.tolist()
    assert np.diff(found.bounds).tolist() == sizes.to_numpy().tolist()


@pytest.mark.parametrize("style", ["sasrec", "hstu", "two-tower"])
@pytest.mark.parametrize("repeats", [False, True])
def test_packed_loss_is_the_cross_entropy_of_each_history_alone(style, repeats, tmp_path):
    """So no event sees a later one or another user's, and a served user is encoded as trained."""
    options = f"--model.style {style} --model.dropout 0 --negatives 99", "--repeats" * repeats
    recipe, model, _ = open_run(trained(tmp_path, LOG, *options), "cpu")
    (items, lengths, following), _ = recipe.own_splits()[0].batch(np.arange(4))
    recipe.begin_step(model, 1, 1)
    with torch.no_grad():
        found, expected = model.train()(items, lengths, following), 0
        vectors, sizes = model.eval().vectors(np.arange(60)), lengths[lengths > 0].tolist()
        for past, wanted in zip(
            *(x.flatten().split(sizes) for x in (items, following)), strict=True
        ):
            for count, target in enumerate(wanted, 1):
                logits = vectors @ model(past[None, :count], torch.tensor([[count]]))[0]
                logits[past[: count * (not repeats)]] = -torch.inf
                expected += F.cross_entropy(logits, target)
    assert len(sizes) > 4 and float(found) == pytest.approx(float(expected), rel=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sampled_softmax_has_autograds_gradients(dtype):
    inputs = [torch.randn(n, 8, dtype=dtype, requires_grad=True) for n in (40, 40, 30)]
    (users, wanted, others), bias = inputs, torch.randn(30, dtype=dtype)
    is_masked = torch.rand(40, 30) < 0.2
    is_masked[0] = True
    logits = (users @ others.T + bias).masked_fill(is_masked, -torch.inf)
    logits = torch.cat([(users * wanted).sum(1, keepdim=True), logits], 1)
    expected = F.cross_entropy(logits, torch.zeros(40, dtype=torch.int64), reduction="sum")
    found = rec_model._SampledSoftmax.apply(*inputs, bias, is_masked.numpy().nonzero())
    results = ([loss, *torch.autograd.grad(3 * loss, inputs)] for loss in (found, expected))
    torch.testing.assert_close(*results, atol=200 * torch.finfo(dtype).eps, rtol=1e-5)


def test_each_item_counts_once_among_the_negatives_on_average(tmp_path):
    data = saved(LOG, tmp_path / "log.csv")
    recipe = specify_command(
        words("rec", TINY, "--data", data, "--out", tmp_path / "r"), None
    ).recipe
    weights, times = np.zeros((2, 60))
    for draw in map(recipe._draw, range(3000)):
        weights[draw.negatives] += np.exp(draw.log_weights) / 3000
        times[draw.negatives] += 1
    assert weights == pytest.approx(1, abs=0.2)
    assert np.corrcoef(times, recipe.design.catalogue.popularity)[0, 1] > 0.9


RULES = "--table.admit-count 2 --table.max-age 2 --table.evict-every 1 --table.memory-mb 0.002"


@pytest.mark.parametrize(
    ("layout", "model", "split"),
    [
        ("dp=1", RULES, "--micro-batch 3"),
        ("ep=2", "--model.experts 4", "--micro-batch 3"),
        ("fsdp=2", "--model.style hstu --batch 3", "--micro-batch 1"),
        integration("dp=2", f"--model.style two-tower {RULES}", "--servers 2"),
        integration("dp=2,fsdp=2", "--model.experts 2", "--recompute"),
    ],
)
def test_layout_follows_one_process_across_a_resume(on, layout, model, split, tmp_path):
    tags = pandas.DataFrame({"item": [f"i{n}" for n in range(50)], "tag": np.arange(50) // 5})
    options = words(model, f"--join {saved(tags, tmp_path / 'items.csv')}:item")
    reference, run = trained(tmp_path, LOG, options), tmp_path / "split"
    options = words(EXACT, options, "--data", tmp_path / "log.csv", "--out", run)
    on(layout, command, options, split, f"--layout {layout} --stop-at 4")
    command(options)
    assert_same_curve(run, reference)
    for key in ("val_ndcg_10", "test_ndcg_10", "table_rows"):
        assert [x[key] for x in metrics(run, key)] == [x[key] for x in metrics(reference, key)]


def test_only_events_admit_an_item(tmp_path):
    """Every item is a negative in every step, and the rare ones have one event each."""
    rare = LOG.assign(item=LOG.item.where(LOG.index % 9 > 0, "rare" + LOG.index.astype(str)))
    run = trained(tmp_path, rare, "--negatives 999 --batch 12 --table.admit-count 3")
    command("export", run, "--embeddings item --out", tmp_path / "items.parquet")
    admitted = pandas.read_parquet(tmp_path / "items.parquet").item
    assert len(admitted) > 10 and not admitted.str.startswith("rare").any()


def test_run_ends_when_ndcg_stops_rising_and_keeps_the_best(tmp_path, capsys):
    run = trained(tmp_path, LOG, "--steps 200 --eval-every 1 --patience 2")
    figures = [line["val_ndcg_10"] for line in metrics(run, "val_loss")[1:]]
    first = metrics(run, "val_loss")[0]  # No item has a row yet, so popularity stands in.
    assert (first["val_loss"], first["val_hr_10"]) == (None, first["val_popular_hr_10"])
    assert len(figures) == np.argmax(figures) + 3 < 200
    capsys.readouterr()
    command("eval", run)
    assert json.loads(capsys.readouterr().out)["val_ndcg_10"] == max(figures)


def test_repeated_items_are_noticed_and_may_be_recommended(tmp_path, caplog):
    loyal = LOG.assign(item=LOG.groupby("user").item.transform("first"))
    assert metrics(trained(tmp_path / "a", loyal), "test_loss")[0]["test_hr_10"] == 0
    assert "100% of the held-out items" in caplog.text and "--repeats" in caplog.text
    assert metrics(trained(tmp_path / "b", loyal, "--repeats"), "test_loss")[0]["test_hr_10"] > 0.9


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (LOG.assign(user=LOG.index), "", "no user has more than one event"),
        (LOG.assign(item="i1"), "", "only one item"),
        (LOG[from_end(LOG) < 2], "", "too few events to hold some out by --split last"),
        (LOG.assign(time=5), "--split time", "only 1 different time"),
        (LOG.drop(columns="time"), "", "no column time (it has user, item); name it with --time"),
        (LOG, "--item sku", "no column sku"),
        (LOG.assign(time=LOG.time.mask(LOG.index == 7)), "", "line 9 has no time"),
        (LOG.assign(time="01/02/2024"), "", "time=date:dmy"),
        (LOG.assign(item="1.23457E+12"), "", "save the ids with all their digits"),
        (LOG, "--join users.csv:user", "give a table of the items"),
        (LOG, "--layout tp=2", "'dp=2' or 'fsdp=2' would work"),
    ],
)
def test_unusable_log_is_refused_with_the_cause(log, options, message, tmp_path):
    data = saved(log, tmp_path / "log.csv")
    assert message in refusal(EXACT, options, "--data", data, "--out", tmp_path / "run")


@pytest.mark.integration
def test_defaults_reach_the_published_level_on_beauty(shared_data, tmp_path):
    command("train rec --epochs 10 --data", shared_data / "beauty-events.csv.gz", "--out", tmp_path)
    (line,) = metrics(tmp_path, "test_loss")
    assert line["test_hr_10"] > 0.085 and line["test_ndcg_10"] > 0.048
