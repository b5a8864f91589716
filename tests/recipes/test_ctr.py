import csv
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import cache

import pandas
import psutil
import pytest
import torch
from pyarrow import parquet
from safetensors.numpy import load_file
from sklearn.metrics import log_loss, roc_auc_score

import shoal
from shoal.data.tabular.schema import Column, Schema
from shoal.recipes.ctr.builtin import generated_clicks
from shoal.recipes.ctr.config import ModelConfig
from shoal.recipes.ctr.model import ClickModel
from shoal.training.run_folder import RunFolder
from tests.runs import assert_same_curve, command, metrics, refusal, shell, words
from tests.tiers import integration

SMALL = "--batch 64 --model.hidden 16 --table.dim 4 --device cpu"
RULES = "--table.admit-count 2 --table.max-age 8 --table.evict-every 3"


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Four files of the generated log, of uneven lengths."""
    header, *rows = generated_clicks().read_text().splitlines(keepends=True)
    folder = tmp_path_factory.mktemp("days")
    for day, (start, stop) in enumerate(itertools.pairwise([0, 3000, 8001, 12_000, 14_000])):
        (folder / f"{day}.csv").write_text("".join([header, *rows[start:stop]]))
    return sorted(folder.iterdir())


def saved_table(folder):
    """Each id's whole record in the latest checkpoint, read as the format is documented."""
    checkpoint, records = RunFolder(folder).latest_checkpoint(), {}
    for file in json.loads((checkpoint / "manifest.json").read_text())["tables"]["ids.table"][
        "files"
    ]:
        page = load_file(checkpoint / file)
        for place, key in enumerate(page["id"].tolist()):
            records[key] = {name: values[place].tolist() for name, values in page.items()}
    return records


@pytest.fixture(scope="module")
def twenty_steps(days):
    return lambda precision: words(
        "train ctr",
        SMALL,
        RULES,
        f"--steps 20 --eval-every 10 --precision {precision} --data",
        *days[:2],
    )


@pytest.fixture(scope="module")
def one_process(twenty_steps, tmp_path_factory):
    @cache
    def run(precision):
        command(twenty_steps(precision), "--out", out := tmp_path_factory.mktemp(precision))
        return out

    return run


def attempt(on, addresses, trainers, count, *options):
    on(
        trainers,
        command,
        *options,
        f"--nproc {trainers} --servers",
        ",".join(addresses[:count]) or "0",
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-8), integration("fp32", 1e-5)])
@pytest.mark.parametrize(
    ("trainers", "count"), [(1, 3), integration(2, 0), (2, 2), integration(2, 3), (4, 1)]
)
def test_sync_mode_follows_one_process(
    on, addresses, twenty_steps, one_process, tmp_path, trainers, count, precision, tolerance
):
    attempt(
        on, addresses, trainers, count, twenty_steps(precision), "--micro-batch 20 --out", tmp_path
    )
    assert_same_curve(tmp_path, one_process(precision), tolerance)
    rows = [
        [line["table_rows"] for line in metrics(run)] for run in (tmp_path, one_process(precision))
    ]
    assert rows[0] == rows[1]


def test_run_resumes_on_other_trainers_and_servers(
    on, addresses, twenty_steps, one_process, tmp_path
):
    for trainers, count, stop in ((2, 3, 5), (1, 0, 10), (4, 2, 15), (2, 0, 20)):
        attempt(
            on,
            addresses,
            trainers,
            count,
            twenty_steps("fp64"),
            f"--stop-at {stop} --out",
            tmp_path,
        )
    assert_same_curve(tmp_path, one_process("fp64"))
    torch.testing.assert_close(saved_table(tmp_path), saved_table(one_process("fp64")))


