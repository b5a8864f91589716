"""What the datasets library holds: saved folders, Arrow files, and a mock of the hub."""

import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pandas
import pyarrow as pa
import pytest
from datasets import Array3D, ClassLabel, Dataset, DatasetDict, Features, List

from shoal import ShoalError
from shoal.cli.train import specify_command
from shoal.data import existing_files, write_dataset
from shoal.data.records import records
from shoal.data.text import text_files
from shoal.recipes.ernie.exports import tag_names
from shoal.recipes.fno.data import Fields
from tests.clicks import SMALL, plain_log, saved
from tests.runs import TINY_GPT, command, metrics, refusal, shell, words

TEXTS = [{"text": f"Boat {number} leaves the café at {number % 7}."} for number in range(60)]


def rows_of(path):
    return [row for file in existing_files([path]) for row, _ in records(file, [""], None)]


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def fingerprints(out, *options):
    return specify_command(words(*options, "--out", out / "run"), None).fingerprints


def test_a_saved_data_set_is_read_in_order_and_again_when_it_changes(tmp_path):
    Dataset.from_list(TEXTS).save_to_disk(tmp_path / "set", num_shards=3)
    assert rows_of(tmp_path / "set") == TEXTS
    Dataset.from_list(TEXTS[:5]).save_to_disk(tmp_path / "set")  # The old shards stay beside it.
    assert rows_of(tmp_path / "set") == TEXTS[:5]


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files_of_both_formats_are_read(new, tmp_path):
    table = pa.Table.from_pylist(TEXTS)
    with new(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, 7)
    assert rows_of(tmp_path / "a.arrow") == TEXTS


def test_a_folder_gives_no_record_twice(tmp_path):
    json_lines(tmp_path / "a.jsonl", TEXTS)
    (tmp_path / "dataset_info.json").write_text("{}")
    for name in ("a.feather", "b.arrow", "cache-0f3a.arrow"):
        pandas.DataFrame(TEXTS).to_feather(tmp_path / name)
    assert [file.name for file in text_files([tmp_path])] == ["a.jsonl", "b.parquet"]


def test_a_selection_is_written_as_it_reads(tmp_path):
    rows = [{"label": n % 2, "messages": [{"role": "user", "content": str(n)}]} for n in range(9)]
    whole = Dataset.from_list(rows).cast_column("label", ClassLabel(names=["bad", "good"]))
    write_dataset(whole.select([7, 2, 2]).with_format("numpy"), tmp_path / "a.parquet", "data")
    assert rows_of(tmp_path / "a.parquet") == [rows[7], rows[2], rows[2]]


def test_a_dataset_dicts_splits_go_to_their_options(tmp_path):
    parts = {"train": TEXTS[:40], "validation": TEXTS[40:50], "test": TEXTS[50:], "extra": TEXTS}
    DatasetDict({n: Dataset.from_list(x) for n, x in parts.items()}).save_to_disk(tmp_path / "set")
    train, val = (json_lines(tmp_path / f"{n}.jsonl", parts[n]) for n in ("train", "validation"))
    spec = specify_command(
        words("gpt", TINY_GPT, "--data", tmp_path / "set", "--out", tmp_path / "a"), None
    )
    assert spec.fingerprints == fingerprints(
        tmp_path, "gpt", TINY_GPT, "--data", train, "--val-data", val
    )
    assert spec.config.test_data == (str(tmp_path / "set" / "test"),)
    with pytest.raises(ShoalError, match=r"has several splits; name one: .*set/validation"):
        rows_of(tmp_path / "set")


@pytest.mark.integration
def test_ctr_trains_joins_and_predicts_as_from_parquet(tmp_path):
    frames = {"log": plain_log(300), "items": pandas.DataFrame({"item": range(60), "kind": "a"})}
    for name, frame in frames.items():
        Dataset.from_pandas(frame).save_to_disk(tmp_path / name)
        saved(frame, tmp_path / f"{name}.parquet")
    for end in ("", ".parquet"):
        log, run = tmp_path / f"log{end}", tmp_path / f"run{end}"
        join = [f"{tmp_path}/items{end}:item"]
        command("train ctr", SMALL, "--steps 2 --data", log, "--join", join, "--out", run)
        command("predict", run, "--data", log, "--out", tmp_path / f"scores{end}.csv")
    assert (tmp_path / "scores.csv").read_text() == (tmp_path / "scores.parquet.csv").read_text()


