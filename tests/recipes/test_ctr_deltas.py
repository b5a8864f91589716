"""Deltas, and the service that takes them up."""

import http.client
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event

import numpy as np
import pytest
from pyarrow import parquet

import shoal
from tests.clicks import SMALL, plain_log, saved
from tests.runs import command, refusal, words

DAYS = range(1, 8)


def day_of(number, rows=400):
    """Users come and go."""
    day = plain_log(rows, number)
    return day.assign(user=[f"u{int(user[1:]) + 60 * number}" for user in day.user])


ROWS = [row for day in (0, *DAYS) for row in day_of(day, 8).to_dict("records")]


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """run-N for each day, with its full-N export, and delta-N since the day before."""
    folder = tmp_path_factory.mktemp("week")
    for day in (0, *DAYS):
        run, data = folder / f"run-{day}", saved(day_of(day), folder / f"{day}.csv")
        start = ["--init-from", folder / f"run-{day - 1}"] if day else SMALL
        rules = "--steps 7 --table.max-age 14 --table.evict-every 3"
        command("train ctr", start, rules, "--data", data, "--out", run)
        command("export", run, "--out", folder / f"full-{day}")
        if day:
            since = folder / (f"delta-{day - 1}" if day > 1 else "full-0")
            command("export", run, "--since", since, "--out", folder / f"delta-{day}")
    return folder


@pytest.fixture(scope="module")
def versions(week):
    return [shoal.ClickPredictor(week / f"run-{day}").score(ROWS) for day in (0, *DAYS)]


def rows_in(folder):
    table = parquet.read_table(folder / "table.parquet").to_pydict()
    return dict(zip(table["id"], table["weight"], strict=True))


@pytest.mark.parametrize("memory_mb", [None, 0.001])
def test_export_with_seven_deltas_scores_as_each_days_run(week, versions, memory_mb):
    predictor = shoal.ClickPredictor(week / "full-0", memory_mb=memory_mb)
    for day in DAYS:
        predictor.apply(week / f"delta-{day}")
        np.testing.assert_array_equal(predictor.score(ROWS), versions[day])
    assert predictor.identity == shoal.ClickPredictor(week / "run-7").identity


def test_delta_has_only_the_changed_and_the_removed_rows(week):
    old, new = rows_in(week / "full-4"), rows_in(week / "full-5")
    changed = {key: row for key, row in new.items() if old.get(key) != row}
    removed = parquet.read_table(week / "delta-5" / "removed.parquet")["id"].to_pylist()
    assert rows_in(week / "delta-5") == changed
    assert sorted(removed) == sorted(old.keys() - new.keys())
    assert removed
    assert len(changed) < 0.8 * len(new)


def test_wrong_repeated_or_damaged_delta_is_refused_and_changes_nothing(week, versions, tmp_path):
    predictor = shoal.ClickPredictor(week / "full-1")
    damaged = shutil.copytree(week / "delta-2", tmp_path / "damaged")
    shutil.copy(week / "delta-3" / "table.parquet", damaged)
    for delta, phrase in (
        (week / "delta-3", "is not next"),
        (week / "delta-1", "has been applied"),
        (week / "full-2", "is not a delta"),
        (damaged, "table.parquet fails its checksum"),
    ):
        with pytest.raises(shoal.ShoalError, match=phrase):
            predictor.apply(delta)
        np.testing.assert_array_equal(predictor.score(ROWS), versions[1])
    with pytest.raises(shoal.ShoalError, match="is a delta"):
        shoal.ClickPredictor(week / "delta-1")


def test_delta_needs_the_export_that_it_follows(week, tmp_path):
    options = "--since", week / "1.csv", "--out", tmp_path / "next"
    assert "leads to no full export" in refusal("export", week / "run-2", *options)
    assert not (tmp_path / "next").exists()


def day_that_gave(scores, versions):
    (day,) = (n for n, each in enumerate(versions) if np.allclose(scores, each, 1e-5, 0))
    return day


@contextmanager
def asking(score, versions):
    """Three threads ask all along. Each answer is wholly one day's, and none goes back a day."""
    enough = Event()

    def ask():
        days = [day_that_gave(score(), versions)]
        while not enough.is_set():
            days.append(day_that_gave(score(), versions))
        return days

    with ThreadPoolExecutor(3) as pool:
        threads = [pool.submit(ask) for _ in range(3)]
        try:
            yield
        finally:
            enough.set()
    for days in (thread.result() for thread in threads):
        assert days == sorted(days)
        assert days[0] < days[-1]


