"""What shoal score tells of itself, and how it stands up to strange and heavy traffic."""

import asyncio
import http.client
import json
import logging
import re
import resource
import select
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pandas
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.exceptions import HTTPException

import shoal
from shoal.recipes.recsys import service as service_module
from tests.clicks import SMALL
from tests.runs import command, words

ROW = {"user": "u1", "tags": "a|b", "price": 1.5}
HALF = b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n{"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The runs a and b, the first one's export, and an empty folder for deltas."""
    folder = tmp_path_factory.mktemp("service")
    rows = [(n % 2, f"u{n % 7}", "a|b" if n % 3 else "b", n / 7) for n in range(200)]
    pandas.DataFrame(rows, columns=["label", *ROW]).to_csv(data := folder / "log.csv", index=False)
    for name, steps in (("a", 4), ("b", 6)):
        command("train ctr", SMALL, f"--steps {steps} --data", data, "--out", folder / name)
    command("export", folder / "a", "--out", folder / "model")
    (folder / "deltas").mkdir()
    return folder


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if found := check():
            return found
        time.sleep(0.05)
    pytest.fail("it never happened")


class Running:
    def __init__(self, process, log):
        self.process, self.log = psutil.Process(process.pid), log
        found = eventually(lambda: re.search(r"Scoring on .*:(\d+)\n", log.read_text()), 180)
        self.port = int(found[1])

    def ask(self, path, body=None, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as link:
            link.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            answer = link.getresponse()
            text = answer.read().decode()
            is_json = answer.headers["content-type"] == "application/json"
            return answer.status, json.loads(text) if is_json else text

    def score(self, *rows, **headers):
        return self.ask("/score", {"rows": rows}, **headers)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 60)

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


@contextmanager
def running(log, *options):
    """With 128 open files at most."""
    limit = f"resource.setrlimit({resource.RLIMIT_NOFILE}, (128, 128))"
    program = f"import resource, runpy; {limit}; runpy.run_module('shoal', run_name='__main__')"
    arguments = [sys.executable, "-c", program, *words("score", *options, "--port 0")]
    with log.open("w") as out, subprocess.Popen(arguments, stdout=out, stderr=out) as process:
        try:
            yield Running(process, log)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def service(folder):
    options = "--max-request-mb 1 --allow-host scores.example --deltas", folder / "deltas"
    with running(folder / "log", folder / "model", *options) as service:
        yield service


def test_metrics_count_latency_errors_scores_and_each_columns_gaps(service):
    before = service.metrics()
    rows = ROW, ROW | {"user": "new", "tags": "a|x|y"}, {"user": "u2"}, ROW | {"tags": None}
    scores = service.score(*rows)[1]["scores"]
    assert service.score(ROW, ROW | {"price": "free"})[0] == 400
    after = service.metrics()
    rises = {key: value - before.get(key, 0) for key, value in after.items()}
    expected = {
        ("shoal_request_seconds_count",): 1,
        ("shoal_errors_total", "400"): 1,
        ("shoal_scores_total", "label"): 4,
        ("shoal_score_sum_total", "label"): pytest.approx(sum(scores)),
        ("shoal_ids_total", "user"): 4,
        ("shoal_ids_total", "tags"): 5,
        ("shoal_unseen_ids_total", "user"): 1,
        ("shoal_unseen_ids_total", "tags"): 2,
        ("shoal_cells_total", "price"): 4,
        ("shoal_absent_cells_total", "user"): 0,
        ("shoal_absent_cells_total", "tags"): 2,
        ("shoal_absent_cells_total", "price"): 1,
    }
    assert {key: rises[key] for key in expected} == expected
    share = after["shoal_unseen_ids_total", "tags"] / after["shoal_ids_total", "tags"]
    assert after["shoal_unseen_share", "tags"] == share


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:80", 200),
        ("Host", "[::1]:80", 200),
        ("Host", "Scores.Example", 200),
        ("Origin", "http://127.0.0.1:3000", 200),
        ("Host", "page.invalid:80", 403),
        ("Host", "127.0.0.1.page.invalid", 403),
        ("Host", "localhost.page.invalid", 403),
        ("Origin", "https://page.invalid", 403),
        ("Origin", "null", 403),
    ],
)
def test_web_pages_request_is_refused_on_every_path(service, header, value, status):
    answers = [service.ask(path, **{header: value}) for path in ("/health", "/metrics")]
    assert [found for found, _ in (*answers, service.score(ROW, **{header: value}))] == [status] * 3


def test_key_beside_the_rows_is_refused(service):
    status, answer = service.ask("/score", {"user": "u2", "rows": [ROW]})
    assert status == 400
    assert "'user' beside its rows" in answer["error"]


