"""Run folders that earlier releases wrote. They are never changed: a new format adds a folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal.recipes import trust
from shoal.recipes.recsys.recipe import Namespace
from shoal.training import RunFolder
from shoal.training.run_folder import read_options
from tests.closeness import assert_tensors_equal
from tests.parallel.pairs import Pair, adafactor_on_shards, backward
from tests.runs import assert_same_curve, command, metrics
from tests.tiers import integration_except

HERE = Path(__file__).parent
DATA = {"gpt": "text.txt", "ernie": "text.txt", "ctr": "clicks.csv", "fno": "fields.npz"}


@pytest.mark.parametrize("recipe", DATA)
def test_stored_run_resumes_with_the_metrics_that_it_had(recipe, tmp_path):
    """Each has the metrics of 4 steps, and the checkpoint of step 2."""
    stored = HERE / "version-1" / recipe
    run = shutil.copytree(stored, tmp_path / "run")
    command("train", recipe, "--data", HERE / "data" / DATA[recipe], "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    for key in ("loss", "grad_norm", "val_loss"):
        expected = [line[key] for line in metrics(stored, key)]
        assert [line[key] for line in metrics(run, key)] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("layout", ["dp=1", "ep=2"])
@pytest.mark.parametrize(("recipe", "data"), [("lm", "chats"), ("gpt", "pairs")])
def test_stored_run_with_adapters_follows_its_curve(on, recipe, data, layout, tmp_path):
    """These ran in fp64. Their base has moved since, and is named as the manual says."""
    stored = shutil.copytree(HERE / "version-1" / "adapters", tmp_path / "adapters")
    run = stored / recipe
    origin = json.loads((run / "origin.json").read_text())
    (run / "origin.json").write_text(json.dumps(origin | {"base": str(stored / "base")}))
    options = ["--layout", layout, "--data", HERE / "data" / f"{data}.jsonl", "--out", run]
    on(layout, command, "train", recipe, *options)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, HERE / "version-1" / "adapters" / recipe)


def test_stored_run_of_an_earlier_version_takes_its_base_in_when_it_resumes(tmp_path):
    stored = shutil.copytree(HERE / "version-1" / "adapters", tmp_path / "adapters")
    run, data = stored / "lm", HERE / "data" / "chats.jsonl"
    origin = json.loads((run / "origin.json").read_text())
    (run / "origin.json").write_text(json.dumps(origin | {"base": str(stored / "base")}))
    command("export", run, "--dtype fp32 --out", tmp_path / "model")
    command("train lm --stop-at 3 --data", data, "--out", run)
    shutil.rmtree(stored / "base")
    command("train lm --out", run)
    assert_same_curve(run, HERE / "version-1" / "adapters" / "lm")


def test_stored_run_that_holds_its_origin_follows_its_curve(tmp_path):
    """Preferences with adapters, on a run with adapters, on an adapter. None of those is left."""
    run = shutil.copytree(stored := HERE / "version-3" / "second-stage", tmp_path / "run")
    command("train lm --data", HERE / "data" / "pairs.jsonl", "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, stored)


def test_stored_export_with_further_files_is_replaced_whole(tmp_path):
    out = shutil.copytree(HERE / "version-3" / "further-files", tmp_path / "out")
    command("export", HERE / "version-1" / "gpt", "--out", out)
    assert not (out / "LICENSE").exists() and not (out / ".further-files.json").exists()


def test_stored_note_vouches_for_its_recipe(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(HERE / "version-3" / "state"))
    monkeypatch.setattr(trust, "file_digest", lambda _: "0" * 64)
    notes = trust._notes("/project/mine.py", RunFolder("/project/run"))
    assert {path: path.read_text() for path in notes} == notes


def test_stored_run_with_new_tokens_follows_its_curve(tmp_path):
    run = shutil.copytree(stored := HERE / "version-2" / "new-tokens", tmp_path / "run")
    origin = json.loads((run / "origin.json").read_text())
    base = HERE / "version-1" / "adapters" / "base"
    (run / "origin.json").write_text(json.dumps(origin | {"base": str(base)}))
    command("train lm --data", HERE / "data" / "chats.jsonl", "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, stored)


@pytest.mark.parametrize("form", ["nf4", "fp8"])
def test_stored_run_packs_its_base_as_it_did(form, tmp_path):
    run = shutil.copytree(stored := HERE / "version-4" / f"quantized-{form}", tmp_path / "run")
    origin = json.loads((run / "origin.json").read_text())
    base = HERE / "version-1" / "adapters" / "base"
    (run / "origin.json").write_text(json.dumps(origin | {"model": str(base)}))
    command("train lm --data", HERE / "data" / "chats.jsonl", "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, stored)


def test_stored_adapter_has_its_base_packed_again(tmp_path):
    """It is of the last step of the run with nf4, and so gives that step's held-out loss."""
    adapter = shutil.copytree(HERE / "version-4" / "quantized-adapter", tmp_path / "adapter")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(HERE / "version-1" / "adapters" / "base")
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    options = "--precision fp64 --batch 4 --steps 1 --optim.lr 0 --val-share 0.2 --lora.rank 1"
    data = HERE / "data" / "chats.jsonl"
    command("train lm --init-from", adapter, options, "--data", data, "--out", tmp_path / "run")
    stored = metrics(HERE / "version-4" / "quantized-nf4", "val_loss")[-1]["val_loss"]
    assert metrics(tmp_path / "run", "val_loss")[-1]["val_loss"] == pytest.approx(stored, rel=1e-6)