def test_request_sees_the_old_model_or_the_new(week, versions):
    predictor = shoal.ClickPredictor(week / "full-0")
    with asking(lambda: predictor.score(ROWS), versions):
        for day in DAYS:
            predictor.apply(week / f"delta-{day}")


@contextmanager
def serving(*options, token=""):
    arguments = [sys.executable, "-m", *words("shoal score", *options, "--port 0")]
    environment = os.environ | {"SHOAL_TOKEN": token}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            with ThreadPoolExecutor(1) as pool:
                line = pool.submit(next, (line for line in server.stdout if "Scoring on" in line))
                try:
                    host, port = line.result(180).split("//")[1].split(":")
                except TimeoutError:
                    server.kill()
                    raise
            assert host == "127.0.0.1"
            yield int(port)
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()


def request(port, body=None, headers=()):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        sent = json.dumps(body) if isinstance(body, dict) else body
        route = ("GET", "/health") if body is None else ("POST", "/score")
        connection.request(*route, sent, dict(headers))
        answer = connection.getresponse()
        return answer.status, json.load(answer)


def test_service_takes_up_deltas_in_the_order_of_their_bases_while_it_scores(
    week, versions, tmp_path
):
    shutil.copytree(week / "delta-1", tmp_path / "already")
    last = shoal.ClickPredictor(week / "full-7").identity
    with serving(week / "full-0", "--deltas", tmp_path) as port:

        def score():
            return request(port, {"rows": ROWS})[1]["scores"]

        assert day_that_gave(score(), versions) == 1
        with asking(score, versions):
            for day in (3, 2, 7, 4, 6, 5):
                shutil.copytree(week / f"delta-{day}", tmp_path / f"{9 - day}")
            deadline = time.monotonic() + 60
            while request(port)[1]["identity"] != last:
                assert time.monotonic() < deadline
                time.sleep(0.05)
        assert day_that_gave(score(), versions) == 7


TOKEN = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def port(week):
    with serving(week / "run-0", "--max-rows 100 --max-request-mb 1", token="sesame") as port:
        yield port


def test_requests_are_batched_and_a_bad_row_fails_only_its_own(port, versions):
    bodies = [{"rows": [row, row | {"price": "free"}][: 1 + n % 2]} for n, row in enumerate(ROWS)]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda body: request(port, body, TOKEN), bodies))
    assert [status for status, _ in answers] == [200, 400] * 32
    assert [a["scores"][0] for _, a in answers[::2]] == pytest.approx(versions[0][::2], rel=1e-5)
    assert all(a["error"].startswith("row 1: price is 'free'") for _, a in answers[1::2])
    health = request(port, None, TOKEN)[1]
    assert health["batches"] < health["requests"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "phrase"),
    [
        ({"rows": ROWS}, {}, 401, "Authorization: Bearer"),
        ({"rows": ROWS}, {"Authorization": "Bearer other"}, 401, "missing or wrong"),
        ("rows", TOKEN, 400, "not JSON"),
        ({"row": ROWS}, TOKEN, 400, "no list of rows"),
        ({"rows": [ROWS[0], 5]}, TOKEN, 400, "row 1 is not a dict"),
        ({"rows": [{"name": "x"}]}, TOKEN, 400, "row 0 has none of the model's columns"),
        ({"rows": ROWS * 2}, TOKEN, 413, "--max-rows"),
        ("", TOKEN | {"Content-Length": str(1 << 40)}, 413, "--max-request-mb"),
        ([b" " * (1 << 20), b" "], TOKEN, 413, "--max-request-mb"),
    ],
    ids=range(9),
)
def test_bad_request_is_answered_with_its_cause(port, body, headers, status, phrase):
    found, answer = request(port, body, headers)
    assert found == status
    assert phrase in answer["error"]
    assert request(port) == (200, {"status": "ok"})


def test_address_beyond_loopback_needs_a_token(week, monkeypatch):
    monkeypatch.delenv("SHOAL_TOKEN", raising=False)
    assert "SHOAL_TOKEN" in refusal("score", week / "full-0", "--host 0.0.0.0")
