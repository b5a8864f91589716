import json
import logging
import random
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shoal
from shoal.cli.train import specify_command
from shoal.recipes.ernie.transformers import their_name
from shoal.recipes.registry import open_run
from shoal.training.trainer import Trainer
from tests.closeness import assert_tensors_equal
from tests.runs import assert_same_curve, command, metrics, refusal, words
from tests.tiers import integration

TINY_ERNIE = (
    "--seq-len 24 --vocab-size 150 --batch 8 --model.hidden 16 --model.layers 2 --model.heads 2"
)


def in_transformers(reference, inputs, **labels):
    tokens, types, lengths, masked = inputs
    visible = torch.arange(tokens.shape[1]) < lengths[:, None]
    return reference(tokens, attention_mask=visible, token_type_ids=types, labels=masked, **labels)


@pytest.mark.parametrize("options", ["", "--model.activation gelu --model.task-types 3"])
def test_loss_and_gradients_equal_transformers(text, tmp_path, options):
    from transformers import AutoTokenizer, ErnieForPreTraining

    command(
        "train ernie",
        TINY_ERNIE,
        options,
        "--model.dropout 0 --steps 30 --optim.lr 0.01 --data",
        text,
        "--out",
        tmp_path / "run",
    )
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    reference, report = ErnieForPreTraining.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(report.values())
    recipe, model, _ = open_run(tmp_path / "run", "cpu")
    inputs, targets = recipe.samples([str(text)]).batch(np.arange(12))
    assert len(inputs[2].unique()) > 1
    expected = in_transformers(reference, inputs, next_sentence_label=targets["order"]).loss
    expected.backward()
    losses = shoal.forward_backward(
        model.train(), (inputs, targets), recipe.loss, count=recipe.counts, micro_batch=5
    )
    assert float(losses["loss"]) == pytest.approx(expected.item(), abs=1e-5)
    ours = {their_name(name): p.grad for name, p in model.named_parameters() if their_name(name)}
    assert_tensors_equal(ours, {name: p.grad for name, p in reference.named_parameters()}, 1e-4)
    encoded = AutoTokenizer.from_pretrained(tmp_path / "model")("The cat [MASK]", "boats")
    cat, boats = map(recipe.tokenizer.encode, ("the cat", "boats"))
    assert encoded.input_ids == [2, *cat, 4, 3, *boats, 3]
    assert encoded.token_type_ids == [0] * (len(cat) + 3) + [1] * (len(boats) + 1)


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Dialogues that each stay with one word, so that a foreign turn can be told."""
    topics, choose = ["cat", "kite", "boats", "window"], random.Random(0).choice
    path = tmp_path_factory.mktemp("talk") / "talk.jsonl"
    path.write_text(
        "\n".join(json.dumps({"turns": [f"{choose(topics)} " * 2] * 3}) for _ in range(600))
    )
    return path


@pytest.fixture(scope="module")
def options(text, talk):
    return words(
        "train ernie", TINY_ERNIE, "--steps 12 --precision fp64 --device cpu --data", text, talk
    )


@pytest.fixture(scope="module")
def one_process(options, tmp_path_factory):
    @cache
    def run(extra=""):
        command(options, extra, "--out", out := tmp_path_factory.mktemp("ernie"))
        return out

    return run


@pytest.mark.parametrize(
    ("layout", "extra"),
    [
        ("dp=2", ""),
        integration("dp=4", "--micro-batch 1"),
        integration("dp=1", "--micro-batch 3"),
        ("fsdp=2", ""),
        integration("tp=2", ""),
        integration("pp=2", ""),
        ("tp=2,pp=2", "--recompute"),
    ],
)
def test_layouts_agree_with_dropout_on(on, options, one_process, tmp_path, layout, extra):
    on(layout, command, options, extra, "--stop-at 8 --layout", layout, "--out", tmp_path)
    command(options, "--out", tmp_path)
    assert_same_curve(tmp_path, one_process())
    assert metrics(tmp_path)[0]["loss"] != metrics(one_process("--model.dropout 0"))[0]["loss"]


def test_compiled_kernels_draw_the_same_dropout(options, one_process, tmp_path):
    command(options, "--precision fp32 --out", tmp_path)
    assert_same_curve(tmp_path, one_process(), 1e-4)


def test_model_learns_masks_and_fake_turns_and_fills_a_mask(talk, tmp_path, capsys):
    options = (
        "--model.hidden 32 --model.init-std 0.15 --model.dropout 0 --batch 32 --optim.lr 0.005"
    )
    command(
        "train ernie",
        TINY_ERNIE,
        options,
        "--steps 300 --val-share 0.2 --data",
        talk,
        "--out",
        tmp_path,
    )
    scores = metrics(tmp_path, "val_loss")[-1]
    assert scores["val_masked_accuracy"] > 0.75
    assert scores["val_dialogue_accuracy"] > 0.75
    assert scores["val_order_accuracy"] is None
    command("generate", tmp_path, "--prompt", ["Kite [MASK]"])
    assert capsys.readouterr().out == "Kite kite\n"
    assert "has no [MASK]" in refusal("generate", tmp_path, "--prompt kite")


def first_batch_losses(reference, *parts):
    """The masked-token loss of a new run's model, and of the one that it started from."""
    spec = specify_command(words("ernie --device cpu", *parts), None)
    inputs, targets = spec.training.batch(np.arange(4))
    with torch.no_grad():
        ours = Trainer(spec, shoal.init(device="cpu")).model.eval()(*inputs).masked
        logits = in_transformers(reference, inputs).logits
    return (
        float(ours),
        float(F.cross_entropy(logits.flatten(0, 1), inputs[3].flatten(), reduction="sum")),
        int((targets["masked"] >= 0).sum()),
    )


