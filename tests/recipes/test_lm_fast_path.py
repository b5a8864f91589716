"""What `lm` runs with no options on a GPU: in Triton's interpreter, and in traces."""

from collections import Counter
from unittest import mock

import open_models
import pytest
import torch
import torch.nn.functional as F
import transformers
from stand_in import standing_in
from tracing import trace

import shoal
from shoal.cli.train import specify_command
from shoal.distributed import Place, transport
from shoal.nn.transformers.activations import activation_of
from shoal.ops import Formula
from shoal.ops import flash as flash_module
from shoal.ops.triton import launch
from shoal.parallel import checks
from shoal.training import Trainer
from tests import families
from tests.closeness import assert_tensors_equal
from tests.runs import assert_same_curve, command, words
from tests.tiers import integration
from tests.tuning import first_step, load, padded, step_of

FUSED = {"up_projection", "down_projection_backward", "weight_gradient", "rms_norm", "rotate"}


def tiny(family, folder, **changes):
    model = families.publish(family, folder / "model", torch.bfloat16, **changes)
    families.write_chats(data := folder / "chats.jsonl", 4)
    return words("lm --device cpu --batch 4 --init-from", model, "--data", data, "--val-data", data)


def two_layers(family):
    windows = (
        {"layer_types": ["sliding_attention", "full_attention"]} if family == "gpt_oss" else {}
    )
    return {"num_hidden_layers": 2, **windows}


@pytest.mark.parametrize("family", ["granitemoe", integration("gpt_oss"), integration("qwen3_moe")])
def test_the_chat_command_runs_on_the_kernels(device, request, tmp_path, family):
    options = words(
        "train", tiny(family, tmp_path, **two_layers(family)), "--lora.rank 3 --steps 2"
    )
    command(options, "--optim.lr 0.003 --out", tmp_path / "cpu")
    if device == "cpu":
        request.getfixturevalue("interpreter")
    with (
        mock.patch.object(launch, "find", wraps=launch.find) as found,
        mock.patch.object(flash_module._Flash, "apply", wraps=flash_module._Flash.apply) as flash,
        mock.patch("shoal.ops.backends.report_failure") as failures,
    ):
        command(options, "--optim.lr 0.003 --device", device, "--out", tmp_path / "gpu")
    assert {call.args[0] for call in found.call_args_list} >= FUSED
    assert flash.called and not failures.called
    assert_same_curve(tmp_path / "gpu", tmp_path / "cpu", 0.1)
    command("generate", tmp_path / "gpu", "--chat --prompt w3 --max-tokens 2 --device", device)


def on_stand_in(options, layout):
    with standing_in(), mock.patch("shoal.ops.backends._is_sound", return_value=True):
        return first_step(options, layout, disturbs=True)


@pytest.mark.parametrize(
    ("family", "layout", "tuned"),
    [
        ("gpt_oss", "ep=2", "--micro-batch 1"),
        integration("gpt_oss", "cp=2", "--lora.rank 3 --recompute"),
        integration("qwen3_moe", "fsdp=2", "--recompute experts"),
        ("qwen3_moe", "tp=2", "--lora.rank 3"),
    ],
)
def test_the_kernels_gradients_follow_fp64(interpreter, on, tmp_path, family, layout, tuned):
    # Every token takes every expert, so that no rounding changes its choice.
    options = tiny(family, tmp_path, num_experts_per_tok=4, **two_layers(family))
    options = words(options, tuned, "--steps 2 --out", tmp_path / "run")
    expected = first_step(words(options, "--precision fp64"), disturbs=True)[1]
    half = words(options, "--precision fp16 --half-weights --loss-scale 64")
    assert_tensors_equal(on(layout, on_stand_in, half, layout, timeout=280)[0][1], expected, 0.03)


