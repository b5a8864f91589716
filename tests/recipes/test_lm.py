"""What the lm recipe reads, refuses and says; and transformers' models in a user's own loop."""

import json
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import shoal
from shoal.data.stored import WeightFiles
from shoal.distributed import local
from tests import families
from tests.closeness import assert_tensors_equal
from tests.runs import command, metrics, refusal, words
from tests.tuning import first_step, load, padded, step_of


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    families.write_chats(path := tmp_path_factory.mktemp("lm") / "chats.jsonl", 6)
    return path


@pytest.fixture
def source(tmp_path):
    return families.publish("mixtral", tmp_path / "source", num_hidden_layers=2, pad_token_id=0)


def options(source, chats, how="--init-from"):
    return words(
        "lm",
        how,
        source,
        "--data",
        chats,
        "--val-data",
        chats,
        "--batch 6 --out",
        source.parent / "run",
    )


def changed(source, **changes):
    path = source / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.5}),
        ("gpt2", {}),
        ("cohere", {}),  # Its norm looks like an RMSNorm, and centres the values.
        ("llama4_text", {}),
    ],
)
def test_other_models_equal_transformers(family, changes, chats, tmp_path):
    source = families.publish(family, tmp_path / "source", **changes)
    line, grads = first_step(options(source, chats))
    model = load(source, torch.float32)
    model.set_attn_implementation("eager")
    loss, expected = step_of(model, padded(families.write_chats(tmp_path / "again", 6)))
    assert line["loss"] == pytest.approx(loss, rel=1e-5)
    assert_tensors_equal(grads, expected, 1e-4)


def test_text_is_cut_into_windows(source, tmp_path):
    ids = torch.randint(7, 64, (32,))
    (text := tmp_path / "a.txt").write_text(" ".join(families.WORDS[n] for n in ids))
    line, _ = first_step(words(options(source, text), "--seq-len 16 --batch 2"))
    logits = load(source)(ids.view(2, 16)).logits.flatten(0, 1)
    assert line["loss"] == pytest.approx(
        F.cross_entropy(logits, F.pad(ids[1:], (0, 1), value=2)).item(), rel=1e-5
    )


def experts_read(arguments):
    read, keys = WeightFiles._read, Counter()

    def counted(self, path, name, index):
        keys[name] += (part := read(self, path, name, index)).numel()
        return part

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightFiles, "_read", counted)
        first_step(arguments, "ep=2,pp=2")
    # A row of each is read for the digest.
    return sorted(
        {key.split(".w")[0] for key, count in keys.items() if count > 32 and "experts" in key}
    )


@pytest.mark.integration
def test_each_process_reads_only_its_own_experts(source, chats, on):
    found = on(4, experts_read, options(source, chats))
    each = "model.layers.{}.block_sparse_moe.experts.{}"
    assert sorted(found) == [
        [each.format(layer, e), each.format(layer, e + 1)] for layer in (0, 1) for e in (0, 2)
    ]


def test_an_architecture_starts_from_its_familys_values_on_any_layout(source, chats, on):
    arguments = words(
        options(source, chats, "--architecture"), "--precision fp64 --optim.lr 0 --steps 1"
    )
    (line, grads), (split, parts) = (
        first_step(arguments),
        on(4, first_step, arguments, "ep=2,tp=2")[0],
    )
    assert split["loss"] == pytest.approx(line["loss"], rel=1e-12)
    assert_tensors_equal(parts, grads)
    command("train", arguments)
    command("export", source.parent / "run", "--out", out := source.parent / "out")
    weights = load_file(out / "model.safetensors")
    assert weights.keys() == load_file(source / "model.safetensors").keys()
    assert not weights["model.embed_tokens.weight"][0].any()  # That of the padding.
    for key, values in weights.items():
        mean, deviation = (1, 0) if "norm" in key else (0, 0.1)
        assert (values - mean).square().mean().sqrt() == pytest.approx(deviation, rel=0.2), key


def test_a_config_alone_gets_a_tokenizer_from_the_data(chats, tmp_path):
    families.tiny_config("olmoe", vocab_size=300).to_json_file(config := tmp_path / "config.json")
    command("train", options(config, chats, "--architecture"), "--steps 1")
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(300), rel=0.1)


def test_an_export_keeps_the_weights_that_the_model_has_no_use_for(source, chats):
    extra = {"model.mtp.weight": torch.randn(3, 2)}
    save_file(load_file(source / "model.safetensors") | extra, source / "model.safetensors")
    command("train", options(source, chats))
    command("export", source.parent / "run", "--out", source.parent / "out")
    assert load_file(source.parent / "out/model.safetensors")["model.mtp.weight"].equal(
        extra["model.mtp.weight"]
    )


def test_a_dry_run_counts_what_is_active_and_trained_and_shows_a_chat(source, chats, capsys):
    command(
        "train",
        options(source, chats),
        "--lora.rank 1 --lora.targets attention --layout ep=4 --dry-run",
    )
    said, total = capsys.readouterr().out, load(source).num_parameters()
    adapters = 2 * (2 * (32 + 32) + 2 * (32 + 16))
    idle = 2 * 2 * 3 * 32 * 24
    assert (
        f"{total + adapters:,} in total, {total + adapters - idle:,} active, {adapters} trained"
        in said
    )
    assert "<end>»" in said
    assert not (source.parent / "run").exists()


