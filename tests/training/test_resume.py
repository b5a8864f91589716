import json
import logging
import shutil

import pytest

from shoal.training.run_folder import RunFolder
from tests.runs import TINY_GPT, assert_identical, command, metrics, refusal, weights


@pytest.fixture(scope="module")
def finished(text, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    options = "--steps 6 --checkpoint-every 1 --eval-every 4 --optim.final-ratio 0.1"
    command("train gpt", TINY_GPT, options, "--data", text, "--out", out)
    return out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved here")


def test_run_folder_follows_the_contract(finished):
    assert [line["step"] for line in metrics(finished)] == [1, 2, 3, 4, 5, 6]
    assert metrics(finished)[0].keys() >= {"loss", "grad_norm", "lr", "step_seconds"}
    assert [line["step"] for line in metrics(finished, "val_loss")] == [0, 4, 6]
    assert RunFolder(finished).saved_steps() == [4, 5, 6]
    files = {path.suffix for path in (finished / "checkpoints" / "step-000006").iterdir()}
    assert files == {".json", ".safetensors"}


def test_steps_after_the_last_checkpoint_are_redone_and_recorded_once(run, finished):
    for step in (5, 6):
        shutil.rmtree(RunFolder(run).checkpoint(step))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    command("train gpt --out", run)
    assert_identical(run, finished)


def test_more_steps_extend_a_run_and_print_the_new_schedule(run, caplog):
    with caplog.at_level(logging.INFO, "shoal"):
        command("train gpt --steps 9 --out", run)
    assert "to 0.0002 at step 9" in caplog.text
    assert [line["step"] for line in metrics(run)] == list(range(1, 10))
    assert metrics(run)[-1]["lr"] == pytest.approx(2e-4)


def test_finished_run_is_left_as_it_is(run, finished):
    command("train gpt --out", run)
    assert metrics(run) == metrics(finished)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ("--batch 4", "--batch was 8 and is now 4"),
        ("--model.gate switch", "--model.gate was naive and is now switch"),
        ("--steps 5", "may only grow"),
    ],
)
def test_other_changes_are_refused_by_name(run, change, phrase):
    assert phrase in refusal("train gpt --out", run, change)


def test_changed_data_is_refused(run, text, tmp_path):
    (other := tmp_path / "other.txt").write_text(text.read_text().replace("cat", "dog"))
    assert "is not the data that" in refusal("train gpt --steps 9 --data", other, "--out", run)


def test_second_run_on_a_folder_is_refused(run):
    with RunFolder(run).lock():
        assert "another run is training" in refusal("train gpt --steps 9 --out", run)


def test_init_from_takes_the_model_tokenizer_and_weights(finished, text, tmp_path):
    options = "--steps 1 --optim.lr 0 --data"
    command("train gpt --init-from", finished, options, text, "--out", tmp_path)
    for name, tensor in weights(finished).items():
        assert weights(tmp_path)[name].equal(tensor)


def test_eval_repeats_the_last_validation_loss(run, capsys):
    command("eval", run, "--micro-batch 3")
    expected = metrics(run, "val_loss")[-1]["val_loss"]
    assert json.loads(capsys.readouterr().out) == {"val_loss": pytest.approx(expected, rel=1e-6)}


def test_loss_that_is_not_finite_is_never_saved(text, tmp_path):
    options = "--steps 9 --optim.lr 1e30 --optim.warmup 0 --data"
    assert "is nan at step" in refusal("train gpt", TINY_GPT, options, text, "--out", tmp_path)
    assert RunFolder(tmp_path).saved_steps() == []


def test_embeddings_learn_at_their_own_rate_across_a_resume(text, tmp_path):
    """Without momentum, Adam moves each weight that has a gradient by just the rate."""
    options = "--optim.beta1 0 --optim.beta2 0 --optim.eps 1e-30 --optim.weight-decay 0"
    options += " --optim.lr 0.001 --optim.final-ratio 1 --optim.embedding-ratio 20 --steps 2 --data"
    command("train gpt", TINY_GPT, options, text, "--stop-at 1 --out", tmp_path)
    before = weights(tmp_path)
    command("train gpt --out", tmp_path)
    moved = {name: float((w - before[name]).abs().max()) for name, w in weights(tmp_path).items()}
    assert (moved["embedding.weight"], moved["head.weight"]) == pytest.approx(
        (0.02, 0.001), rel=1e-3
    )
