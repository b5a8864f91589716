"""Dense first layers, groups of experts, a routed scale, dropout and multi-token prediction."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import shoal
from shoal.nn import TokenDropout
from shoal.nn.attention import rotary_angles
from shoal.recipes.gpt.config import ModelConfig
from shoal.recipes.gpt.model import GPT
from tests import families
from tests.recipes.test_gpt_import import FROZEN, assert_logits
from tests.runs import TINY_GPT, assert_same_curve, command, metrics, refusal, words
from tests.tiers import integration

GROUPS = "--model.experts 8 --model.groups 4 --model.top-groups 2 --model.top-k 3"
OTHERS = "--model.dense-layers 1 --model.dense-hidden 20 --model.routed-scale 2.5"


@pytest.mark.parametrize(
    ("design", "kind"),
    [
        (f"{GROUPS} {OTHERS} --model.gate sigmoid --model.bias-rate 0.1", "glm4_moe"),
        (OTHERS, "qwen2_moe"),
        (f"{OTHERS} --model.qk-norm --model.dropout 0.2", "qwen3_moe"),
        ("--model.routed-scale 0.5 --model.mtp-depth 1", "mixtral"),
    ],
)
def test_transformers_computes_the_export_and_it_comes_back(design, kind, text, tmp_path):
    run, out, again = (tmp_path / name for name in ("run", "out", "again"))
    options = "--steps 2 --val-limit 2 --seq-len 32 --model.init-std 0.3 --data"
    command("train gpt", TINY_GPT, design, options, text, "--out", run)
    command("export", run, "--out", out)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert theirs.config.model_type == kind
    assert_logits(run, theirs)
    command(
        "train gpt", FROZEN, "--model.bias-rate 0 --init-from", out, "--data", text, "--out", again
    )
    assert_logits(again, theirs)


def test_a_softmax_gate_ranks_groups_by_their_best_expert():
    layer = shoal.MoE(6, 4, 6, 2, groups=3, top_groups=1, normalize=False, routed_scale=2)
    layer.router.weight.data = torch.eye(6)
    shares = torch.tensor([0.3, 0.01, 0.29, 0.28, 0.06, 0.06])
    choices, weights = layer.router(shares.log()[None, None])
    assert choices.flatten().tolist() == [0, 1]
    torch.testing.assert_close(weights.flatten(), 2 * shares[:2])


def test_multi_token_prediction_adds_the_loss_of_its_paper():
    torch.manual_seed(0)
    config = ModelConfig(hidden=16, layers=1, heads=2, experts=0, mtp_depth=2, mtp_weight=0.4)
    model, text = GPT(config, 11, 7).double(), torch.randint(11, (3, 8))
    tokens, targets = text[:, :-1], text[:, 1:]
    loss, added = model(tokens, targets), shoal.aux_loss(model)

    def mean_loss(features, wanted):
        return F.cross_entropy(F.linear(features, model.head.weight).mT, wanted)

    x, expected = model.features(tokens), 0
    torch.testing.assert_close(loss / targets.numel(), mean_loss(x, targets))
    for k, depth in enumerate(model.ahead.depths, 1):
        parts = depth.features_norm(x[:, :-1]), depth.token_norm(model.embedding(text[:, k:-1]))
        angles = rotary_angles(torch.arange(7 - k), 8, 1e4, torch.float64, (), None)
        x = depth.block(torch.cat(parts, 2) @ depth.join.weight.T, angles, None)
        expected += 0.4 / 2 * mean_loss(depth.norm(x), text[:, k + 1 :])
    torch.testing.assert_close(added, expected)
    weights = [model.embedding.weight, model.head.weight, model.blocks[0].attention.out.weight]
    torch.testing.assert_close(*(torch.autograd.grad(y, weights) for y in (added, expected)))


def test_a_run_starts_from_another_with_or_without_its_further_blocks(text, tmp_path):
    options = words("train gpt --steps 1 --val-limit 2 --optim.lr 0 --data", text, "--out")
    command(options, tmp_path / "a", TINY_GPT, "--model.mtp-depth 1")
    command(options, tmp_path / "b", "--lora.rank 2 --init-from", tmp_path / "a")
    command(options, tmp_path / "c", "--model.mtp-depth 2 --init-from", tmp_path / "a")
    losses = [metrics(tmp_path / name, "val_loss")[-1]["val_loss"] for name in "abc"]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-6)


def test_dropout_drops_its_share_and_keeps_the_mean():
    layer, x = TokenDropout(0.25), torch.ones(8, 64, 128)
    out = layer(x, None)
    assert out.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float((out == 0).float().mean()) == pytest.approx(0.25, abs=0.01)
    assert len(out.flatten(0, 1).unique(dim=0)) == 8 * 64
    assert layer.eval()(x, None) is x


@pytest.mark.parametrize(
    ("data", "layout"),
    [
        ("text", "cp=2,tp=2 --recompute"),
        integration("chats", "ep=2,pp=2 --micro-batch 1"),
        integration("chats", "fsdp=2,pp=2"),
    ],
)
def test_all_of_them_follow_one_process(on, data, layout, text, tmp_path):
    families.write_chats(chats := tmp_path / "chats.jsonl", 20)
    options = words(
        "train gpt", TINY_GPT, GROUPS, OTHERS, "--steps 3 --seq-len 31 --precision fp64"
    )
    options = words(options, "--model.mtp-depth 2")
    options = words(options, "--val-limit 4 --data", text if data == "text" else chats, "--out")
    command(options, tmp_path / "one", "--model.dropout 0.3")
    on(4, command, options, tmp_path / "split", "--model.dropout 0.3 --layout", layout)
    assert_same_curve(tmp_path / "split", tmp_path / "one")
    command(options, tmp_path / "none", "--stop-at 1")
    assert metrics(tmp_path / "none")[0]["loss"] != metrics(tmp_path / "one")[0]["loss"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--model.groups 3", "divide the 4 experts"),
        ("--model.groups 4", "hold a token's 2"),
        ("--model.dense-layers 2", "fewer than --model.layers"),
        ("--model.dense-hidden 8", "--model.dense-layers"),
        ("--model.experts 0 --model.routed-scale 2", "for a model with experts"),
        ("--model.dropout 1", "--model.dropout is 1"),
        ("--model.mtp-depth 1 --lora.rank 2", "leave it out with --lora.rank"),
    ],
)
def test_a_design_that_cannot_be_is_refused(options, phrase, tmp_path):
    assert phrase in refusal("train gpt", TINY_GPT, options, "--out", tmp_path)