@pytest.fixture
def bert(tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "a", ".", "boats"]
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 12,
    }
    model = BertForMaskedLM(BertConfig(vocab_size=12, initializer_range=0.5, **sizes)).eval()
    model.save_pretrained(tmp_path / "bert", max_shard_size="9KB")
    (tmp_path / "bert" / "vocab.txt").write_text("\n".join(vocabulary))
    return model, tmp_path / "bert"


@pytest.mark.parametrize("form", ["sharded safetensors", "pickle"])
def test_folder_supplies_the_model_and_fresh_heads_are_announced(
    bert, text, tmp_path, caplog, form
):
    model, folder = bert
    if form == "pickle":
        (folder / "model.safetensors.index.json").unlink()
        old = {k.replace("Norm.weight", "Norm.gamma"): v for k, v in model.state_dict().items()}
        torch.save(old, folder / "pytorch_model.bin")
    arguments = words("--init-from", folder, "--steps 2 --data", text, "--out", tmp_path / "run")
    with caplog.at_level(logging.INFO, "shoal"):
        ours, theirs, _ = first_batch_losses(model, arguments)
    assert ours == pytest.approx(theirs, rel=1e-5)
    announced = [message.split(" has no ")[1] for message in caplog.messages if "afresh" in message]
    assert announced == [
        "pooler, so that starts afresh",
        "sentence-order head, so that starts afresh",
    ]
    assert "--model.hidden was 8" in refusal("train ernie --model.hidden 16", arguments)
    command("train ernie --stop-at 1", arguments)
    folder.rename(tmp_path / "gone")
    command("train ernie", arguments)
    assert len(metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"model_type": "roberta"}, "of type roberta"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type relative_key"),
        ({"num_hidden_layers": 2}, "lacks the weight"),
        ({"intermediate_size": 9}, "implies [9, 8]"),
    ],
)
def test_model_that_does_not_fit_is_refused(bert, text, tmp_path, change, phrase):
    config = bert[1] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert phrase in refusal(
        "train ernie --init-from", bert[1], "--data", text, "--out", tmp_path / "run"
    )


@pytest.mark.integration
def test_bert_base_chinese_starts_at_its_own_loss(hub, shared_data, tmp_path):
    from transformers import BertForMaskedLM

    hub(name := "google-bert/bert-base-chinese")
    options = "--init-from", name, "--data", shared_data / "cmrc2018.jsonl.gz", "--out", tmp_path
    ours, theirs, count = first_batch_losses(BertForMaskedLM.from_pretrained(name), *options)
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours / count < 4.5


def test_preset_sets_defaults_that_options_overrule(text, tmp_path):
    config = specify_command(
        words("ernie --preset base --batch 2 --data", text, "--out", tmp_path), None
    ).config
    assert (config.model.ffn_hidden, config.vocab_size, config.batch) == (3072, 18_000, 2)
    assert "did you mean base" in refusal("train ernie --preset bass")
