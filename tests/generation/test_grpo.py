"""GRPO against TRL on the same answers, across layouts and resumed; and task scores."""

import json
import runpy
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from shoal.nn import Routing
from shoal.recipes.language.grpo import GRPO
from tests import families
from tests.closeness import assert_tensors_equal
from tests.generation.test_generate import by_transformers, questions, records
from tests.runs import command, metrics, refusal, words
from tests.tiers import integration, slow
from tests.tuning import exported, first_step, load

SMALL = "--batch 4 --steps 3 --grpo.group 3 --grpo.max-tokens 8 --precision fp64 --seq-len 32"
RATES = "--optim.lr 0.01 --optim.eps 0.001"
NOISY_GPT = (
    "--model.hidden 16 --model.layers 2 --model.heads 2 --model.experts 4 --model.gate switch "
    "--model.expert-hidden 8 --model.dropout 0.2"
)
KEYS = ("grad_norm", "reward", "reward_std", "answer_tokens", "cut_off", "entropy", "val_reward")


def grpo(root, recipe, *more, rewards=("length",), model=None):
    data, names = root / "prompts.jsonl", [f"{root}/rewards.py:{name}" for name in rewards]
    option = "--tokenizer" if "--model.hidden" in words(*more) else "--init-from"
    source = option, model or root / "model", "--data", data, "--val-data", data
    return words(recipe, *source, SMALL, RATES, *more, "--reward", names)


@contextmanager
def noting(method):
    """Gives the list of the arguments and results of a method of GRPO."""
    calls, real = [], getattr(GRPO, method)

    def noted(*arguments):
        calls.append((arguments[1:], real(*arguments)))
        return calls[-1][1]

    with mock.patch.object(GRPO, method, noted):
        yield calls


