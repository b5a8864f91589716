"""What a GPU would hold, send, wait for and compile, traced at small sizes."""

from functools import cache, partial

import pytest
import torch
from traced import bytes_against_bf16, loss_bytes, waits_in_a_layer
from tracing import trace

from shoal.planning.fake_gpu import FAKE_DEVICE, FakeGPU
from tests import families
from tests.runs import words
from tests.tiers import integration

GPT = "gpt --precision bf16 --seq-len 32 --vocab-size 320 --model.hidden 256 --model.heads 2"
ERNIE = "ernie --seq-len 32 --vocab-size 320 --model.hidden 32 --model.heads 2"


@pytest.fixture(scope="module")
def run(text):
    return cache(lambda options: trace(words(options, "--data", text)))


def test_fake_card_counts_memory_and_each_kind_of_wait():
    with (gpu := FakeGPU()).installed():
        x = torch.arange(1024).to(FAKE_DEVICE, non_blocking=True)
        (x.double() * 2).sum()
        assert (gpu.held, gpu.peak, gpu.waits.total()) == (8192, 3 * 8192, 0)
        found = [int(x[5]), x[:2].tolist(), len(x[x < 7]), len(x.nonzero()), x.cpu().sum().item()]
        torch.ones(3).to(FAKE_DEVICE)
    assert found == [5, [0, 1], 7, 1023, 1023 * 512]
    assert gpu.waits.total() == 6


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        integration(f"{GPT} --model.gate gshard", 0),
        (f"{GPT} --layout fsdp=2,tp=2 --model.gate sigmoid --half-weights", 0),
        (f"{GPT} --layout ep=4", 1),
        integration(f"{GPT} --layout ep=4 --model.shared-experts 1 --model.style gpt2", 1),
        integration(f"{ERNIE} --precision bf16", 0),
        integration(f"{ERNIE} --precision fp32", 0),
    ],
)
def test_waits_in_a_layer(run, options, waits):
    assert waits_in_a_layer(run, options) == waits


def test_further_passes_add_no_wait(run):
    assert run(f"{GPT} --model.layers 1 --micro-batch 4").waits.total() == 2


def decode(trainer, start, rows):
    """Count the last of some steps, in which so many `rows` of 8 go on."""
    generator = trainer.spec.recipe.generator(trainer.model.eval(), False, 8)
    decoder = generator.new_decoder()
    with torch.no_grad(), generator.setting():
        decoder.step([], [], [[5, 6, 7], [8]], [4, 4], None)
        for count in rows:
            start()
            decoder.step(range(count), [9] * count, [], [], None)


@pytest.mark.parametrize("family", [None, "qwen3_moe", integration("gpt_oss")])
def test_decoding_steps_have_the_same_shapes_and_no_wait(family, text, tmp_path):
    options = words(GPT, "--model.layers 1 --data", text)
    if family:
        model = families.publish(family, tmp_path / "model", torch.bfloat16)
        options = words("lm --precision bf16 --seq-len 16 --data", text, "--init-from", model)
    early, late = (trace(options, partial(decode, rows=rows)) for rows in ([8, 8], [8, 7, 6, 5]))
    assert len(early.shapes) > 20
    assert (early.operators, early.shapes) == (late.operators, late.shapes)
    assert not early.waits and not late.waits


def test_rows_travel_in_bf16(run):
    found = run(f"{GPT} --layout ep=4 --model.layers 2")
    assert 1 <= bytes_against_bf16(found, hidden=256, held=2) < 1.02


def test_weights_are_gathered_in_bf16_once_each_way(run):
    found = run(f"{GPT} --layout fsdp=8 --model.layers 2")
    block = 4 * 256 * 256 + 8 * 3 * 256 * 512
    assert found.moved["allgather"] == pytest.approx(2 * 2 * 2 * block, rel=0.03)
    assert found.moved["reducescatter"] == pytest.approx(4 * 2 * block, rel=0.03)


@pytest.mark.parametrize("layout", ["dp=1", "tp=2"])
def test_loss_needs_no_memory_for_further_tokens(run, layout):
    options = f"{GPT} --model.layers 1 --model.hidden 16 --layout {layout}"
    assert loss_bytes(run, options, seq_len=32, batch=256) < 0.05


@pytest.mark.parametrize(
    "options",
    [
        "--model.gate switch --recompute experts",
        integration("--layout fsdp=2,tp=2 --recompute --model.shared-experts 1 --half-weights"),
        integration("--layout ep=2,tp=2 --recompute --model.shared-experts 1 --half-weights"),
    ],
)
def test_all_blocks_share_one_graph(run, options):
    found = run(f"{GPT} --model.layers 2 --compile {options}")
    assert (found.graphs, found.breaks) == (1, 0)


@pytest.mark.integration
def test_blocks_share_the_graphs_on_both_sides_of_the_experts_gather(run):
    options = f"{GPT} --compile --layout fsdp=2,ep=2,tp=2 --recompute --model.layers"
    assert 0 < run(f"{options} 2").graphs == run(f"{options} 3").graphs


@pytest.mark.integration
def test_no_graph_of_ernie_breaks(run):
    found = run(f"{ERNIE} --precision bf16 --model.layers 1 --compile")
    assert found.graphs and not found.breaks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "layout", "gib"),
    [("base", "dp=8", 40), ("large", "ep=8", 45), ("mixtral-8x7b", "fsdp=64", 70)],
)
def test_preset_fits_its_gpus(preset, layout, gib):
    assert trace(words(f"gpt --preset {preset} --layout {layout}")).peak < gib * 2**30
