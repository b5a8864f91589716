"""A predictor gives the model's scores or refuses: after damage, a fork, or a request's mistake."""

import json
import multiprocessing
import shutil
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import parquet

import shoal
from shoal.recipes.ctr.design import ClickDesign
from shoal.recipes.recsys import Follower
from shoal.recipes.recsys.deltas import export_delta
from shoal.recipes.recsys.export import Trained
from tests.clicks import SMALL, plain_log, saved
from tests.runs import command, refusal

STORED = Path(__file__).parents[1] / "formats"
ROWS = plain_log(400, 9).drop(columns="label").to_dict("records")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The runs a, b and c of three days, the export `model` of the first, and `delta` to b."""
    folder = tmp_path_factory.mktemp("runs")
    for day, name in enumerate("abc"):
        start = ["--init-from", folder / "ab"[day - 1]] if day else SMALL
        data = saved(plain_log(400, day), folder / f"{name}.csv")
        command("train ctr", start, "--steps 4 --data", data, "--out", folder / name)
    command("export", folder / "a", "--out", folder / "model")
    command("export", folder / "b", "--since", folder / "model", "--out", folder / "delta")
    return folder


@pytest.fixture(scope="module")
def scores(runs):
    return {name: shoal.ClickPredictor(runs / name).score(ROWS) for name in "abc"}


def damaged_copies(source, folder):
    """Yield a folder again and again, each time with another bit of another file changed."""
    shutil.copytree(source, folder)
    for path in sorted(folder.iterdir()):
        whole = path.read_bytes()
        digits = [place for place, byte in enumerate(whole) if chr(byte) in "0123456789"]
        places = digits if path.name in ("model.json", "delta.json") else range(len(whole))
        for place in [*places[:: 1 + len(places) // 40], places[0]]:
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            yield folder
        path.write_bytes(whole)


def test_export_with_any_bit_changed_is_refused(runs, tmp_path):
    for folder in damaged_copies(runs / "model", tmp_path / "model"):
        with pytest.raises(shoal.ShoalError, match="is damaged"):
            shoal.ClickPredictor(folder)


def test_delta_with_any_bit_changed_is_refused_and_changes_nothing(runs, scores, tmp_path):
    predictor = shoal.ClickPredictor(runs / "model")
    for folder in damaged_copies(runs / "delta", tmp_path / "delta"):
        with pytest.raises(shoal.ShoalError, match=r"is damaged|upgrade Shoal"):
            predictor.apply(folder)
    np.testing.assert_array_equal(predictor.score(ROWS), scores["a"])


def test_export_without_checksums_is_checked_against_its_identity(runs, tmp_path):
    mixed = shutil.copytree(STORED / "version-3" / "ctr-export", tmp_path / "mixed")
    shutil.copy(STORED / "version-3" / "ctr-delta" / "dense.safetensors", mixed)
    with pytest.raises(shoal.ShoalError, match="weights are not those of the model"):
        shoal.ClickPredictor(mixed)
    assert "is damaged" in refusal("export", runs / "b", "--since", mixed, "--out", tmp_path / "d")


def in_a_fork(work):
    """Return a function that lets the child do its work, and returns its exit code."""
    forks = multiprocessing.get_context("fork")
    go = forks.Event()
    child = forks.Process(target=lambda: go.wait(60) and work(), daemon=True)
    child.start()

    def finish():
        go.set()
        child.join(60)
        child.kill()
        return child.exitcode

    return finish


def test_forked_predictors_keep_their_own_rows_on_disk(runs, scores):
    predictor = shoal.ClickPredictor(runs / "model", memory_mb=0.001)

    def scores_as(name):
        for rows in (slice(None), slice(None, None, -1)):
            np.testing.assert_allclose(predictor.score(ROWS[rows]), scores[name][rows], rtol=1e-5)

    def moves_on():
        scores_as("a")
        predictor.apply(runs / "delta")
        scores_as("b")

    moving, staying = in_a_fork(moves_on), in_a_fork(lambda: scores_as("a"))
    assert moving() == 0
    moves_on()
    assert staying() == 0


def test_predictor_is_forked_while_its_threads_are_at_work(runs, scores):
    predictor, enough = shoal.ClickPredictor(runs / "model", memory_mb=0.001), threading.Event()
    threads = torch.get_num_threads()

    def child():
        predictor.apply(runs / "delta")
        np.testing.assert_allclose(predictor.score(ROWS * 30)[:400], scores["b"], rtol=1e-5)

    def keep_scoring():
        while not enough.is_set():
            predictor.score(ROWS)

    busy = threading.Thread(target=keep_scoring)
    try:
        torch.set_num_threads(2)
        predictor.score(ROWS * 30)  # OpenMP starts its team.
        busy.start()
        assert [in_a_fork(child)() for _ in range(2)] == [0, 0]
    finally:
        enough.set()
        busy.join(60)
        torch.set_num_threads(threads)


def test_rows_that_all_lack_a_column_are_refused(runs, tmp_path):
    predictor = shoal.ClickPredictor(runs / "model")
    renamed = [{"user": "u1", "item_id": item, "price": 1} for item in range(3)]
    with pytest.raises(shoal.ShoalError, match=r"no column item \(it has user, item_id, price\)"):
        predictor.score(renamed)
    with pytest.raises(shoal.ShoalError, match="no column item"):
        predictor.score([{}])
    empty = predictor.score({"user": ["u1"], "item": [None], "price": [1]})[0]
    assert predictor.score([{"user": "u1", "Item": None, "price": 1}])[0] == empty
    assert predictor.score([{"user": "u1", "price": 1}, ROWS[0]])[0] == pytest.approx(empty)
    (folder := tmp_path / "day").mkdir()
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in renamed))
    for data in (folder, folder / "a.jsonl"):
        out = tmp_path / "scores.csv"
        assert "no column item" in refusal("predict", runs / "a", "--data", data, "--out", out)
        assert not out.exists()


def test_model_of_sparse_records_scores_any_of_them_alone(tmp_path):
    records = [
        {"label": n % 2, "user": f"u{n % 5}"}
        | ({"coupon": "ab"[n % 2], "price": n / 7} if n % 3 else {})
        for n in range(90)
    ]
    (data := tmp_path / "log.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    command("train ctr", SMALL, "--steps 2 --data", data, "--out", tmp_path / "run")
    predictor = shoal.ClickPredictor(tmp_path / "run")
    assert predictor.score(records[:1])[0] == pytest.approx(predictor.score(records)[0])
    with pytest.raises(shoal.ShoalError, match="no column user"):
        predictor.score([{"coupon": "a"}])


def test_one_long_cell_does_not_multiply_memory_by_the_rows(runs, scores, tmp_path):
    """Padded, these rows would take 640 MB."""
    predictor, long = shoal.ClickPredictor(runs / "model"), ROWS[0] | {"user": ["u1"] * 20_000}
    rows = [*ROWS * 5, long, *ROWS * 5]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    expected = [*scores["a"]] * 5 + [*predictor.score([long])] + [*scores["a"]] * 5
    tracemalloc.start()
    try:
        found = predictor.score(rows)
        command("predict", runs / "a", "--data", data, "--out", out := tmp_path / "out.parquet")
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()
    assert found == pytest.approx(expected, rel=1e-5)
    assert parquet.read_table(out)["score"].to_pylist() == pytest.approx(expected, rel=1e-5)


class Following:
    """A service's predictor and its folder of deltas."""

    def __init__(self, runs, scores, folder):
        self.runs, self.scores, self.folder = runs, scores, folder
        folder.mkdir()
        self.start()

    def start(self):
        self.predictor = shoal.ClickPredictor(self.runs / "model")
        self.follower = Follower(self.predictor, self.folder)

    def export(self, run, name, since=None):
        since = since or self.folder
        command("export", self.runs / run, "--since", since, "--out", self.folder / name)

    def state(self):
        """Return the run whose scores it gives, its last delta, and those that wait."""
        self.follower.catch_up()
        found, health = self.predictor.score(ROWS), self.follower.health()
        (run,) = (name for name, each in self.scores.items() if np.array_equal(found, each))
        return run, health["last_delta"], [each["delta"] for each in health["waiting"]]