@pytest.mark.parametrize(
    ("mode", "least"), [("sync", 0.700), integration("async", 0.69), integration("geo", 0.69)]
)
def test_insteval_on_two_trainers_and_two_servers(
    on, addresses, shared_data, tmp_path, mode, least
):
    train, test = (shared_data / f"insteval-{part}.csv.gz" for part in ("train", "test"))
    attempt(
        on,
        addresses,
        2,
        2,
        f"train ctr --epochs 1 --mode {mode} --data",
        train,
        "--val-data",
        test,
        "--out",
        tmp_path,
    )
    last = metrics(tmp_path, "val_auc")[-1]
    assert last["step"] == 115
    assert last["val_auc"] >= least
    assert last["val_loss"] <= 0.625
    command("predict", tmp_path, "--data", test, "--keep label --out", tmp_path / "scores.csv")
    scored = pandas.read_csv(tmp_path / "scores.csv")
    assert last["val_auc"] == pytest.approx(roc_auc_score(scored.label, scored.score), abs=1e-6)
    assert last["val_loss"] == pytest.approx(log_loss(scored.label, scored.score), abs=1e-6)


@pytest.mark.parametrize("style", ["deepfm", "wide-deep", "dnn"])
@pytest.mark.parametrize("name", ["paddlerec_criteo_slot.txt", "paddlerec_slot_dnn_demo.txt"])
def test_paddlerec_sample_trains_as_it_is(shared_data, tmp_path, name, style):
    command(
        f"train ctr --steps 15 --batch 32 --model.style {style} --data",
        shared_data / name,
        "--out",
        tmp_path,
    )
    assert metrics(tmp_path)[-1]["loss"] < 0.8 * metrics(tmp_path)[0]["loss"]


def test_deepfm_is_the_sum_of_its_three_terms():
    schema = Schema("label", (Column("a", "id"), Column("b", "id"), Column("x", "number")))
    table = shoal.sparse.Table(4, "normal(0, 1)", dtype=torch.float64)
    model = ClickModel(ModelConfig(hidden=(5,)), schema, table).double()
    for parameter in model.parameters():
        parameter.data.normal_()
    first, second, third = table.pull(torch.tensor([1, 2, 3]))
    rows, numbers = [first, second + third], torch.tensor([0.7, 0.0]).double()
    vectors = [row[:3] for row in rows] + [0.7 * model.number_vectors[0]]
    pairs = sum(u @ v for u, v in itertools.combinations(vectors, 2))
    linear = rows[0][3] + rows[1][3] + 0.7 * model.number_weights[0]
    deep = model.out(
        (model.deep[0].weight @ torch.cat([*rows, numbers]) + model.deep[0].bias).relu()
    )
    actual = model(torch.tensor([[1, 2, 3, 0]]), torch.tensor([[1, 2]]), numbers[None])
    torch.testing.assert_close(actual, pairs + linear + deep)


@pytest.fixture(scope="module")
def three_days(days, tmp_path_factory):
    runs = [tmp_path_factory.mktemp(f"day{day}") for day in range(3)]
    command("train ctr", SMALL, "--table.lr 0.1 --data", days[0], "--out", runs[0])
    for day in (1, 2):
        command(
            "train ctr --batch 64 --init-from",
            runs[day - 1],
            "--data",
            days[day],
            "--out",
            runs[day],
        )
    return runs


def test_daily_retraining_keeps_columns_ages_and_optimizer_state(three_days):
    assert len({(run / "columns.json").read_text() for run in three_days}) == 1
    first, last = saved_table(three_days[0]), saved_table(three_days[2])
    idle = [key for key in first if last[key]["last_step"] < len(metrics(three_days[0]))]
    assert len(idle) > 50
    assert all(last[key] == first[key] for key in idle)
    assert all(sum(last[key]["state"]) >= sum(first[key]["state"]) for key in first)
    steps = sum(len(metrics(run)) for run in three_days)
    assert max(record["last_step"] for record in last.values()) == steps - 1


def test_warm_started_model_improves_on_a_later_day(three_days, days, capsys):
    scores = []
    for run in three_days[::2]:
        command("eval", run, "--data", days[3])
        scores.append(json.loads(capsys.readouterr().out)["val_auc"])
    assert 0.6 < scores[0] < scores[1] - 0.01