@pytest.mark.parametrize(
    ("changes", "more", "expected"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "", "is quantized by awq"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "", "of type novel"),
        ({"model_type": "t5"}, "", "no causal language model"),
        ({"model_type": "bert"}, "", "no causal language model"),
        ({"hidden_size": "many"}, "", "a config.json that mixtral refuses"),
        ({"intermediate_size": 8}, "", "its config.json implies"),
        ({"num_hidden_layers": 3}, "", "lacks the weight model.layers.2"),
        ({"router_jitter_noise": 0.1}, "--layout dp=2", "router_jitter_noise 0.1, whose draws"),
        ({}, "--layout ep=3", "ep=3 cannot split 4 experts"),
        ({}, "--layout tp=4", "tp=4 cannot split the 2 heads"),
        ({}, "--layout pp=3", "needs a block for each stage"),
        ({}, "--seq-len 200", "128 positions"),
        ({}, "--seq-len 4", "raise --seq-len"),
        ({}, "--lora.alpha 4", "need a --lora.rank"),
        ({}, "--lora.rank 1 --lora.targets mlp", "use attention or experts"),
        ({}, "--architecture gpt2.json", "gpt2.json"),
        ({}, "--prompt-field mesages --completion-field b", "did you mean --prompt-field messages"),
    ],
)
def test_what_cannot_be_done_is_refused_before_it_starts(source, chats, changes, more, expected):
    changed(source, **changes)
    assert expected in refusal("train", options(source, chats), more)
    assert not (source.parent / "run").exists()


def test_weights_in_eight_bits_are_refused(source, chats):
    weights = {
        key: x.to(torch.float8_e4m3fn) for key, x in load_file(source / "model.safetensors").items()
    }
    save_file(weights, source / "model.safetensors")
    assert "quantized to float8_e4m3fn" in refusal("train", options(source, chats))


def test_a_family_without_the_interface_for_experts_is_refused_on_ep(chats, tmp_path):
    source = families.publish("llama4_text", tmp_path / "source")
    assert "llama4_text has none that use" in refusal(
        "train", options(source, chats), "--layout ep=2"
    )


def test_without_its_noise_a_model_trains_alike_on_any_layout(source, chats, on):
    arguments = words(options(source, chats), "--precision fp64")
    expected = first_step(arguments)[0]["loss"]
    changed(source, attention_dropout=0.5)
    assert first_step(arguments)[0]["loss"] != pytest.approx(expected, rel=1e-4)
    assert on(2, first_step, words(arguments, "--noise False"), "dp=2")[0][0][
        "loss"
    ] == pytest.approx(expected, rel=1e-9)


def own_loop(source, batch, layout):
    mesh, model = shoal.init(layout), load(source).train()
    plan = {"model.layers.*": shoal.Stage()} if "pp" in layout else None
    own = {name: x.chunk(mesh.data_size)[mesh.data_rank] for name, x in batch.items()}
    try:
        shoal.distribute(model, mesh, plan)
        losses = shoal.forward_backward(model, (own, own["labels"]), lambda out, _: out.loss)
    except shoal.ShoalError as error:
        return str(error)
    grads = {name: shoal.whole(p.grad) for name, p in model.named_parameters()}
    return float(losses["loss"]), grads, len(local(model.model.layers[0].mlp.experts.down_proj))


def test_distribute_shares_out_experts_and_pools_their_balance_loss(source, on):
    changed(source, output_router_logits=True, router_aux_loss_coef=1.0)
    tokens = torch.randint(7, 64, (4, 9))
    loss, expected = step_of(load(source), batch := {"input_ids": tokens, "labels": tokens})
    ours, grads, held = on(2, own_loop, source, batch, "ep=2")[0]
    assert (ours, held) == (pytest.approx(loss, rel=1e-6), 2)
    assert_tensors_equal(grads, expected, 1e-5)
    assert "aux_loss would be wrong" in on(2, own_loop, source, batch, "pp=2")[1]


RECIPE = """
import torch, shoal, transformers

class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = transformers.AutoModelForCausalLM.from_pretrained({source!r})
        self.frozen = torch.nn.Dropout().eval()

    def forward(self, tokens):
        assert self.inner.model.training == torch.is_grad_enabled() and not self.frozen.training
        return self.inner(tokens, use_cache=False).logits

class Mine(shoal.Recipe):
    def samples(self, paths):
        tokens = torch.randint(64, (40, 9), generator=torch.Generator().manual_seed(0))
        return tokens[:, :-1], tokens[:, 1:]

    def build_model(self):
        return Wrapper()

    def loss(self, logits, targets):
        return torch.nn.functional.cross_entropy(logits.mT, targets)
"""


def test_a_users_recipe_trains_a_pretrained_model_in_training_mode_and_in_fp64(
    source, on, tmp_path
):
    (path := tmp_path / "mine.py").write_text(RECIPE.format(source=str(source)))
    arguments = words(
        f"{path}:Mine --precision fp64 --batch 4 --steps 2 --eval-every 1 --val-share 0.1 --out",
        tmp_path / "run",
    )
    assert_tensors_equal(on(2, first_step, arguments, "ep=2")[0][1], first_step(arguments)[1])
    command("train", arguments)
    assert len(metrics(tmp_path / "run")) == 2