def trl_step(root, model, asked, given, rewards, tmp_path, **options):
    """TRL's trainer, and its batch for these answers, which it scores itself."""
    import datasets
    import trl

    rows = [question.prompts[question.number].record for question in asked for _ in range(3)]
    functions = runpy.run_path(str(root / "rewards.py"))
    settings = {"per_device_train_batch_size": 12, "num_generations": 3, "use_cpu": True}
    settings |= {"bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = trl.GRPOTrainer(
        load(model),
        [functions[name] for name in rewards],
        trl.GRPOConfig(str(tmp_path / "trl"), **settings, **options),
        datasets.Dataset.from_list(rows),
        processing_class=families.tokenizer(),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    trainer._tokenize_prompts = lambda _: ([list(answer.prompt) for answer in given], None)
    trainer._generate_single_turn = lambda *_: ([answer.tokens for answer in given], None, None)
    return trainer, trainer._generate_and_score_completions(rows)


def test_a_steps_gradient_is_trls_on_the_same_answers(root, tmp_path):
    rewards = ("matches", "odd_only")
    options = grpo(root, "lm", "--grpo.temperature 1.4 --out", tmp_path, rewards=rewards)
    with noting("_answers") as calls:
        line, grads = first_step(options)
    ((_, _, asked), given), *_ = calls
    trainer, batch = trl_step(
        root, root / "model", asked, given, rewards, tmp_path, temperature=1.4
    )
    loss = trainer._compute_loss(trainer.model, batch)
    loss.backward()
    assert line["loss"] == pytest.approx(float(loss.detach()), rel=1e-4)
    assert_tensors_equal(grads, {n: p.grad for n, p in trainer.model.named_parameters()}, 1e-4)
    logged = {name: values[0] for name, values in trainer._metrics["train"].items()}
    assert line["reward"] == pytest.approx(logged["reward"], rel=1e-5)
    assert line["entropy"] == pytest.approx(logged["entropy"], rel=1e-4)
    assert line["answer_tokens"] == pytest.approx(logged["completions/mean_length"])
    assert (
        0
        < line["cut_off"]
        == pytest.approx(1 - sum(a.tokens[-1] in (2, 3, 20, 30) for a in given) / 12)
    )


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_a_later_updates_clipped_loss_with_a_kl_term_is_trls(root, ratio, tmp_path):
    """TRL gets the weights after the first update, and would route anew, so the model is dense."""
    dense = families.publish("llama", tmp_path / "model")
    more = f"--grpo.ratio {ratio} --grpo.kl 0.3 --grpo.clip 0.05 --optim.warmup 0 --steps 1"
    options = words("train", grpo(root, "lm", more, rewards=["matches"], model=dense), "--out")
    command(options, tmp_path / "once")
    with noting("_answers") as calls:
        command(options, tmp_path / "twice", "--grpo.updates 2")
    ((_, _, asked), given), *others = calls
    settings = {"importance_sampling_level": ratio, "beta": 0.3, "epsilon": 0.05}
    trainer, batch = trl_step(
        root, dense, asked, given, ["matches"], tmp_path, num_iterations=2, **settings
    )
    model = trainer.model
    model.load_state_dict(load(exported(tmp_path / "once", "--dtype fp64")).state_dict())
    (loss := trainer._compute_loss(model, batch)).backward()
    norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
    (line,) = metrics(tmp_path / "twice")
    assert not others and trainer._metrics["train"]["clip_ratio/region_mean"][0] > 0.1
    assert line["loss"] == pytest.approx(float(loss.detach()), rel=1e-4)
    assert line["grad_norm"] == pytest.approx(float(norm), rel=1e-4)


def assert_same_run(run, reference, tolerance=1e-8):
    for key in KEYS:
        ours, theirs = ([line[key] for line in metrics(each, key)] for each in (run, reference))
        assert theirs and ours == pytest.approx(theirs, rel=tolerance, abs=0), key
    assert max(line["ratio_distance"] for line in metrics(run)) < 1e-8


@pytest.mark.parametrize(
    ("recipe", "layout", "more"),
    [
        ("lm", "fsdp=2,ep=2", "--lora.rank 2 --grpo.kl 0.1 --recompute"),
        ("gpt", "tp=2,pp=2", f"{NOISY_GPT} --recompute"),
        integration("lm", "tp=2,pp=2", "--balance-loss 0.2 --grpo.updates 2"),
        integration("lm", "cp=2,dp=2", "--grpo.kl 0.1 --grpo.ratio sequence"),
        integration("gpt", "cp=2,ep=2", "--lora.rank 2 --micro-batch 1"),
        integration("gpt", "fsdp=2,pp=2", "--grpo.kl 0.1 --grpo.temperature 0.7"),
    ],
)
def test_a_run_is_the_same_on_a_layout_and_resumed(on, root, recipe, layout, more, tmp_path):
    options = words("train", grpo(root, recipe, more), "--out")
    command(options, tmp_path / "one")
    on(4, command, options, tmp_path / "run", "--stop-at 2 --grpo.batch 4 --layout", layout)
    command(options, tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "one")


@pytest.mark.parametrize(
    "family", [f if f == "qwen3_next" else slow(f) for f in [*families.moe_families(), "gemma2"]]
)
def test_training_gives_a_familys_answers_the_probabilities_that_they_had(root, family, tmp_path):
    model = families.publish(family, tmp_path / "model")
    line, _ = first_step(
        grpo(root, "lm", "--grpo.temperature 1.3 --out", tmp_path / "run", model=model)
    )
    assert line["ratio_distance"] < 1e-8 < line["grad_norm"]


@pytest.mark.parametrize("recipe", ["gpt", "lm"])
def test_training_takes_the_generators_experts_and_not_its_own(root, recipe, tmp_path):
    """Here the generator's routers take the experts with the lowest scores."""
    real = Routing.top_k

    def perverse(routing, block, scores, found):
        return real(
            routing,
            block,
            scores,
            scores.topk(2, largest=False) if routing._packed is None else found,
        )

    options = grpo(root, recipe, "--recompute --micro-batch 2 --out", tmp_path)
    with mock.patch.object(Routing, "top_k", perverse):
        assert first_step(options)[0]["ratio_distance"] < 1e-8
        with mock.patch("shoal.recipes.language.grpo._routes", return_value={}):
            assert first_step(options)[0]["ratio_distance"] > 1e-3


def test_the_reward_rises_and_the_report_shows_answers_as_text(root, tmp_path):
    (data := tmp_path / "p.jsonl").write_text('{"prompt": "<b>w1</b>"}\n{"prompt": "w2"}\n')
    options = words("--data", data, "--val-data", data, "--steps 12 --grpo.group 6 --batch 2")
    command(
        "train", grpo(root, "lm", options), "--keep-best --eval-every 6 --out", tmp_path / "run"
    )
    rewards = [line["reward"] for line in metrics(tmp_path / "run")]
    assert min(rewards[-3:]) > 7.4 > 6.5 > rewards[0]
    page = (tmp_path / "run" / "report.html").read_text()
    assert "&lt;b&gt;w1" in page and "<b>w1" not in page and "Validation: reward" in page


def test_a_failing_reward_stops_the_run_after_a_checkpoint(root, tmp_path, monkeypatch):
    shutil.copy(root / "rewards.py", tmp_path), shutil.copy(root / "prompts.jsonl", tmp_path)
    options = words("train", grpo(tmp_path, "lm", rewards=["fails_later"], model=root / "model"))
    monkeypatch.setenv("FAILING_CALL", "4")
    assert "fails_later raised ZeroDivisionError" in refusal(options, "--out", tmp_path / "run")
    assert (tmp_path / "run" / "checkpoints" / "step-000002").is_dir()
    command("train lm --out", tmp_path / "run")
    command(options, "--out", tmp_path / "unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 0)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    for opening in ("train lm --steps 4 --out", "eval"):
        assert "which you have not trained with" in refusal(opening, tmp_path / "run")
    command("generate", tmp_path / "run", "--max-tokens 1")


def test_eval_scores_a_published_models_greedy_answers(root, capsys):
    options = f"--max-tokens 8 --reward {root}/rewards.py:length --precision fp64"
    command("eval", root / "model", "--data", root / "prompts.jsonl", options)
    lengths = [len(text.split()) for text in by_transformers(root / "model", questions(root), 8)]
    assert json.loads(capsys.readouterr().out)["val_reward"] == pytest.approx(sum(lengths) / 7)


def test_a_run_on_chats_is_scored_in_its_evaluations(root, tmp_path):
    chats = root / "chats.jsonl"
    options = words("--init-from", root / "model", "--data", chats, "--val-data", chats, RATES)
    options = words(
        options, "--steps 2 --grpo.max-tokens 8 --precision fp64 --out", tmp_path / "run"
    )
    command("train lm", options, f"--reward {root}/rewards.py:length")
    (_, line), asked = (
        metrics(tmp_path / "run", "val_loss"),
        [r["messages"][:-1] for r in records(chats)],
    )
    texts = by_transformers(exported(tmp_path / "run", "--dtype fp64"), asked, 8)
    assert line["val_reward"] == pytest.approx(sum(len(text.split()) for text in texts) / 7)


@pytest.mark.integration
def test_a_plan_reckons_with_the_longest_answers(root, tmp_path, capsys):
    peaks = []
    for count in (2, 100):
        options = grpo(root, "lm", f"--precision fp32 --seq-len 128 --grpo.max-tokens {count}")
        command("plan", options, "--card h100 --gpus 1 --micro-batch 4 --json")
        peaks.append(json.loads(capsys.readouterr().out)[0]["peak_gib"])
    assert peaks[1] > peaks[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seq-len 9", "prompts.jsonl, line 1 has"),
        ("--grpo.group 1", "--grpo.group is 1"),
        ("--compile", "GRPO takes no --compile"),
        ("--data chats.jsonl", "GRPO needs a --reward and records that have only a prompt"),
    ],
)
def test_a_mistake_is_named(root, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    assert message in refusal("train", grpo(root, "lm", options), "--out", tmp_path)


def test_the_examples_rewards_read_a_final_number():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gsm8k_reward.py"))
    texts = ["3 + 4\n#### 1,200", "It costs $1200.00.", "#### 7\nor 1200", "none"]
    assert example["correct"](texts, answer=["2 * 600\n#### 1200"] * 4) == [1, 1, 0, 0]
    assert example["finished"](texts) == [1, 0, 0, 0]