@pytest.mark.parametrize("name", open_models.MODELS)
def test_a_layers_launches_grow_with_neither_chats_nor_experts_nor_the_rank(tmp_path, name):
    chats = open_models.write_chats(tmp_path / "chats.jsonl", 40, (12, 30))

    def in_two_layers(batch, experts, rank):
        def operators(layers):
            sizes = open_models.TINY | {"num_hidden_layers": layers, "num_local_experts": experts}
            model = open_models.write_model(name, tmp_path / f"{layers}-{experts}", **sizes)
            options = words(f"lm --batch {batch} --lora.rank {rank} --init-from", model)
            return trace(words(options, "--data", chats)).operators

        return operators(3) - operators(1)

    few, many = in_two_layers(2, 2, 8), in_two_layers(19, 24, 37)
    assert few == many and few["aten::_flash_attention_forward"] == few["up_projection"] == 2


def gathers_and_barriers(options):
    spec = specify_command(words(options, "--layout fsdp=2 --steps 3"), Place.from_environment())
    trainer = Trainer(spec, shoal.init("fsdp=2", device="cpu", dtensor_rules=False))
    for step in (1, 2):  # These are checked.
        trainer.step(step)
    sent, collective = Counter(), transport.ForFSDP.__call__

    def counted(self, output_tensor, input_tensor, op=None, **rest):
        sent[input_tensor.dtype] += input_tensor.numel() * (op is None)
        collective(self, output_tensor, input_tensor, op, **rest)

    with (
        mock.patch.object(transport.ForFSDP, "__call__", counted),
        mock.patch.object(checks, "gather_json", wraps=checks.gather_json) as meetings,
    ):
        trainer.step(3)
    return sent, sum(call.args[1].size > 1 for call in meetings.call_args_list)


def test_weights_are_gathered_in_bf16_and_ranks_do_not_meet_on_the_host(on, tmp_path):
    options = words(tiny("qwen3_moe", tmp_path), "--precision bf16 --out", tmp_path / "run")
    sent, barriers = on(2, gathers_and_barriers, options)[0]
    assert sent[torch.bfloat16] > 10 * sent[torch.float32] and barriers == 0


@pytest.mark.parametrize("options", ["", "--half-weights", "--half-weights --lora.rank 2"])
@pytest.mark.parametrize(
    "family", ["glm4_moe", integration("hunyuan_v1_moe"), integration("qwen3_moe")]
)
def test_a_router_computes_as_in_its_familys_own_bf16_model(tmp_path, family, options):
    options = words(tiny(family, tmp_path), options, "--precision bf16 --out", tmp_path / "run")
    spec, x = specify_command(options, None), torch.randn(1, 500, 32).bfloat16()
    ours = Trainer(spec, shoal.init(device="cpu", dtensor_rules=False)).model
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=x.dtype)
    with spec.config.autocast(spec.device):
        found = ours.model.layers[1].mlp.gate(x)[0]
    expected = theirs.model.layers[1].mlp.gate(x)[0]
    assert expected.dtype == (torch.bfloat16 if family == "qwen3_moe" else torch.float32)
    torch.testing.assert_close(found, expected)


def capped_after(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate).clamp(max=3) * up.clamp(-3, 3)


def test_an_activation_gets_a_formula_only_if_that_computes_the_same():
    def formula(function, is_gated=True):
        return activation_of(function, is_gated).formula

    gate_limit = formula(capped_after).gate_limit
    assert F.silu(torch.tensor(gate_limit)) == pytest.approx(3)
    assert formula(capped_after) == Formula(gate_limit=gate_limit, up_limit=3)
    assert formula(lambda x: F.relu(x) ** 2, False) == Formula(squared=True)
    assert formula(F.gelu, False) is None  # The exact form, which is within 0.0005 of a kernel's.
    assert formula(lambda x: x.chunk(2, -1)[0] * F.silu(x.chunk(2, -1)[1])) is None


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.3, "query_pre_attn_scalar": 3}),
        ("llama4_text", {"moe_layers": [], "no_rope_layers": [1, 0, 1, 1]}),
    ],
)
def test_capped_and_chunked_attention_follow_the_familys_own(tmp_path, family, changes):
    options = tiny(family, tmp_path, **changes)
    chats = families.write_chats(tmp_path / "chats.jsonl", 4)
    grads = first_step(words(options, "--out", tmp_path / "run"))[1]
    theirs = load(tmp_path / "model", torch.float32)
    theirs.set_attn_implementation("eager")
    assert_tensors_equal(grads, step_of(theirs, padded(chats))[1], 1e-4)
