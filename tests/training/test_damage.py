"""Checkpoints that are damaged, too new, too large for the disk, or still being written."""

import errno
import json
import os
import shutil
import threading

import pytest

from shoal.checkpoint import saving
from shoal.training.run_folder import RunFolder
from shoal.training.trainer import Trainer
from tests.runs import TINY_GPT, assert_identical, command, refusal

OPTIONS = "--steps 6 --checkpoint-every 2"
WEIGHTS = "rank-00000.safetensors"


@pytest.fixture(scope="module")
def finished(text, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    command("train gpt", TINY_GPT, OPTIONS, "--data", text, "--out", out)
    return out


@pytest.fixture
def run(finished, tmp_path):
    return RunFolder(shutil.copytree(finished, tmp_path / "run"))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file", [WEIGHTS, "manifest.json"])
@pytest.mark.parametrize(
    "harm", [flip, lambda p: p.write_bytes(p.read_bytes()[:99]), lambda p: p.unlink()],
    ids=["flipped", "cut", "gone"],
)  # fmt: skip
def test_damaged_checkpoint_is_named_set_aside_and_redone(run, finished, file, harm, caplog):
    harm(run.checkpoint(6) / file)
    kept = {path.name: path.read_bytes() for path in run.checkpoint(6).iterdir()}
    command("train gpt --out", run.path)
    aside = run.path / "checkpoints" / "damaged-000006"
    assert all(part in caplog.text for part in (str(run.checkpoint(6)), file, str(aside)))
    assert {path.name: path.read_bytes() for path in aside.iterdir()} == kept
    assert_identical(run.path, finished)


def test_ranks_agree_on_the_checkpoint_to_fall_back_to(on, run):
    flip(run.checkpoint(6) / WEIGHTS)
    flip(run.checkpoint(4) / "manifest.json")
    on(2, command, "train gpt --layout ep=2 --stop-at 3 --out", run.path)
    assert run.saved_steps() == [2, 3]


def test_run_without_a_sound_checkpoint_is_left_untouched(run):
    for step in (2, 4, 6):
        flip(run.checkpoint(step) / WEIGHTS)
    assert "no checkpoint before it is sound" in refusal("train gpt --out", run.path)
    assert run.saved_steps() == [2, 4, 6]


def test_newer_format_is_refused_and_not_taken_for_damage(run):
    path = run.checkpoint(6) / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))
    assert f"{path} has format version 99" in refusal("train gpt --out", run.path)
    assert run.saved_steps() == [2, 4, 6]


def test_full_disk_is_named_and_harms_no_earlier_checkpoint(run, finished, monkeypatch):
    def fill(tensors, path):
        path.write_bytes(b"the first half")
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.rmtree(run.checkpoint(6))
    shutil.rmtree(run.checkpoint(4))
    with monkeypatch.context() as patch:
        patch.setattr(saving, "save_file", fill)
        message = refusal("train gpt --keep-checkpoints 1 --out", run.path)
    assert "step-000004: No space left on device" in message
    assert not list(run.path.glob("checkpoints/.*/*"))
    command("train gpt --out", run.path)
    assert_identical(run.path, finished)


@pytest.mark.parametrize("recipe", ["gpt", "ctr"])
def test_steps_go_on_during_a_save_and_do_not_leak_into_it(recipe, text, tmp_path, monkeypatch):
    options = (f"gpt {TINY_GPT} --data", text) if recipe == "gpt" else ("ctr --batch 64",)
    command("train", *options, OPTIONS, "--out", tmp_path / "calm")
    further, save_file, step = threading.Event(), saving.save_file, Trainer.step

    def late_save(*arguments):
        assert further.wait(60), "training waited for the save"
        save_file(*arguments)

    def noted_step(self, number):
        line = step(self, number)
        if number == 4:
            further.set()
        return line

    monkeypatch.setattr(saving, "save_file", late_save)
    monkeypatch.setattr(Trainer, "step", noted_step)
    command("train", *options, OPTIONS, "--out", tmp_path / "run")
    for later in (4, 6):
        shutil.rmtree(RunFolder(tmp_path / "run").checkpoint(later))
    command("train", recipe, "--out", tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "calm")


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("rate", ["--optim.lr", "--table.lr"])
def test_update_that_overflows_is_never_saved(tmp_path, rate):
    message = refusal(
        "train ctr --steps 9 --stop-at 1 --optim.warmup 0", rate, "1e39 --out", tmp_path
    )
    assert "is not finite after step 1" in message
    assert RunFolder(tmp_path).saved_steps() == []


@pytest.mark.parametrize("recipe", ["gpt --seq-len 4 --vocab-size 258", "ernie", "ctr"])
def test_one_changed_character_is_noticed_even_under_the_old_date(recipe, tmp_path):
    path = tmp_path / "data.txt"
    rows = ["label,user\n", *(f"{n % 2},{n % 7}\n" for n in range(9000))]
    path.write_text("".join(rows))
    small = "" if recipe == "ctr" else "--model.hidden 8 --model.heads 1 --model.layers 1"
    command("train", recipe, small, "--steps 2 --stop-at 1 --data", path, "--out", tmp_path / "run")
    rows[4322] = "1,3\n"
    stat = path.stat()
    path.write_text("".join(rows))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "is not the data that" in refusal("train", recipe.split()[0], "--out", tmp_path / "run")
