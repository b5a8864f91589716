"""Without --micro-batch, a run that may not fit gets one that does."""

import tomllib
from unittest import mock

import pytest

from shoal.devices import CPU
from shoal.jobs import fitting
from tests.runs import TINY_GPT, assert_same_curve, command, words

LONG = "--seq-len 256 --batch 32 --steps 2 --precision fp64 --device cpu --val-limit 4"


def chosen(folder):
    stored = tomllib.loads((folder / "config.toml").read_text())
    return stored.get("micro_batch"), stored.get("recompute")


@pytest.fixture
def options(text):
    return words("train gpt", TINY_GPT, LONG, "--data", text)


def with_memory(mebibytes):
    return mock.patch.object(CPU, "_total_memory", lambda _: mebibytes << 20)


def test_a_small_run_waits_for_no_plan_and_a_given_micro_batch_stands(options, tmp_path):
    with mock.patch.object(fitting, "_planned") as planner:
        command(options, "--stop-at 1 --out", tmp_path / "a")
        with with_memory(1):
            command(options, "--stop-at 1 --micro-batch 9 --out", tmp_path / "b")
    assert not planner.called
    assert (chosen(tmp_path / "a"), chosen(tmp_path / "b")) == ((None, None), (9, None))


def test_little_memory_gives_smaller_passes_and_the_same_run(options, tmp_path):
    command(options, "--out", tmp_path / "whole")
    with with_memory(32):
        command(options, "--out", tmp_path / "fitted")
    assert 1 <= chosen(tmp_path / "fitted")[0] < 32
    assert_same_curve(tmp_path / "fitted", tmp_path / "whole")


@pytest.mark.integration
def test_the_choice_repeats_when_a_split_run_resumes_and_keeps_what_was_given(options, tmp_path):
    choices = []
    for stop in (1, 2):
        with with_memory(32):
            command(options, f"--layout ep=2 --recompute experts --stop-at {stop} --out", tmp_path)
        choices.append(chosen(tmp_path))
    assert choices[0] == choices[1] and choices[0][0] < 16 and choices[0][1] == "experts"