LAYOUTS = {
    "gpt": ("dp=1", "fsdp=2,ep=2", "tp=2,pp=2"),
    "ernie": ("dp=1", "dp=2,fsdp=2", "tp=2,pp=2"),
    "ctr": ("dp=1", "fsdp=2"),
    "fno": ("dp=1", "fsdp=2,tp=2", "dp=2,pp=2"),
}


@pytest.mark.parametrize(
    ("recipe", "layout"),
    integration_except(
        [(r, each) for r in LAYOUTS for each in LAYOUTS[r]],
        ("gpt", "fsdp=2,ep=2"),
        ("ernie", "tp=2,pp=2"),
        ("ctr", "fsdp=2"),
        ("fno", "dp=1"),
    ),
)
def test_run_stored_from_a_split_layout_follows_its_curve_on_any(on, recipe, layout, tmp_path):
    """These ran in fp64."""
    stored = HERE / "version-1" / "split" / recipe
    run, data = shutil.copytree(stored, tmp_path / "run"), HERE / "data" / DATA[recipe]
    on(layout, command, "train", recipe, "--layout", layout, "--data", data, "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, stored)


@pytest.mark.parametrize("version", ["version-1", "version-2", "version-3"])
def test_stored_click_export_scores_as_it_did(version):
    rows, scores = json.loads((HERE / version / "ctr-export" / "expected.json").read_text())
    predictor = shoal.ClickPredictor(HERE / version / "ctr-export")
    np.testing.assert_allclose(predictor.score(rows), scores, rtol=1e-5)


def test_stored_delta_brings_its_export_up_to_date():
    rows, scores = json.loads((HERE / "version-3" / "ctr-delta" / "expected.json").read_text())
    predictor = shoal.ClickPredictor(HERE / "version-3" / "ctr-export")
    predictor.apply(HERE / "version-3" / "ctr-delta")
    np.testing.assert_allclose(predictor.score(rows), scores, rtol=1e-6)


def test_stored_export_and_delta_with_digests_score_as_their_earlier_forms_did():
    predictor = shoal.ClickPredictor(HERE / "version-4" / "checked-export")
    for name in ("ctr-export", "ctr-delta"):
        if name == "ctr-delta":
            predictor.apply(HERE / "version-4" / "checked-delta")
        rows, scores = json.loads((HERE / "version-3" / name / "expected.json").read_text())
        np.testing.assert_allclose(predictor.score(rows), scores, rtol=1e-6)


def test_stored_run_with_a_table_in_layers_follows_its_curve(tmp_path):
    run = shutil.copytree(stored := HERE / "version-3" / "ctr", tmp_path / "run")
    command("train ctr --data", HERE / "data" / "goals.csv", "--out", run)
    assert (run / "checkpoints" / "step-000024").is_dir()
    assert_same_curve(run, stored, 1e-6)


def test_stored_run_with_times_and_buckets_follows_its_curve(tmp_path):
    run = shutil.copytree(stored := HERE / "version-4" / "timed", tmp_path / "run")
    command("train ctr --data", HERE / "data" / "timed.csv", "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, stored, 1e-6)


@pytest.mark.parametrize("recipe", ["rec", "ctr"])
def test_stored_run_with_a_side_table_and_earlier_histories_follows_its_curve(recipe, tmp_path):
    run = shutil.copytree(stored := HERE / "version-5" / recipe, tmp_path / "run")
    command("train", recipe, "--data", HERE / "data" / "later-events.csv", "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, stored, 1e-6)


def test_stored_exports_and_deltas_of_raw_logs_answer_as_they_did():
    folder = HERE / "version-5"
    expected = json.loads((folder / "expected.json").read_text())
    rec, ctr = shoal.Recommender(folder / "rec-export"), shoal.ClickPredictor(folder / "ctr-export")
    rec.apply(folder / "rec-delta")
    ctr.apply(folder / "ctr-delta")
    answer = expected["answer"] | {"scores": pytest.approx(expected["answer"]["scores"])}
    assert rec.recommend(expected["seen"], 4) == answer
    np.testing.assert_allclose(ctr.score(expected["rows"]), expected["scores"], rtol=1e-6)


def test_stored_tagger_follows_its_curve(tmp_path):
    run = shutil.copytree(stored := HERE / "version-1" / "tagger", tmp_path / "run")
    command("train ernie --data", HERE / "data" / "tags.txt", "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, stored)


def test_stored_unfinished_answers_are_finished(tmp_path):
    """The first of the answers is there, under a mark that a new one would lack."""
    stored = HERE / "version-1" / "unfinished-answers"
    out = shutil.copytree(stored, tmp_path / "answers") / "answers.jsonl"
    options = "--max-tokens 3 --data", HERE / "data" / "chats.jsonl", "--out", out
    command("generate", HERE / "version-3" / "second-stage", *options)
    assert out.read_text().startswith((stored / "answers.jsonl").read_text())
    assert len(out.read_text().splitlines()) == 12


def test_stored_run_on_prompts_follows_its_rewards(tmp_path):
    run = shutil.copytree(stored := HERE / "version-4" / "rewarded", tmp_path / "run")
    options = "--data", HERE / "data" / "prompts.jsonl", f"--reward {HERE}/data/reward.py:length"
    command("train lm", *options, "--out", run)
    for key in ("reward", "grad_norm", "val_reward"):
        expected = [line[key] for line in metrics(stored, key)]
        assert [line[key] for line in metrics(run, key)] == pytest.approx(expected, rel=1e-8)
    assert (run / "checkpoints" / "step-000004").is_dir()


def test_stored_run_with_a_teacher_follows_its_curve(tmp_path):
    run = shutil.copytree(stored := HERE / "version-4" / "distilled", tmp_path / "run")
    teacher = HERE / "version-3" / "second-stage"
    command("train lm --data", HERE / "data" / "chats.jsonl", "--teacher", teacher, "--out", run)
    assert (run / "checkpoints" / "step-000004").is_dir()
    assert_same_curve(run, stored)


def test_stored_namespace_is_read():
    assert Namespace(str(HERE / "version-1" / "namespace")).earlier() == "node1:/shared/runs/day1"


def two_steps(pair, optimizer):
    for _ in range(2):
        backward(pair.split, *pair.own(pair.x, pair.y))
        optimizer.step()
        optimizer.zero_grad()


def resumed_with_state_of_parts():
    unbroken, resumed = pairs = [Pair("fsdp=2") for _ in range(2)]
    first, second = (adafactor_on_shards(pair.split) for pair in pairs)
    two_steps(unbroken, first)
    shoal.load(HERE / "version-2" / "state-of-parts", model=resumed.split, optimizer=second)
    two_steps(unbroken, first)
    two_steps(resumed, second)
    assert_tensors_equal(*(shoal.full_state_dict(pair.split) for pair in (resumed, unbroken)))


def test_stored_checkpoint_with_optimizer_state_of_parts_resumes(on):
    """It holds the first two steps."""
    on(2, resumed_with_state_of_parts)


def test_stored_run_on_the_removed_schedule_goes_on_interleaved(tmp_path):
    (path := tmp_path / "config.toml").write_text(
        'format_version = 1\nrecipe = "gpt"\npipeline_schedule = "zero-bubble"\n'
    )
    assert read_options(path) == ("gpt", {"pipeline_schedule": "interleaved"})