def test_health_names_the_last_delta_and_those_that_wait(service, folder):
    def export(run, since, name):
        command(
            "export", folder / run, "--since", folder / since, "--out", folder / "deltas" / name
        )

    def health():
        return service.ask("/health")[1]

    service.score(ROW)
    scored, began = service.metrics()["shoal_scores_total", "label"], time.time()
    export("b", "model", "02")
    eventually(lambda: health()["last_delta"] == "02")
    assert 0 <= health()["last_delta_age_seconds"] <= time.time() - began + 0.1
    assert health()["status"] == "ok"
    (folder / "deltas" / "cut").mkdir()
    (part := folder / "deltas" / "cut" / "table.parquet").touch()
    eventually(lambda: health()["status"] == "stale")
    assert [each["delta"] for each in health()["waiting"]] == ["cut"]
    service.score(ROW)
    assert service.metrics()["shoal_waiting_deltas",] == 1
    assert service.metrics()["shoal_scores_total", "label"] == scored + 1
    part.unlink()
    export("a", "deltas", "03")
    eventually(lambda: (health()["last_delta"], health()["status"]) == ("03", "ok"))
    assert health()["identity"] == shoal.ClickPredictor(folder / "a").identity


def test_idle_connections_make_way_and_leave_nothing_in_the_log(service):
    logged = service.log.read_text()
    with ExitStack() as stack:
        for number in range(200):
            stack.enter_context(service.connect()).sendall(HALF % 99 if number % 2 else b"")
        assert service.score(ROW)[0] == 200
    assert service.log.read_text() == logged


def test_endless_headers_end_their_connection(service):
    with service.connect() as link, pytest.raises(ConnectionError):
        link.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"x" * (32 << 20))


def test_large_requests_are_turned_away_while_many_are_held(service):
    with ExitStack() as stack:
        links = [stack.enter_context(service.connect()) for _ in range(9)]
        for link in links:
            link.sendall(HALF % (1 << 20) + b" " * 1_040_000)
        answered = select.select(links, [], [], 60)[0]
        assert answered[0].recv(100).startswith(b"HTTP/1.1 503")
        assert service.score(ROW)[0] == 200
    eventually(lambda: service.score(*[ROW] * 10_000)[0] == 200)


def answers_to(predictor, requests):
    """Of requests that all arrive before the first is scored."""

    async def ask():
        queue = service_module.Batches(predictor, 100, service_module.Tally())
        bodies = (bytearray(json.dumps({"rows": rows}).encode()) for rows in requests)
        return await asyncio.gather(*map(queue.score, bodies), return_exceptions=True)

    return [
        each.status_code if isinstance(each, HTTPException) else 200 for each in asyncio.run(ask())
    ]


def test_queue_is_bounded(folder):
    found = answers_to(shoal.ClickPredictor(folder / "model"), [[ROW]] * 1100)
    assert found == [200] * 1024 + [503] * 76


def test_request_cannot_borrow_a_column_from_its_batch(folder):
    requests = [ROW], [{"user": "u1", "price": 2}], [], [ROW]
    assert answers_to(shoal.ClickPredictor(folder / "model"), requests) == [200, 400, 200, 200]


def test_log_takes_ten_errors_in_a_minute():
    few = service_module._FewRecords()
    records = [logging.makeLogRecord({"created": second / 2}) for second in range(240)]
    assert [r.created for r in records if few.filter(r)] == [
        minute + n / 2 for minute in (0, 60) for n in range(10)
    ]


@pytest.mark.integration
def test_idle_half_sent_and_trickling_connections_are_timed_out(service):
    def is_ended(opening, trickle):
        with service.connect() as link:
            link.sendall(opening)
            link.settimeout(1)
            for _ in range(40):
                try:
                    link.sendall(trickle)
                    with suppress(TimeoutError):
                        if not link.recv(1000):
                            return True
                except ConnectionError:
                    return True
        return False

    def is_kept():
        with closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=60)) as link:
            for _ in range(13):
                link.request("GET", "/health")
                link.getresponse().read()
                time.sleep(1)
        return True

    cases = (b"", b""), (b"GET /", b"a"), (HALF % 99, b""), (HALF % 99, b" "), (b"", b"\r\n")
    with ThreadPoolExecutor(6) as pool:
        results = [pool.submit(is_kept), *(pool.submit(is_ended, *case) for case in cases)]
    assert [each.result() for each in results] == [True] * 6


@pytest.mark.integration
@pytest.mark.skipif(not Path("/proc").is_dir(), reason="only glibc is told to give memory back")
def test_memory_comes_back_after_a_large_request(folder):
    with running(folder / "large.log", folder / "model") as service:
        service.score(*[ROW | {"tags": [1, 2]}] * 300)  # It may compile a kernel for such lists.
        before = service.process.memory_info().rss
        rows = [ROW | {"tags": [*range(n, n + 60_000)]} for n in range(18)]
        wide = ROW | {f"K{n}": 0 for n in range(500_000)}
        for some, status in ((rows, 200), ([*rows, ROW | {"price": "free"}], 400), ([wide], 200)):
            assert service.score(*some)[0] == status
            eventually(lambda: service.process.memory_info().rss < before + (64 << 20), 10)