@pytest.fixture
def service(runs, scores, tmp_path):
    """It has taken up 02, from a to b."""
    following = Following(runs, scores, tmp_path / "deltas")
    assert following.state() == ("a", None, [])
    following.export("b", "02", runs / "model")
    assert following.state() == ("b", "02", [])
    return following


def test_rollback_sticks_through_moves_copies_and_restarts(service, tmp_path):
    service.export("c", "stray", service.runs / "model")
    (service.folder / "02").rename(tmp_path / "aside")
    assert service.state() == ("b", "02", ["stray"])
    (tmp_path / "aside").rename(service.folder / "02")
    service.export("a", "03", service.folder / "02")
    assert service.state() == ("a", "03", [])
    shutil.copytree(service.folder / "02", service.folder / "copy")
    assert service.state() == ("a", "03", [])
    service.start()
    assert service.state() == ("a", "03", [])
    for run, name in (("b", "00"), ("c", "04"), ("b", "01")):
        service.export(run, name)
        assert service.state() == (run, name, [])
        service.start()
        assert service.state() == (run, name, [])


def test_rollback_that_comes_before_the_bad_delta_keeps_it_out(service, tmp_path):
    service.export("a", "03")
    (service.folder / "02").rename(tmp_path / "late")
    service.start()
    assert service.state() == ("a", "03", [])
    (tmp_path / "late").rename(service.folder / "02")
    assert service.state() == ("a", "03", [])


