"""A run goes on having the weights that it began with, whatever happens to their first home."""

import errno
import json
import os
import shutil

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file

from shoal.data import digests
from shoal.training import RunFolder
from tests import families
from tests.runs import command, metrics, refusal
from tests.tiers import integration
from tests.tuning import exported, publish_wrapper, tune

LORA = "--lora.rank 2"


@pytest.fixture
def base(tmp_path):
    return families.publish("llama", tmp_path / "base", num_hidden_layers=1)


@pytest.fixture
def assert_opens(capsys):
    """Asserts that a run still scores as it did when it ended."""

    def check(run):
        capsys.readouterr()
        command("eval", run)
        expected = metrics(run, "val_loss")[-1]["val_loss"]
        assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(expected, rel=1e-5)

    return check


@pytest.fixture
def no_links(monkeypatch):
    def link(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", link)


def flip_last_byte(file):
    """In place, and under the old date."""
    stat, data = file.stat(), file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("recipe", "stages"),
    [
        ("lm", [(LORA, "chats"), (LORA, "pairs")]),
        integration("gpt", [("", "chats"), ("--train norm", "chats"), ("", "pairs")]),
    ],
)
def test_a_run_outlives_all_that_it_came_from(base, recipe, stages, tmp_path, assert_opens):
    source = base
    for number, (options, data) in enumerate(stages):
        run = tune(recipe, source, tmp_path / f"run-{number}", options, data=data)
        shutil.rmtree(source)
        source = run
    command("train", recipe, "--branch-from", run, "--steps 3 --out", branch := tmp_path / "branch")
    moved = run.rename(tmp_path / "moved")
    assert_opens(moved)
    shutil.rmtree(moved)
    assert_opens(branch)
    exported(branch)


def test_weights_are_linked_and_not_copied(base, tmp_path):
    run = tune("lm", base, tmp_path / "run", LORA)
    assert (run / "origin/model/model.safetensors").samefile(base / "model.safetensors")
    assert f"the weights that {run} adapts" in refusal("export", run, "--out", base)


def test_without_links_pruning_and_exports_spare_a_base(base, tmp_path, no_links, assert_opens):
    first = tune("lm", base, tmp_path / "first", "--keep-checkpoints 1")
    model = exported(first)
    runs = [tune("lm", each, tmp_path / f"on-{each.name}", LORA) for each in (first, model)]
    for steps in (3, 4):
        command(f"train lm --steps {steps} --out", first)
    assert RunFolder(first).saved_steps() == [2, 4]
    assert f"the run {runs[1]} needs" in refusal("export", first, "--out", model)
    for run in runs:
        assert not list(run.glob("origin/**/rank-*"))
        assert_opens(run)


def test_no_export_replaces_what_a_run_keeps(base, tmp_path):
    first = tune("lm", base, tmp_path / "first")
    run = tune("lm", exported(first), tmp_path / "run", LORA)
    assert f"the run {run} needs" in refusal("export", first, "--out", run / "origin/model")


@pytest.mark.parametrize(("options", "data"), [(LORA, "chats"), ("", "pairs")])
def test_one_changed_bit_is_refused_until_a_sound_copy_is_named(
    base, options, data, tmp_path, assert_opens, monkeypatch
):
    monkeypatch.setattr(digests, "_CHUNK_BYTES", 1024)  # So that digests are remembered.
    run = tune("lm", base, tmp_path / "run", options, data=data)
    copy = shutil.copytree(base, tmp_path / "copy")
    flip_last_byte(base / "model.safetensors")
    assert f"in {base}, which have changed" in refusal("eval", run)
    origin = json.loads((run / "origin.json").read_text())
    (run / "origin.json").write_text(json.dumps(origin | {"model": str(copy)}))
    assert_opens(run)


def test_a_base_is_read_for_its_digest_only_once(base, tmp_path, monkeypatch):
    read, digest = [], digests.file_digest
    monkeypatch.setattr(digests, "_CHUNK_BYTES", 1024)
    monkeypatch.setattr(digests, "file_digest", lambda path: read.append(path) or digest(path))
    for name in ("one", "two"):
        exported(tune("lm", base, tmp_path / name, LORA))
    command("eval", tmp_path / "one")
    assert read == [base / "model.safetensors"]


def test_weights_that_an_export_only_copies_are_kept_and_checked(tmp_path):
    publish_wrapper(base := tmp_path / "base")
    tower = {
        k: x.clone() for k, x in load_file(base / "model.safetensors").items() if "visual" in k
    }
    run = tune("lm", first := tune("lm", base, tmp_path / "first"), tmp_path / "run")
    for folder in (base, first):
        shutil.rmtree(folder)
    written = load_file(exported(run) / "model.safetensors")
    torch.testing.assert_close({key: written[key] for key in tower}, tower, rtol=0, atol=0)
    flip_last_byte(run / "origin/model/model.safetensors")
    assert "which have changed" in refusal("export", run, "--out", tmp_path / "again")


def test_a_full_run_needs_no_base(base, tmp_path, assert_opens):
    run = tune("lm", base, tmp_path / "run")
    for folder in (base, run / "origin"):
        shutil.rmtree(folder)
    command("train lm --steps 3 --out", run)
    assert_opens(run)
    exported(tune("lm", run, tmp_path / "next", LORA), "--dtype bf16")


def test_a_hub_model_is_pinned_to_its_commit(tmp_path, monkeypatch, assert_opens):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    root, old, new = tmp_path / "models--shoal--moving", "a" * 40, "b" * 40
    for commit, layers in ((old, 1), (new, 2)):
        families.publish("llama", root / "snapshots" / commit, num_hidden_layers=layers)
    (root / "refs").mkdir()
    for name in ("main", "v1"):
        (root / "refs" / name).write_text(old)
    run = tune("lm", "shoal/moving", tmp_path / "run", LORA)
    (root / "refs/main").write_text(new)
    assert_opens(run)
    adapter = exported(run, "--adapter")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("shoal/moving", old)
    for source in ("shoal/moving@v1", f"shoal/moving@{old}"):
        again = tune("lm", source, tmp_path / source[-2:], LORA)
        assert metrics(again)[0]["loss"] == metrics(run)[0]["loss"]
    assert_opens(back := tune("lm", adapter, tmp_path / "back", "--optim.lr 0"))
    assert metrics(back)[0]["loss"] == pytest.approx(metrics(run, "val_loss")[-1]["val_loss"], 1e-5)


def test_a_branch_onto_another_kind_of_sample_is_refused(base, tmp_path):
    run = tune("lm", base, tmp_path / "run")
    (text := tmp_path / "text.txt").write_text("w1 w2 " * 50)
    message = refusal(
        "train lm --branch-from", run, "--steps 4 --data", text, "--out", tmp_path / "b"
    )
    assert f"--data has text, and {run} trained on chats" in message
