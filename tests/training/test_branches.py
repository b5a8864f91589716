"""Branches, kept checkpoints, each corpus's loss and the test split."""

import json

import numpy as np
import pytest

from shoal.cli.train import specify_command
from shoal.report.history import History
from shoal.training import RunFolder
from tests.runs import (
    TINY_GPT,
    assert_identical,
    assert_same_curve,
    command,
    metrics,
    refusal,
    words,
)


@pytest.fixture(scope="module")
def options(text):
    return words("train gpt", TINY_GPT, "--precision fp64 --val-limit 4 --data", text)


@pytest.fixture(scope="module")
def trunk(options, tmp_path_factory):
    keeping = "--keep-every 4 --keep-checkpoints 1 --checkpoint-every 1"
    schedule = "--steps 10 --optim.schedule wsd --optim.warmup 2"
    command(options, schedule, keeping, "--out", out := tmp_path_factory.mktemp("trunk"))
    return RunFolder(out)


@pytest.fixture(scope="module")
def other(text, tmp_path_factory):
    (path := tmp_path_factory.mktemp("other") / "back.txt").write_text(text.read_text()[::-1])
    return path


def test_every_nth_checkpoint_stays(trunk):
    assert trunk.saved_steps() == [4, 8, 10]


def test_a_cool_down_equals_a_run_that_had_that_schedule(on, options, trunk, tmp_path):
    short = "--steps 8 --optim.decay-share 0.5 --optim.final-ratio 0"
    command(options, "--optim.schedule wsd --optim.warmup 2", short, "--out", tmp_path / "whole")
    branch, before = words("train gpt --branch-from", trunk.checkpoint(4)), metrics(trunk.path)
    for stop in (6, 8):
        command(branch, short, f"--stop-at {stop} --out", tmp_path / "branch")
    assert_identical(tmp_path / "branch", tmp_path / "whole")
    on(2, command, branch, short, "--layout ep=2 --out", tmp_path / "split")
    assert_same_curve(tmp_path / "split", tmp_path / "whole")
    assert (metrics(trunk.path), trunk.saved_steps()) == (before, [4, 8, 10])


def test_a_branch_takes_another_mixture_with_each_corpus_loss(trunk, text, other, tmp_path):
    mixture = words("--data", text, other, "--data-weights 1 1 --steps 6 --out", tmp_path)
    command("train gpt --branch-from", trunk.checkpoint(4), mixture)
    assert metrics(tmp_path)[:4] == metrics(trunk.path)[:4]
    assert metrics(tmp_path)[4]["loss"] != metrics(trunk.path)[4]["loss"]
    line = metrics(tmp_path, "val_loss")[-1]
    assert line["val_loss_back"] > line["val_loss_sentences"]
    assert line["val_loss_back"] + line["val_loss_sentences"] == pytest.approx(2 * line["val_loss"])


@pytest.mark.parametrize(
    ("change", "phrase"),
    [("--batch 4", "--batch was 8"), ("--steps 4", "more --steps"), ("--optim.beta1 0", "beta1")],
)
def test_a_branch_refuses_other_changes(trunk, change, phrase, tmp_path):
    message = refusal("train gpt --branch-from", trunk.checkpoint(4), change, "--out", tmp_path)
    assert phrase in message


@pytest.fixture(scope="module")
def overfitted(options, tmp_path_factory):
    """A run with --keep-best that was resumed, and the line of its best evaluation."""
    run = tmp_path_factory.mktemp("overfitted")
    (other := run / "digits.txt").write_text("0123456789" * 9)  # Ever less likely.
    keeping = "--keep-best --keep-checkpoints 1 --eval-every 1 --optim.lr 0.03 --steps 12"
    for stop in (9, 12):
        command(options, keeping, "--val-data", other, f"--stop-at {stop} --out", run)
    return RunFolder(run), min(metrics(run, "val_loss")[1:], key=lambda line: line["val_loss"])


