"""Each mistake is named, with its cure, before anything is written."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from shoal.cli.train import specify_command
from tests.runs import TINY_GPT, refusal, words


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--layout ep=3", "--layout ep=3 cannot split 4 experts; use ep=2 or 4."),
        (
            "--layout tp=4",
            "cannot split 2 key-value heads; use tp=1 or 2. On 4 process(es), 'dp=4', ",
        ),
        (
            "--layout pp=3",
            "there are 2; use a smaller pp. On 3 process(es), 'dp=3', 'fsdp=3' or 'cp=3'",
        ),
        ("--layout xp=2", "unknown axis 'xp'"),
        ("--layout dp2", "write it like dp=2,ep=2"),
        ("--layout dp=0", "sizes from 1 up"),
        ("--layout dp=2 --nproc 3", "but --nproc is 3"),
        ("--layout dp=16", "without a sample"),
        ("--layout ep=2 --model.experts 0", "has none"),
        ("--stesp 3", "has no option --stesp; did you mean --steps?"),
        ("--lr 3", "did you mean --optim.lr?"),
        ("--model.mtp 1", "did you mean --model.mtp-depth?"),
        ("--steps many", "--steps"),
        ("--steps 0", "--steps is 0"),
        ("--model.gate best", "naive"),
        ("--model.heads 3", "use a multiple of 6"),
        ("--model.top-k 5", "more than --model.experts 4"),
        ("--data missing.txt", "missing.txt does not exist"),
        ("--val-data missing.txt", "missing.txt does not exist"),
        ("--tokenizer ./missing.json", "does not exist"),
        ("--device tpu", "--device tpu is unknown"),
        ("--config missing.toml", "missing.toml cannot be read"),
    ],
)
def test_bad_option(text, tmp_path, options, phrase):
    out = tmp_path / "run"
    assert phrase in refusal("train gpt", TINY_GPT, "--data", text, "--out", out, options)
    assert not out.exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_absent_device_does_not_fall_back(tmp_path):
    assert "finds no CUDA device" in refusal("train gpt --device cuda --out", tmp_path)


def test_empty_file(tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    assert f"{empty} is empty" in refusal("train gpt --data", empty, "--out", tmp_path / "run")


def test_token_outside_the_vocabulary(tmp_path):
    np.savez(tmp_path / "a", ids=np.array([1, 2, 300, 4] * 50), lens=np.array([200]))
    message = refusal("train gpt", TINY_GPT, "--data", tmp_path / "a.npz", "--out", tmp_path / "r")
    assert "token 300 at position 2, outside the vocabulary of 300" in message


def test_folder_with_somebody_elses_files_is_not_overwritten(tmp_path):
    (tmp_path / "config.toml").write_text("mine = 1")
    assert "would overwrite its config.toml" in refusal("train gpt --out", tmp_path)


@pytest.mark.parametrize(
    ("toml", "phrase"),
    [
        ("[model]\nhiden = 8", "unknown key model.hiden; did you mean model.hidden?"),
        ('steps = "ten"', "steps is 'ten'; use a whole number"),
        ("\nsteps = ", "line 2"),
        ("format_version = 99", "format version 99"),
    ],
)
def test_bad_config_file(tmp_path, toml, phrase):
    (config := tmp_path / "my.toml").write_text(toml + "\n")
    message = refusal("train gpt --config", config, "--out", tmp_path / "run")
    assert "my.toml" in message
    assert phrase in message


def test_options_win_over_the_config_file(text, tmp_path):
    (config := tmp_path / "my.toml").write_text("steps = 7\nseed = 4\n[optim]\nweight-decay = 0")
    arguments = words("gpt --seed 5 --data", text, "--config", config, "--out", tmp_path / "run")
    settled = specify_command(arguments, None).config
    assert (settled.steps, settled.seed, settled.optim.weight_decay) == (7, 5, 0)


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("trian", "did you mean train?"),
        ("train gtp", "did you mean gpt?"),
        ("train --steps 3", "needs a recipe"),
        ("generate nowhere", "nowhere is not a run folder"),
        ("prepare a.txt", "--out"),
    ],
)
def test_bad_command(line, phrase):
    assert phrase in refusal(line)


@pytest.mark.parametrize("words", ["--help", "--version", "export --help", "doctor -h"])
def test_help_for_a_reader_that_has_left_is_no_error(words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        arguments = [sys.executable, "-m", "shoal", *words.split()]
        done = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
