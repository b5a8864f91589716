"""--teacher, against the divergence of transformers' own logits."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from shoal.cli.train import specify_command
from tests import families
from tests.closeness import assert_tensors_equal
from tests.generation.test_generate import records
from tests.runs import assert_same_curve, command, metrics, refusal, words
from tests.tiers import integration
from tests.tuning import exported, first_step, load, padded, tune


@pytest.fixture(scope="module")
def teacher(root):
    """Dense and wider than the student, with a tied head and capped logits."""
    changes = {"hidden_size": 48, "final_logit_softcapping": 2.0}
    return families.publish("gemma2", root / "teacher", torch.bfloat16, **changes)


def distilling(root, recipe, teacher, *more):
    data = "--data", root / "chats.jsonl", "--val-data", root / "chats.jsonl"
    options = "--batch 7 --steps 3 --precision fp64 --optim.lr 0.01 --optim.eps 0.001 --seq-len 64"
    return words(recipe, "--init-from", root / "model", *data, options, "--teacher", teacher, *more)


def test_the_guess_at_a_runs_memory_counts_the_teacher(root, teacher, tmp_path):
    options = distilling(root, "lm", teacher, "--out", tmp_path / "run")
    taught, alone = (
        specify_command(each, None).size.state for each in (options, [*options, "--teacher", ""])
    )
    assert 2 <= (taught - alone) / load(teacher).num_parameters() <= 8


def expected_step(root, teacher, temperature=1.0, weight=1.0):
    batch, student = (
        padded([r["messages"] for r in records(root / "chats.jsonl")]),
        load(root / "model"),
    )
    labels = batch["labels"][:, 1:]
    ours, theirs = (
        m(batch["input_ids"]).logits[:, :-1][labels >= 0] for m in (student, load(teacher))
    )
    wanted = torch.distributions.Categorical(logits=theirs.detach() / temperature)
    gap = torch.distributions.kl_divergence(
        wanted, torch.distributions.Categorical(logits=ours / temperature)
    )
    loss = weight * temperature**2 * gap.mean() + (1 - weight) * F.cross_entropy(
        ours, labels[labels >= 0]
    )
    loss.backward()
    return float(loss.detach()), {name: p.grad for name, p in student.named_parameters()}


def test_loss_and_gradients_are_those_of_the_full_logits(root, teacher, tmp_path):
    more = "--distill.temperature 2 --distill.weight 0.7 --micro-batch 3 --out", tmp_path
    line, grads = first_step(distilling(root, "lm", teacher, *more))
    loss, expected = expected_step(root, teacher, 2.0, 0.7)
    assert line["loss"] == pytest.approx(loss, rel=1e-5)
    assert_tensors_equal(grads, expected, 1e-4)


def test_a_run_with_adapters_teaches_and_may_not_change(root, tmp_path):
    run = tune("gpt", root / "model", tmp_path / "teacher", "--lora.rank 2 --precision fp64")
    options = words(
        "train", distilling(root, "gpt", run, "--model.balance-loss 0 --out", tmp_path / "run")
    )
    command(options, "--stop-at 1")
    loss, _ = expected_step(root, exported(run, "--dtype fp64"))
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(loss, rel=1e-4)
    command("train gpt --steps 3 --out", run)
    assert "is not the teacher that" in refusal(options)
    command(options, "--teacher", run / "checkpoints" / "step-000002")


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [("lm", "fsdp=2,ep=2"), integration("gpt", "tp=2,pp=2"), integration("lm", "cp=2,dp=2")],
)
def test_a_run_is_the_same_on_a_layout_and_resumed(on, root, teacher, recipe, layout, tmp_path):
    options = words("train", distilling(root, recipe, teacher), "--out")
    command(options, tmp_path / "one")
    on(4, command, options, tmp_path / "run", "--stop-at 2 --layout", layout)
    command(options, tmp_path / "run")
    assert_same_curve(tmp_path / "run", tmp_path / "one")


@pytest.mark.integration
def test_text_is_distilled_on_a_layout_too(on, root, teacher, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{n * n % 57}" for n in range(300)))
    more = "--seq-len 15 --data", text, "--val-data", text, "--out"
    options = words("train", distilling(root, "gpt", teacher, *more))
    command(options, tmp_path / "one")
    on(4, command, options, tmp_path / "run", "--layout cp=2,pp=2")
    assert_same_curve(tmp_path / "run", tmp_path / "one")


@pytest.mark.integration
def test_a_plan_has_the_teacher(root, teacher, capsys):
    command("plan", distilling(root, "lm", teacher), "--precision fp32 --card h100 --gpus 1 --json")
    assert '"peak_gib"' in capsys.readouterr().out


def test_a_quantized_teacher_teaches_its_decoded_weights(root, teacher, tmp_path):
    packed = tune("lm", teacher, tmp_path / "packed", "--quantize nf4 --lora.rank 1 --optim.lr 0")
    line, _ = first_step(
        distilling(root, "lm", teacher, "--distill.quantize nf4 --out", tmp_path / "run")
    )
    assert line["loss"] == pytest.approx(
        expected_step(root, exported(packed, "--dtype fp32"))[0], rel=1e-5
    )
    assert line["loss"] != pytest.approx(expected_step(root, teacher)[0], rel=1e-4)


def test_another_vocabulary_is_refused(root, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "tokenizer.json").write_text(
        (other / "tokenizer.json").read_text().replace('"w7"', '"x"')
    )
    assert "has another vocabulary" in refusal(
        "train", distilling(root, "lm", other), "--out", tmp_path / "run"
    )