def test_init_from_refuses_another_table(three_days, tmp_path):
    assert "--table.dim was 4" in refusal(
        "train ctr --table.dim 5 --init-from", three_days[0], "--out", tmp_path
    )


def test_predict_export_and_predictor_agree_in_order(three_days, days, tmp_path):
    run, frame = three_days[2], pandas.read_csv(days[3]).drop(columns="label")
    frame.loc[:1, "user"] = ["never seen", "=1+1"]
    frame.to_csv(tmp_path / "rows.csv", index=False)
    done = shell(
        "shoal predict",
        run,
        "--data",
        tmp_path / "rows.csv",
        "--keep user --keep item --out",
        tmp_path / "scores.csv",
    )
    assert done.returncode == 0, done.stderr
    written = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["user"] for row in written] == ["never seen", "'=1+1", *frame.user[2:]]
    expected = pytest.approx([float(row["score"]) for row in written], abs=1e-6)
    command("export", run, "--out", tmp_path / "model")
    assert len(parquet.read_table(tmp_path / "model" / "table.parquet")) == len(saved_table(run))
    records = frame.to_dict("records")
    for record in records[::2]:
        record["tags"] = record["tags"].split("|") if isinstance(record["tags"], str) else []
    for predictor in map(shoal.ClickPredictor, (run, tmp_path / "model")):
        before = len(predictor._version.model.ids.table)
        for rows in (frame, frame.to_dict("list"), records):
            assert predictor.score(rows).tolist() == expected
        assert 0 < predictor.score([records[0] | {"user": 2**64 - 1}])[0] < 1
        assert len(predictor._version.model.ids.table) == before


def test_predict_names_a_missing_column_and_leaves_no_file(three_days, tmp_path):
    (tmp_path / "rows.csv").write_text("user,item,site,tags\nu1,1,news,\n")
    message = refusal(
        "predict", three_days[0], "--data", tmp_path / "rows.csv", "--out", tmp_path / "out.csv"
    )
    assert "has no column price" in message
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--layout tp=2", "'dp=2' or 'fsdp=2' would work"),
        ("--servers here", "write HOST:PORT"),
        ("--table.init normal", "write normal(mean, std)"),
        ("--epochs 0", "above 0"),
    ],
)
def test_bad_option(tmp_path, options, phrase):
    assert phrase in refusal("train ctr --out", tmp_path, options)


@pytest.mark.integration
def test_killed_server_ends_the_run_with_one_error_and_it_resumes(on, addresses, days, tmp_path):
    """Most of its rows are on disk, and none of the unbroken run's."""
    options = words("train ctr", SMALL, "--steps 150 --checkpoint-every 20 --data", days[0])
    arguments = words(options, "--nproc 2 --servers 2 --timeout 20 --out", tmp_path / "run")
    arguments += ["--table.memory-mb", "0.005"]
    with subprocess.Popen(
        [sys.executable, "-m", "shoal", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            while not RunFolder(tmp_path / "run").saved_steps() and launcher.poll() is None:
                time.sleep(0.02)
            family = psutil.Process(launcher.pid).children(recursive=True)
            os.kill(next(p.pid for p in family if "serve" in p.cmdline()), signal.SIGKILL)
            _, errors = launcher.communicate(timeout=60)
        finally:
            launcher.kill()
    assert launcher.returncode == 1
    assert re.fullmatch(r"shoal: the server 127\.0\.0\.1:\d+ is not running; .*\n", errors)
    assert len(family) == 4
    _, alive = psutil.wait_procs(family, timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    for out in ("run", "unbroken"):
        attempt(on, addresses, 2, 2, options, "--out", tmp_path / out)
    assert_same_curve(tmp_path / "run", tmp_path / "unbroken", 1e-5)
    assert saved_table(tmp_path / "run") == saved_table(tmp_path / "unbroken")
