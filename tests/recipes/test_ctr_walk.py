"""The manual's walk from daily logs to a service, at 3% clicks."""

import re
import shlex
import time
from pathlib import Path

import numpy as np
import pytest

from tests.clicks import rare_clicks, saved
from tests.recipes.test_ctr_deltas import request, serving
from tests.runs import command, metrics

WALK = (Path(__file__).parents[2] / "docs" / "serving.md").read_text().split("\n## ")[0]


def day(number, rows):
    """A tenth of each day's users and items are new."""
    log, chance = rare_clicks(rows, number)
    draws = np.random.default_rng(100 + number)
    user, item = (x + (x % 10 == 0) * 10_000 * number for x in (log.user, log.item))
    seen = [draws.integers(500, size=size).tolist() for size in draws.integers(4, size=rows)]
    price = draws.lognormal(2, 1, rows).round(2)
    log = log.assign(user="u" + user.astype(str), item=item, seen=seen, price=price)
    return log.rename(columns={"label": "click"}), chance.mean()


@pytest.mark.integration
def test_service_is_calibrated_on_each_next_day(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        saved(day(number, 100_000)[0], tmp_path / f"logs/day=2024-03-0{number}/part.parquet")
    lines = re.findall(r"^shoal (.*?)(?: &)?$", WALK.replace("\\\n", ""), re.MULTILINE)
    train, export, score, retrain, ship = map(shlex.split, lines)
    command(train)
    command(export)
    (tmp_path / "deltas").mkdir()

    def calibration(port, number):
        log, rate = day(number, 10_000)
        status, answer = request(port, {"rows": log.drop(columns="click").to_dict("records")})
        assert status == 200, answer
        return np.mean(answer["scores"]) / rate

    with serving(*score[1:]) as port:
        assert request(port, re.search(r"-d '(.*)'", WALK)[1])[0] == 200
        assert calibration(port, 2) == pytest.approx(1, abs=0.1)
        command(retrain)
        command(ship)
        deadline = time.monotonic() + 60
        while not request(port)[1]["last_delta"]:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert calibration(port, 3) == pytest.approx(1, abs=0.1)
    (first,) = metrics(tmp_path / "runs" / "02", "val_calibration")
    assert first["val_calibration"] == pytest.approx(1, abs=0.1)