def test_delta_of_another_base_waits_until_a_later_one_is_applied(service, runs):
    service.export("c", "03", runs / "model")
    assert service.state() == ("b", "02", ["03"])
    out = service.folder / "04"
    assert "no one end (02, 03)" in refusal(
        "export", runs / "c", "--since", out.parent, "--out", out
    )
    service.export("c", "04", service.folder / "02")
    assert service.state() == ("c", "04", [])


@pytest.mark.parametrize("name", ["table.parquet", "delta.json"])
def test_damaged_or_half_copied_rollback_waits_until_it_is_whole(service, name):
    service.export("a", "03")
    whole = (path := service.folder / "03" / name).read_bytes()
    path.unlink()
    assert service.state() == ("b", "02", ["03"])
    path.write_bytes(whole[:-9])
    assert service.state() == ("b", "02", ["03"])
    path.write_bytes(whole)
    assert service.state() == ("a", "03", [])


def test_delta_of_version_1_is_followed_and_can_be_rolled_back(tmp_path):
    def identity_in(path):
        return json.loads(path.read_text())["identity"]

    model = shutil.copytree(STORED / "version-3" / "ctr-export", tmp_path / "ctr-export")
    old = shutil.copytree(STORED / "version-3" / "ctr-delta", tmp_path / "ctr-delta")
    follower = Follower(predictor := shoal.ClickPredictor(model), tmp_path)
    follower.catch_up()
    assert predictor.identity == identity_in(old / "delta.json")
    export_delta(Trained.in_export(model, ClickDesign), tmp_path, tmp_path / "back")
    shutil.copytree(old, tmp_path / "again")
    follower.catch_up()
    assert predictor.identity == identity_in(model / "model.json")
    assert not follower.health()["waiting"]


def test_delta_never_replaces_one_that_it_follows(service, runs):
    service.export("c", "03")
    for out in (service.folder / "02", service.folder / "03", service.folder):
        options = "--since", service.folder, "--out", out
        assert "name a new folder" in refusal("export", runs / "a", *options)
