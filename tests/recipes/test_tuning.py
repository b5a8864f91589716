"""Chats, adapters and preferences in gpt and lm, against transformers, peft and TRL."""

import json

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from shoal.checkpoint import SavedWeights
from shoal.recipes import open_run
from tests import families
from tests.closeness import assert_tensors_equal
from tests.runs import (
    TINY_GPT,
    assert_identical,
    assert_same_curve,
    command,
    metrics,
    words,
)
from tests.tiers import integration
from tests.tuning import first_step, load, padded, step_of

FAST = "--batch 4 --steps 3 --precision fp64 --optim.lr 0.01 --optim.eps 0.001"
both_recipes = pytest.mark.parametrize("recipe", ["gpt", "lm"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Has a model in bf16 that both recipes take, chats, and pairs."""
    folder = tmp_path_factory.mktemp("tuning")
    families.publish(
        "qwen3_moe", folder / "model", torch.bfloat16, num_hidden_layers=2, router_aux_loss_coef=0.0
    )
    generation = {"eos_token_id": [2, 5], "do_sample": True, "temperature": 0.6, "top_p": 0.9}
    (folder / "model" / "generation_config.json").write_text(json.dumps(generation))
    chats = families.write_chats(folder / "chats.jsonl", 8)
    pairs = [
        {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": other[-1:]}
        for chat, other in zip(chats, chats[::-1], strict=True)
    ]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return folder


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tuning(root, recipe, data="chats", source="model"):
    path = root / f"{data}.jsonl"
    return words(recipe, "--init-from", root / source, "--data", path, "--val-data", path, FAST)


def chats_of(root):
    return padded([record["messages"] for record in records(root / "chats.jsonl")])


def val_loss(run):
    return metrics(run, "val_loss")[-1]["val_loss"]


def loss_of(model, root):
    with torch.no_grad():
        return float(model(**chats_of(root)).loss)


@pytest.mark.parametrize("packing", ["gpt", "lm", "lm --no-packing"])
def test_the_loss_of_chats_is_the_mean_over_their_targets(root, packing, tmp_path):
    recipe, *more = packing.split()
    line, grads = first_step(
        words(
            tuning(root, recipe),
            more,
            "--batch 8 --micro-batch 3 --out",
            tmp_path,
            "--model.balance-loss 0" * (recipe == "gpt"),
        )
    )
    loss, expected = step_of(load(root / "model"), batch := chats_of(root))
    assert line["loss"] == pytest.approx(loss, rel=1e-6)
    assert line["step_tokens"] == int((batch["input_ids"] > 0).sum())
    norms = [torch.stack([g.norm() for g in each.values()]).norm() for each in (grads, expected)]
    torch.testing.assert_close(*norms, rtol=1e-5, atol=0)


@pytest.mark.parametrize("gate", ["switch --model.style gpt2", "gshard --model.z-loss 0.01"])
def test_a_gate_treats_packed_chats_as_it_does_each_alone(root, gate, tmp_path):
    options = words(
        "gpt",
        TINY_GPT,
        "--seq-len 32 --data",
        root / "chats.jsonl",
        FAST,
        "--model.capacity-factor 0.3 --model.gate",
        gate,
    )
    command("train", options, "--out", tmp_path / "packed")
    command("train", options, "--micro-batch 1 --out", tmp_path / "alone")
    assert_same_curve(tmp_path / "packed", tmp_path / "alone")
    dropped = [metrics(tmp_path / name)[0]["dropped_tokens"] for name in ("packed", "alone")]
    assert dropped[0] == dropped[1] != [0, 0]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("recipe", "data", "layout", "extra"),
    [
        ("gpt", "chats", "ep=2,tp=2", "--lora.rank 2 --recompute"),
        ("gpt", "pairs", "fsdp=2,pp=2", "--lora.rank 2"),
        ("gpt", "pairs", "tp=2", ""),
        (
            "lm",
            "chats",
            "fsdp=2,ep=2",
            "--lora.rank 2 --balance-loss 0.5 --batch 5 --micro-batch 1",
        ),
        ("lm", "pairs", "fsdp=2,pp=2", "--balance-loss 0.5"),
        ("lm", "pairs", "ep=2,tp=2", "--lora.rank 2 --recompute experts"),
    ],
)
def test_a_layout_follows_one_process(root, on, recipe, data, layout, extra, tmp_path):
    options = words("train", tuning(root, recipe, data), extra)
    command(options, "--micro-batch 8 --out", tmp_path / "one")
    on(layout, command, options, "--layout", layout, "--out", tmp_path / "split")
    assert_same_curve(tmp_path / "split", tmp_path / "one")
    for key in ("aux_loss", "reward_margin", "step_tokens"):
        ours, expected = (metrics(tmp_path / run)[-1].get(key, 0) for run in ("split", "one"))
        assert ours == pytest.approx(expected, rel=1e-7)


@both_recipes
@pytest.mark.parametrize(("data", "extra"), [("chats", "--lora.rank 2"), ("pairs", "")])
def test_a_run_resumes_exactly(root, recipe, data, extra, tmp_path):
    options = words("train", tuning(root, recipe, data), extra, "--out")
    command(options, tmp_path / "whole")
    command(options, tmp_path / "broken", "--stop-at 1")
    command(options, tmp_path / "broken")
    assert_identical(tmp_path / "broken", tmp_path / "whole")


@pytest.fixture(scope="module", params=["gpt", "lm"])
def adapted(request, root):
    """A recipe's name, and its run with adapters."""
    run = root / f"adapted-{request.param}"
    command("train", tuning(root, request.param), "--lora.rank 2 --precision fp32 --out", run)
    return request.param, run


def test_the_base_stays_in_bf16_and_out_of_checkpoints(adapted):
    _, run = adapted
    tensors = json.loads((run / "checkpoints/step-000003/manifest.json").read_text())["tensors"]
    assert tensors and all(".lora." in key for key in tensors)
    parameters = dict(open_run(run, "cpu")[1].named_parameters())
    frozen = [p for name, p in parameters.items() if not p.requires_grad and p.numel() > 128]
    assert frozen and {p.dtype for p in frozen} == {torch.bfloat16}
    learned = SavedWeights(run / "checkpoints/step-000003")
    assert all(learned[name].any() for name in learned)
    assert any("experts" in name for name in learned)


def test_peft_loads_the_adapter_and_a_plain_export_merges_it(adapted, root, tmp_path):
    _, run = adapted
    command("export", run, "--adapter --out", tmp_path / "adapter")
    command("export", run, "--dtype fp32 --out", tmp_path / "merged")
    with_peft = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "adapter", dtype=torch.float32
    )
    for model in (with_peft, load(tmp_path / "merged")):
        assert loss_of(model, root) == pytest.approx(val_loss(run), rel=1e-5)
    assert val_loss(run) < loss_of(load(root / "model"), root) - 0.05


@pytest.mark.parametrize(
    "source", ["run", integration("checkpoint"), "adapter", integration("merged")]
)
def test_init_from_takes_back_a_run_with_adapters_and_its_exports(adapted, root, source, tmp_path):
    recipe, run = adapted
    path = {"run": run, "checkpoint": run / "checkpoints/step-000003"}.get(
        source, tmp_path / source
    )
    if path.parent == tmp_path:
        command(
            "export", run, "--out", path, "--adapter" if source == "adapter" else "--dtype fp32"
        )
    for name, extra in (("whole", ""), ("again", "--lora.rank 1")):
        command(
            "train",
            tuning(root, recipe, source=path),
            extra,
            "--steps 1 --optim.lr 0 --out",
            tmp_path / name,
        )
        assert val_loss(tmp_path / name) == pytest.approx(val_loss(run), rel=1e-5)


@both_recipes
def test_adapters_learn_as_those_of_peft_do(root, recipe, tmp_path):
    options = words(
        tuning(root, recipe),
        "--lora.rank 2 --lora.alpha 3 --batch 8 --optim.clip 0",
        "--model.balance-loss 0" * (recipe == "gpt"),
    )
    command("train", options, "--out", tmp_path / "run")
    command(
        "export",
        tmp_path / "run/checkpoints/step-000003",
        "--adapter --dtype fp64 --out",
        tmp_path / "adapter",
    )
    line, _ = first_step(words(options, "--steps 4 --out", tmp_path / "run"))
    theirs = peft.PeftModel.from_pretrained(
        load(root / "model"), tmp_path / "adapter", is_trainable=True
    )
    loss, grads = step_of(theirs, chats_of(root))
    assert line["loss"] == pytest.approx(loss, rel=1e-6)
    assert line["grad_norm"] == pytest.approx(
        float(torch.stack([g.norm() for g in grads.values()]).norm()), rel=1e-5
    )


@both_recipes
def test_an_adapter_on_gpt2_joins_queries_keys_and_values(root, recipe, tmp_path):
    source = families.publish("gpt2", tmp_path / "gpt2", n_layer=1, n_positions=64)
    options = tuning(root, recipe, source=source)
    command(
        "train",
        options,
        "--lora.rank 2 --lora.targets attention mlp --out",
        run := tmp_path / "run",
    )
    command("export", run, "--adapter --out", adapter := tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(load(source), adapter)
    assert loss_of(theirs, root) == pytest.approx(val_loss(run), rel=1e-6)
    command("train", tuning(root, recipe, source=adapter), "--optim.lr 0 --out", tmp_path / "back")
    assert val_loss(tmp_path / "back") == pytest.approx(val_loss(run), rel=1e-6)


@pytest.mark.parametrize(
    ("recipe", "extra"),
    [integration("gpt", "--model.balance-loss 0"), ("lm", ""), integration("lm", "--lora.rank 2")],
)
def test_preferences_equal_trl(root, recipe, extra, tmp_path):
    import datasets
    import trl

    options = words(
        tuning(root, recipe, "pairs"), "--batch 8 --dpo.beta 0.3 --precision fp32", extra
    )
    command("train", options, "--out", run := tmp_path / "run")
    command(
        "export",
        run,
        "--out",
        out := tmp_path / "out",
        "--adapter" if "lora" in extra else "--dtype fp32",
    )
    line, grads = first_step(words(options, "--steps 4 --micro-batch 3 --out", run))

    reference = load(root / "model", torch.float32)
    if "lora" in extra:
        model = peft.PeftModel.from_pretrained(
            load(root / "model", torch.float32), out, is_trainable=True
        )
    else:
        model = load(out, torch.float32)
    settings = trl.DPOConfig(
        tmp_path / "trl",
        beta=0.3,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        router_aux_loss_coef=0.0,
    )
    pairs = datasets.Dataset.from_list(records(root / "pairs.jsonl"))
    trainer = trl.DPOTrainer(
        model, reference, settings, train_dataset=pairs, processing_class=families.tokenizer()
    )
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert line["grad_norm"] == pytest.approx(
        float(torch.stack([g.norm() for g in expected.values()]).norm()), rel=1e-4
    )
    if (recipe, extra) == ("lm", ""):
        assert_tensors_equal(grads, expected, 1e-3)
    reported, scores = trainer._metrics["train"], metrics(run, "val_loss")[-1]
    for ours, theirs in (
        ("reward_margin", "rewards/margins"),
        ("reward_accuracy", "rewards/accuracies"),
        ("reward_chosen", "rewards/chosen"),
        ("reward_rejected", "rewards/rejected"),
    ):
        assert line[ours] == pytest.approx(reported[theirs][-1], rel=1e-4)
        assert scores[f"val_{ours}"] == pytest.approx(reported[theirs][-1], rel=1e-4)
    assert metrics(run)[0]["loss"] == pytest.approx(-F.logsigmoid(torch.zeros(())).item(), rel=1e-5)


@pytest.mark.parametrize(("recipe", "dtype"), [("gpt", torch.float32), ("lm", torch.bfloat16)])
def test_an_export_keeps_what_its_source_had(root, recipe, dtype, tmp_path):
    command("train", tuning(root, recipe), "--optim.lr 0 --steps 1 --out", tmp_path / "first")
    command(
        "train",
        tuning(root, recipe, source=tmp_path / "first"),
        "--optim.lr 0 --steps 1 --out",
        tmp_path / "run",
    )
    for _ in range(2):
        command("export", tmp_path / "run", "--out", out := tmp_path / "out")
    source = {key: x.to(dtype) for key, x in load_file(root / "model/model.safetensors").items()}
    torch.testing.assert_close(load_file(out / "model.safetensors"), source, rtol=0, atol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == dtype
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert (generation.temperature, generation.top_p) == (0.6, 0.9)
    assert generation.eos_token_id == [2, 5, families.WORDS.index("<end>")]
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(each) for each in (out, root / "model")
    )
    assert (ours.chat_template, ours.all_special_tokens) == (
        families.TEMPLATE,
        theirs.all_special_tokens,
    )


@pytest.mark.parametrize(
    "model",
    [
        "--model.gate sigmoid",
        "--model.gate sigmoid --model.shared-experts 2 --model.qk-norm",
        "--model.shared-experts 2",
        "--model.gate switch",
    ],
)
def test_both_recipes_take_back_what_gpt_exports(model, text, tmp_path):
    data = words("--data", text, "--seq-len 16 --batch 8 --steps 2")
    command("train gpt", TINY_GPT, data, model, "--out", tmp_path / "run")
    command("export", tmp_path / "run", "--out", tmp_path / "out")
    for recipe in ("gpt", "lm"):
        still = "--optim.lr 0" + " --model.bias-rate 0" * (recipe == "gpt")
        command(
            "train",
            recipe,
            "--init-from",
            tmp_path / "out",
            data,
            still,
            "--out",
            tmp_path / recipe,
        )
        assert val_loss(tmp_path / recipe) == pytest.approx(val_loss(tmp_path / "run"), rel=1e-5)


def test_gpt_learns_chats_from_scratch_and_answers(tmp_path, capsys):
    chats = [
        {"prompt": f"{animal}?", "completion": sound}
        for animal, sound in (("cow", "moo"), ("cat", "meow"))
    ]
    (data := tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps(chat) + "\n" for chat in chats * 8)
    )
    command(
        "train gpt",
        TINY_GPT,
        "--seq-len 48 --steps 80 --optim.lr 0.01 --data",
        data,
        "--out",
        tmp_path / "run",
    )
    capsys.readouterr()
    command("generate", tmp_path / "run", "--chat --temperature 0 --prompt cat?")
    assert capsys.readouterr().out == "meow\n"