def test_the_best_checkpoint_stays_across_a_resume(overfitted):
    run, best = overfitted
    assert best["step"] < 9
    assert run.saved_steps() == [best["step"], 12]


def test_patience_ends_the_run_for_good_and_tests_its_best_model(options, overfitted, tmp_path):
    whole, best = overfitted
    other = whole.path / "digits.txt"
    run = words(options, "--eval-every 1 --optim.lr 0.03 --steps 12 --val-data", other)
    run += words("--test-data", other, "--out", tmp_path)
    for more in (f"--patience 2 --stop-at {best['step'] + 1}", "", ""):
        command(run, more)
    assert metrics(tmp_path)[-1]["step"] == best["step"] + 2
    (tested,) = metrics(tmp_path, "test_loss")
    assert tested["test_loss"] == pytest.approx(best["val_loss"])
    command(run, "--patience 3")
    assert metrics(tmp_path, "val_loss") == metrics(whole.path, "val_loss")[: best["step"] + 4]


def test_commands_take_the_best_checkpoint_and_say_so(overfitted, text, tmp_path, capsys, caplog):
    run, best = overfitted

    def val_loss(folder):
        capsys.readouterr()
        command("eval", folder)
        return json.loads(capsys.readouterr().out)["val_loss"]

    assert val_loss(run.path) == pytest.approx(best["val_loss"])
    last = metrics(run.path, "val_loss")[-1]["val_loss"]
    assert val_loss(run.checkpoint(12)) == pytest.approx(last)
    still = words("--optim.lr 0 --steps 1 --data", text, "--val-data", run.path / "digits.txt")
    for use in (
        words("generate", run.path, "--max-tokens 1"),
        words("export", run.path, "--out", tmp_path / "model"),
        words("train gpt --init-from", run.path, still, "--out", tmp_path / "next"),
    ):
        caplog.clear()
        with caplog.at_level("INFO", "shoal"):
            command(use)
        assert f"best evaluation, {run.checkpoint(best['step'])}" in caplog.text
    assert val_loss(tmp_path / "next") == pytest.approx(best["val_loss"], rel=1e-5)
    command("export", run.checkpoint(best["step"]), "--out", tmp_path / "named")
    assert (
        len({(tmp_path / f"{n}/model.safetensors").read_bytes() for n in ("model", "named")}) == 1
    )


def test_only_the_end_sees_the_test_data(options, other, tmp_path, capsys):
    command(options, "--steps 4 --eval-every 2 --test-data", other, "--out", tmp_path)
    (line,) = metrics(tmp_path, "test_loss")
    capsys.readouterr()
    command("eval", tmp_path, "--data", other)
    assert line["step"] == 4
    assert line["test_loss"] == pytest.approx(json.loads(capsys.readouterr().out)["val_loss"])


def test_a_test_share_is_in_no_other_split(options, tmp_path):
    plain, spec = (
        specify_command(words(options[1:], share, "--out", tmp_path), None)
        for share in ("", "--test-share 0.1")
    )

    def places(samples):
        indices = list(range(len(samples)))
        while hasattr(samples, "to_whole"):
            indices, samples = list(samples.to_whole(np.array(indices))), samples.whole
        return indices

    assert places(spec.validation) == places(plain.validation)
    assert len(spec.test) == 4
    assert sorted(places(spec.training) + places(spec.test)) == places(plain.training)


def test_runs_are_compared_by_tokens_and_by_time(options, trunk, tmp_path):
    command(options, "--steps 2 --batch 4 --out", tmp_path / "run")
    command("report", trunk.path, tmp_path / "run", "--out", page := tmp_path / "both.html")
    assert "Loss by tokens" in page.read_text() and "Loss by time" in page.read_text()
    history = History()
    for step in range(1, 1202):
        history.add({"step": step, "step_seconds": 1 if step <= 600 else 3})
    assert history.seconds_until([10, 700, 1201]) == [10, 900, 600 + 3 * 601]