def test_fields_in_columns_are_those_in_arrays(tmp_path):
    x, y = np.random.default_rng(0).random((2, 5, 1, 4, 3), np.float32)
    features = Features(dict.fromkeys("xy", Array3D((1, 4, 3), "float32")))
    Dataset.from_dict({"x": x, "y": y}, features).save_to_disk(tmp_path / "set")
    assert np.array_equal(Fields(existing_files([tmp_path / "set"]), "y").take(np.arange(5)), y)
    Dataset.from_dict({"x": [[1, 2], [3]]}).save_to_disk(tmp_path / "ragged")
    with pytest.raises(ShoalError, match=r"cannot read .*ragged"):
        Fields(existing_files([tmp_path / "ragged"]), "x")


def test_numbered_tags_keep_their_names(tmp_path):
    features = Features({"tags": List(ClassLabel(names=["O", "B-PER"]))})
    Dataset.from_dict({"tags": [[1, 0]]}, features).save_to_disk(tmp_path / "set")
    assert tag_names(*existing_files([tmp_path / "set"])) == {"tags": ["O", "B-PER"]}


def test_mistakes_name_the_path_and_the_cure(tmp_path, monkeypatch):
    def message(data):
        return refusal("train gpt", TINY_GPT, "--data", [data], "--out", tmp_path / "run")

    assert "write hf://NAME:SPLIT" in message("hf://owner/name")
    assert "gone.arrow does not exist" in message(tmp_path / "gone.arrow")
    Dataset.from_list(TEXTS).save_to_disk(tmp_path / "cut")
    os.truncate(next(tmp_path.glob("cut/*.arrow")), 900)
    assert f"{tmp_path / 'cut'} cannot be read" in message(tmp_path / "cut")
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "pip install 'shoal[datasets]'" in message(tmp_path / "cut")


class Hub(BaseHTTPRequestHandler):
    """Serves the data set owner/boats. It is the proxy too, so no request goes anywhere else."""

    def do_GET(self):
        path, files, commit = urlsplit(self.path).path, self.server.files, self.server.commit
        name, is_api = path.rpartition("/")[2], path.startswith("/api/datasets/owner/boats")
        status, body, headers = 200, b"", {"X-Repo-Commit": commit}
        listing = [
            {"type": "file", "path": n, "size": len(x), "oid": commit} for n, x in files.items()
        ]
        if is_api and path.endswith((f"/tree/{commit}", "/tree/main")):
            body = json.dumps(listing).encode()
        elif is_api and "/paths-info/" in path:
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            body = json.dumps([each for each in listing if each["path"] in asked]).encode()
        elif is_api and "/tree/" not in path:
            body = json.dumps({"id": "owner/boats", "sha": commit}).encode()
        elif path.startswith("/datasets/owner/boats/resolve/") and name in files:
            body, headers["ETag"] = files[name], hashlib.sha1(files[name]).hexdigest()
        else:
            status = 404
            headers["X-Error-Code"] = "EntryNotFound" if "boats" in path else "RepoNotFound"
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body), "Connection": "close"}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.integration
def test_a_run_on_the_hubs_data_keeps_its_commit_and_resumes_without_the_hub(tmp_path):
    train, val = (
        json_lines(tmp_path / "a.jsonl", TEXTS[:50]),
        json_lines(tmp_path / "b.jsonl", TEXTS[50:]),
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files = {"train.jsonl": train.read_bytes(), "test.jsonl": val.read_bytes()}
        hub.commit, address = "a" * 40, f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {
            **{
                k: v
                for k, v in os.environ.items()
                if not k.lower().endswith("_proxy") and k[:3] != "HF_"
            },
            **dict.fromkeys(("HF_ENDPOINT", "http_proxy", "https_proxy"), address),
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        start = words("shoal train gpt", TINY_GPT, "--steps 2 --stop-at 1 --out", tmp_path / "run")
        wrong = shell(start, "--data hf://owner/boats:dev", env=variables)
        data = "--data hf://owner/boats:train --val-data hf://owner/boats:test"
        done = shell(start, data, env=variables)
        hub.shutdown()
    assert wrong.returncode and "['train', 'test']" in wrong.stderr, wrong.stderr
    assert done.returncode == 0, done.stderr
    assert f"hf://owner/boats:train@{hub.commit}" in (tmp_path / "run/config.toml").read_text()
    done = shell("shoal train gpt --out", tmp_path / "run", env=variables)
    assert done.returncode == 0, done.stderr
    command(
        "train gpt", TINY_GPT, "--steps 2 --data", train, "--val-data", val, "--out", tmp_path / "b"
    )
    ours, expected = (metrics(tmp_path / name, "val_loss")[-1] for name in ("run", "b"))
    assert ours == pytest.approx(expected)
