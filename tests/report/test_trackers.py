"""--track, with the real libraries: wandb offline, and mlflow on a local store."""

import json
import shutil
import socket
import struct

import psutil
import pytest

from shoal.training import RunFolder, Trainer
from tests.runs import TINY_GPT, command, metrics, words


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        **{f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(text, tmp_path):
    options = "--val-limit 4 --checkpoint-every 2 --eval-every 2 --data", text
    return words("train gpt", TINY_GPT, *options, "--out", tmp_path / "run")


def curve(run, key):
    return [(line["step"], line[key]) for line in metrics(run, key)]


def senders():
    alive = (p for p in psutil.Process().children() if p.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "shoal.report.sending" in child.cmdline()]


def wandb_records(path):
    """Read wandb's file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, place)
        parts, place = parts + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""
        place += left if (left := -place % 32768) < 7 else 0


@pytest.mark.integration
def test_a_resumed_run_goes_on_in_the_same_tracked_runs(train, tmp_path):
    from mlflow import MlflowClient

    command(train, "--steps 4 --track wandb mlflow")
    shutil.rmtree(RunFolder(run := tmp_path / "run").checkpoint(4))  # As after a crash.
    first = curve(run, "loss")
    command("train gpt --steps 6 --out", run)
    assert senders() == []

    client = MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("shoal").experiment_id])
    assert (tracked.info.status, tracked.info.run_name) == ("FINISHED", "run")
    assert (tracked.data.params["steps"], tracked.data.tags["steps"]) == ("4", "6")
    found = client.get_metric_history(tracked.info.run_id, "loss")
    assert sorted((m.step, m.value) for m in found) == first + curve(run, "loss")[4:]
    found = client.get_metric_history(tracked.info.run_id, "val_loss")
    assert sorted(m.step for m in found) == [0, 2, 4, 6]

    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert len(files) == 2 and len({r.run.run_id for r in records if r.HasField("run")}) == 1
    rows = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        for record in records
    ]
    assert [(r["_step"], r["loss"]) for r in rows if "loss" in r] == first + curve(run, "loss")[4:]
    assert [r["_step"] for r in rows if "val_loss" in r] == [0, 2, 4, 6]


@pytest.mark.integration
def test_a_tracker_that_dies_gets_the_lines_after_a_resume(train, tmp_path, monkeypatch, caplog):
    from mlflow import MlflowClient

    step = Trainer.step

    def killing(self, number):
        for sender in senders() if number == 2 else ():
            sender.kill()
        return step(self, number)

    monkeypatch.setattr(Trainer, "step", killing)
    command(train, "--steps 4 --stop-at 3 --track mlflow")
    assert "--track mlflow has crashed" in caplog.text
    command(train)
    run_id = json.loads((tmp_path / "run/trackers/mlflow.json").read_text())["id"]
    found = MlflowClient().get_metric_history(run_id, "loss")
    assert sorted((m.step, m.value) for m in found) == curve(tmp_path / "run", "loss")


def test_a_tracker_that_hangs_is_left_behind(train, tmp_path, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        command(train, "--steps 2 --track mlflow --timeout 3")
    assert "--track mlflow has not answered for 3 seconds" in caplog.text
    assert RunFolder(tmp_path / "run").saved_steps() == [2] and senders() == []


def test_trackers_that_cannot_start_are_named_once(train, tmp_path, monkeypatch, caplog):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/mlflow.py").write_text("raise ImportError('No module named mlflow')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hidden"), prepend=":")
    monkeypatch.setenv("WANDB_PROJECT", "no/such:name")
    command(train, "--steps 2 --track wandb mlflow")
    assert caplog.text.count("--track wandb has failed (Invalid project name") == 1
    assert caplog.text.count("pip install 'shoal[mlflow]'") == 1
    assert RunFolder(tmp_path / "run").saved_steps() == [2]
