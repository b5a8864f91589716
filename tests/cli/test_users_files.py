"""What the commands write, and what they leave alone."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shoal
from tests.runs import TINY_GPT, command, refusal

WEIGHTS = "model.safetensors"
ROWS = "label,café,n\n" + "".join(f"{n % 2},{'éè'[n % 2]}{n % 3},r{n}\n" for n in range(40))


@pytest.fixture(scope="module")
def runs(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "a.csv").write_text(ROWS, encoding="utf-8")
    np.savez(folder / "x.npz", x=np.ones((2, 1, 16), "f4"))
    before = os.umask(0o027)
    try:
        for name, options in {
            "ctr": ("--batch 8 --data", folder / "a.csv"),
            "gpt": (TINY_GPT, "--data", text),
            "fno": ("--preset tiny --grid 16 --val-limit 2",),
        }.items():
            command("train", name, *options, "--steps 2 --device cpu --out", folder / name)
            command("export", folder / name, "--out", folder / f"{name}-export")
    finally:
        os.umask(before)
    return folder


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def predict(runs, out, data="a.csv", options=""):
    command("predict", runs / "ctr", "--keep café n --data", runs / data, options, "--out", out)


def test_every_file_follows_the_umask(runs):
    modes = {p: p.stat().st_mode & 0o777 for p in runs.glob("*/**/*") if p.name != ".lock"}
    assert modes == {path: 0o750 if path.is_dir() else 0o640 for path in modes}
    assert any(path.suffix == ".safetensors" for path in modes)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        *((f"o.csv{packing}", pd.read_csv) for packing in ("", ".gz", ".bz2", ".xz")),
        ("o.csv.zst", lambda path: pd.read_csv(pa.input_stream(path))),
        ("o.monday", pd.read_csv),
        ("o.TSV", pd.read_table),
        ("o.parquet", pd.read_parquet),
        ("o.jsonl.gz", lambda path: pd.read_json(path, lines=True)),
        ("o.json", lambda path: pd.DataFrame(json.loads(path.read_text()))),
    ],
)
def test_scores_have_the_format_of_their_name(runs, tmp_path, name, read):
    predict(runs, tmp_path / name)
    rows, found = pd.read_csv(runs / "a.csv"), read(tmp_path / name)
    assert found[["café", "n"]].values.tolist() == rows[["café", "n"]].values.tolist()
    assert list(found.score) == pytest.approx(shoal.ClickPredictor(runs / "ctr").score(rows))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_fields_have_the_format_of_their_name(runs, tmp_path):
    for name in ("y.npy", "y.npz", os.devnull):
        command("predict", runs / "fno", "--data", runs / "x.npz", "--out", tmp_path / name)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.load(tmp_path / "y.npz")["y"])


@pytest.mark.parametrize(
    ("run", "data", "name"),
    [("ctr", "a.csv", "o.xlsx"), ("ctr", "a.csv", "o.parquet.gz"), ("fno", "x.npz", "o.csv")],
)
def test_format_that_is_not_written_is_refused(runs, tmp_path, run, data, name):
    words = "predict", runs / run, "--data", runs / data, "--out", tmp_path / name
    assert "end it in" in refusal(*words) and not listing(tmp_path)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".html"])
def test_links_and_pipes_are_written_through(runs, tmp_path, suffix):
    def write(out):
        command("report", runs / "ctr", "--out", out) if suffix == ".html" else predict(runs, out)

    plain, link, pipe, target = (tmp_path / f"{name}{suffix}" for name in "abcd")
    target.touch(0o600)
    link.symlink_to(target.name)
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        piped = pool.submit(pipe.read_bytes)
        for out in (pipe, plain, link):
            write(out)
    assert link.is_symlink() and pipe.is_fifo() and target.stat().st_mode & 0o777 == 0o600
    assert plain.read_bytes() == target.read_bytes() == piped.result()


def test_standard_output_is_added_to(runs, capfd):
    print("before", flush=True)
    predict(runs, "/dev/stdout")
    assert capfd.readouterr().out.startswith("before\ncafé,n,score\né0,r0,")


def test_encoding_reaches_every_command(runs, tmp_path, capsys):
    (excel := tmp_path / "excel.csv").write_text(ROWS, encoding="cp1252")
    training = "train ctr --batch 8 --steps 2 --device cpu --data", excel, "--out", tmp_path / "run"
    assert "excel.csv, line 1 " in (message := refusal(*training)) and "--encoding" in message
    command(*training, "--encoding cp1252")
    predict(runs, tmp_path / "a.csv")
    predict(runs, tmp_path / "b.csv", excel, "--encoding cp1252")
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()
    capsys.readouterr()
    for run in (runs / "ctr", tmp_path / "run"):
        command("eval", run)
        command("eval", run, "--data", runs / "a.csv")
        command("eval", run, "--data", excel, "--encoding cp1252")
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == lines[3:] and lines[1] == lines[2]
    for name, options in (("a", [runs / "a.csv"]), ("b", [excel, "--encoding=cp1252"])):
        command("prepare", options, "--vocab-size 270 --out", tmp_path / name)
    assert (tmp_path / "a.bin").read_bytes() == (tmp_path / "b.bin").read_bytes()


@pytest.mark.parametrize("run", ["ctr", "gpt", "fno"])
def test_export_replaces_an_earlier_one_and_nothing_else(runs, tmp_path, run):
    out = shutil.copytree(runs / f"{run}-export", tmp_path / "out")
    for name in ("model.safetensors.bak", "model-00001-of-00002.safetensors", "README.md"):
        (out / name).write_text("mine")
    before = listing(out)
    command(
        "train",
        run,
        "--steps 4 --out",
        later := shutil.copytree(runs / run, tmp_path / "run"),
    )
    command("export", later, "--out", out)
    after = listing(out)
    changed = {path.name for path in before if before[path] != after[path]}
    assert after.keys() == before.keys()
    of_ctr = {"dense.safetensors", "table.parquet", "model.json"}  # That has the model's identity.
    assert changed == (of_ctr if run == "ctr" else {WEIGHTS})


@pytest.mark.parametrize(
    ("words", "name"),
    [
        *(("export gpt --out {}", name) for name in ("config.json", "tokenizer.json", WEIGHTS)),
        *(("export ctr --out {}", name) for name in ("model.json", "table.parquet")),
        ("export fno --out {}", WEIGHTS),
        ("prepare a.csv --out {}/tokens", "tokens.bin"),
        ("train ctr --data a.csv --out {}", "report.html"),
    ],
)
def test_file_in_the_way_is_named_and_kept(runs, tmp_path, monkeypatch, words, name):
    monkeypatch.chdir(runs)
    (tmp_path / name).write_text('{"model_type": "mine"}')
    before = listing(tmp_path)
    assert name in refusal(words.format(tmp_path))
    assert listing(tmp_path) == before


def test_link_in_a_received_run_does_not_lead_the_report_to_another_file(runs, tmp_path):
    (mine := tmp_path / "index.html").write_text("mine")
    (page := shutil.copytree(runs / "ctr", tmp_path / "run") / "report.html").unlink()
    page.symlink_to(mine)
    assert "in the way" in refusal("report", page.parent)
    command("train ctr --steps 3 --out", page.parent)
    assert mine.read_text() == "mine"


def test_notes_in_a_checkpoint_outlast_it(runs, tmp_path):
    folder = shutil.copytree(runs / "ctr", tmp_path / "run") / "checkpoints"
    (folder / "step-000002" / "notes.txt").write_text("mine")
    command("train ctr --steps 3 --keep-checkpoints 1 --out", folder.parent)
    assert sorted(path.name for path in folder.iterdir()) == ["kept-000002", "step-000003"]
    assert listing(folder / "kept-000002") == {folder / "kept-000002" / "notes.txt": b"mine"}
