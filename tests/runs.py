"""Runs the shoal command, in this process or as a user would, and reads what it wrote."""

import json
import subprocess
import sys

import pytest
import torch

import shoal
from shoal.cli.entry import run
from shoal.recipes.registry import open_run

TINY_GPT = (
    "--seq-len 16 --vocab-size 300 --batch 8 --model.hidden 16 --model.layers 2 --model.heads 2 "
    "--model.experts 4 --model.expert-hidden 24"
)


def words(*parts):
    """Strings are split at spaces; paths and lists are kept whole."""
    lists = (p.split() if isinstance(p, str) else p if isinstance(p, list) else [p] for p in parts)
    return [str(word) for some in lists for word in some]


def command(*parts):
    assert run(words(*parts)) is None


def refusal(*parts):
    """The message with which the command is refused."""
    with pytest.raises(shoal.ShoalError) as caught:
        run(words(*parts))
    return str(caught.value)


def shell(*parts, timeout=240, **options):
    arguments = [sys.executable, "-m", *words(*parts)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, **options)


def metrics(folder, key="loss"):
    """The lines that have `key`: by default those of steps."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def weights(folder):
    return shoal.full_state_dict(open_run(folder, "cpu")[1])


def assert_same_curve(folder, reference, tolerance=1e-8):
    for key in ("loss", "grad_norm", "val_loss"):
        actual, expected = metrics(folder, key), metrics(reference, key)
        assert expected
        assert [line["step"] for line in actual] == [line["step"] for line in expected]
        # A step that fp16 skipped has no gradient norm.
        wanted = pytest.approx([line[key] or 0 for line in expected], rel=tolerance, abs=0)
        assert [line[key] or 0 for line in actual] == wanted, key


def assert_identical(folder, reference):
    assert_same_curve(folder, reference, tolerance=0)
    torch.testing.assert_close(weights(folder), weights(reference), rtol=0, atol=0)
