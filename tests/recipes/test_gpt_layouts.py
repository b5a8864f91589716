"""The layout is not a hyperparameter: whole runs of the trainer against the one-process run."""

import itertools
from functools import cache

import pytest
import torch

import shoal
from shoal.cli.train import specify_command
from shoal.distributed import local
from shoal.distributed.rendezvous import Place
from shoal.training.trainer import Trainer
from tests.closeness import assert_tensors_equal
from tests.parallel.test_data_parallel import gradients
from tests.runs import TINY_GPT, assert_identical, assert_same_curve, command, metrics, words
from tests.tiers import integration, integration_except, slow

MODELS = {
    "naive": "--model.kv-heads 1 --model.z-loss 0.001",
    "switch": "--model.gate switch --model.style gpt2",
    "gshard": "--model.gate gshard --model.capacity-factor 0.8",
    "sigmoid": "--model.gate sigmoid --model.shared-experts 1 --model.bias-rate 0.01",
}
SPLITS = [("dp=2", ""), ("ep=2", ""), ("dp=2,ep=2", ""), ("dp=1", "--micro-batch 3")]


@pytest.fixture(scope="module")
def options(text):
    def of(gate, precision="fp64"):
        common = f"--steps 20 --eval-every 10 --device cpu --precision {precision} --data"
        return words("gpt", TINY_GPT, MODELS[gate], common, text)

    return of


@pytest.fixture(scope="module")
def one_process(options, tmp_path_factory):
    @cache
    def run(gate):
        command("train", options(gate), "--out", out := tmp_path_factory.mktemp(gate))
        return out

    return run


@pytest.mark.parametrize(("layout", "extra"), integration_except(SPLITS, ("dp=2,ep=2", "")))
@pytest.mark.parametrize("gate", MODELS)
def test_curve_follows_one_process(on, options, one_process, tmp_path, gate, layout, extra):
    on(layout, command, "train", options(gate), extra, "--layout", layout, "--out", tmp_path)
    assert_same_curve(tmp_path, one_process(gate))
    for key in ("tokens_per_expert", "dropped_tokens"):
        assert metrics(tmp_path)[-1][key] == metrics(one_process(gate))[-1][key]


AXES = ("dp", "fsdp", "ep", "tp", "pp")
PAIRS = [f"{first}=2,{second}=2" for first, second in itertools.combinations(AXES, 2)]
EVERY = [*(f"{axis}=2" for axis in AXES), *PAIRS, "ep=2,tp=2,pp=2"]
# Each has what the other lacks: grouped queries and a separate head, or biases and a tied one.
STYLES = {
    "sigmoid": "--model.heads 4 --model.kv-heads 2 --model.z-loss 0.001 --vocab-size 301",
    "switch": "--batch 7 --model.expert-hidden 23",
}


@pytest.fixture(scope="module")
def eight_steps(options, tmp_path_factory):
    """For a gate, the command and its run on one process."""

    @cache
    def run(gate):
        arguments = words("train", options(gate), STYLES[gate], "--steps 8 --val-limit 8")
        command(arguments, "--out", out := tmp_path_factory.mktemp(gate))
        return arguments, out

    return run


def tier_of(layout, style):
    """The case in its tier. A pair's second style and the three axes at once are slow."""
    axes, is_first = layout.count("="), style == next(iter(STYLES))
    if layout in ("fsdp=2", "ep=2", "tp=2,pp=2", "dp=2,tp=2"):
        return (layout, style)
    return (integration if axes == 1 or (axes == 2 and is_first) else slow)(layout, style)


@pytest.mark.parametrize(
    ("layout", "gate"), [tier_of(layout, style) for layout in EVERY for style in STYLES]
)
def test_every_axis_and_pair_follows_one_process(on, eight_steps, tmp_path, layout, gate):
    arguments, reference = eight_steps(gate)
    on(layout, command, arguments, "--layout", layout, "--out", tmp_path)
    assert_same_curve(tmp_path, reference)
    assert metrics(tmp_path)[-1]["aux_loss"] == pytest.approx(metrics(reference)[-1]["aux_loss"])
    assert metrics(tmp_path)[-1]["tokens_per_expert"] == metrics(reference)[-1]["tokens_per_expert"]


@pytest.mark.parametrize("shift", [n if n == 3 else slow(n) for n in range(1, 15)])
def test_checkpoint_goes_from_any_layout_to_any_other(on, eight_steps, tmp_path, shift):
    arguments, reference = eight_steps("switch")
    layouts = EVERY[:-1] if shift == 3 else EVERY
    for stop in range(1, 9):
        layout = layouts[(stop * shift + 3 * (stop > 4)) % len(layouts)]
        on(layout, command, arguments, f"--layout {layout} --stop-at {stop} --out", tmp_path)
    assert_same_curve(tmp_path, reference)


@pytest.mark.parametrize("what", ["", "experts"])
@pytest.mark.parametrize("layout", [integration("dp=1"), "fsdp=2,ep=2", integration("tp=2,pp=2")])
def test_recompute_changes_no_metric(on, eight_steps, tmp_path, layout, what):
    arguments, reference = eight_steps("switch")
    on(layout, command, arguments, f"--recompute {what} --layout {layout} --out", tmp_path)
    assert_same_curve(tmp_path, reference)
    for key in ("aux_loss", "dropped_tokens"):
        assert metrics(tmp_path)[-1][key] == pytest.approx(metrics(reference)[-1][key])


@pytest.mark.parametrize(
    ("layout", "choice"),
    [
        ("fsdp=2,ep=2", "--sharding-stage 2 --micro-batch 1"),
        ("pp=2", "--pipeline-schedule interleaved"),
        ("ep=2,pp=2", "--pipeline-schedule interleaved"),
        integration("fsdp=2,pp=2", "--pipeline-schedule interleaved --recompute"),
    ],
)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-8), integration("fp32", 1e-4)])
def test_sharding_stage_and_schedule_change_no_metric(
    on, options, tmp_path, layout, choice, precision, tolerance
):
    arguments = words("train", options("sigmoid", precision), "--model.layers 4 --steps 3")
    on(layout, command, arguments, choice, "--layout", layout, "--out", tmp_path / "split")
    command(arguments, "--out", tmp_path / "one")
    assert_same_curve(tmp_path / "split", tmp_path / "one", tolerance)


@pytest.mark.integration
def test_weights_gathered_in_bf16_follow_one_process(on, options, tmp_path):
    arguments = words("train", options("naive", "bf16"), "--steps 3 --out")
    on(4, command, arguments, tmp_path / "split", "--layout fsdp=2,ep=2")
    command(arguments, tmp_path / "one")
    assert_same_curve(tmp_path / "split", tmp_path / "one", 0.01)


def saved_elements(*parts):
    trainer, sizes = Trainer(specify_command(words(*parts), None), shoal.init(device="cpu")), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        trainer.model(**trainer._batch(1)[0])
    return sum(sizes)


def test_recompute_keeps_fewer_activations(options, tmp_path):
    choices = "", "--recompute experts", "--recompute"
    plain, experts, blocks = (
        saved_elements(options("naive"), c, "--out", tmp_path) for c in choices
    )
    assert plain > 1.2 * experts > 1.5 * blocks


def largest_part(layout, *parts):
    spec, asked = specify_command(words(*parts, "--layout", layout), Place.from_environment()), []
    give = spec.recipe.initial_value
    spec.recipe.initial_value = lambda name, *rest: asked.append(name) or give(name, *rest)
    model = Trainer(spec, shoal.init(layout, device="cpu")).model
    parts = {name: local(p) for name, p in model.named_parameters()}
    made = [part for name, part in parts.items() if name in asked]
    assert sum(p.numel() for p in made) == sum(p.numel() for p in parts.values())
    return sum(p.untyped_storage().nbytes() for p in made)


@pytest.mark.parametrize("layout", ["fsdp=2", "tp=2", "pp=2"])
def test_each_process_makes_only_its_half_of_the_model(on, options, tmp_path, layout):
    arguments = words(options("gshard"), "--out", tmp_path)
    assert max(on(2, largest_part, layout, arguments)) < 0.52 * largest_part("dp=1", arguments)


def test_dense_model_in_fp16_on_stages_and_tensors(on, options, tmp_path):
    arguments = words(
        "train",
        options("naive", "fp16"),
        "--model.kv-heads 2 --model.experts 0 --steps 4 --loss-scale 64",
    )
    on(
        4,
        command,
        arguments,
        "--layout tp=2,pp=2 --allow-ops silu --recompute --out",
        tmp_path / "split",
    )
    command(arguments, "--precision fp32 --out", tmp_path / "one")
    assert_same_curve(tmp_path / "split", tmp_path / "one", 0.01)


def third_gradients(layout, *parts):
    spec = specify_command(words(*parts, "--layout", layout), Place.from_environment())
    trainer = Trainer(spec, shoal.init(layout, device="cpu"))
    seen = []
    trainer.optimizer.register_step_pre_hook(lambda *_: seen.append(gradients(trainer.model)))
    for step in (1, 2, 3):
        trainer.step(step)
    return seen[-1]


@pytest.mark.parametrize("gate", integration_except(MODELS, "naive", "sigmoid"))
def test_each_raw_gradient_equals_one_process(on, options, tmp_path, gate):
    arguments = words(options(gate), "--optim.clip 0 --out", tmp_path)
    expected = third_gradients("dp=1", arguments)
    for layout, extra in SPLITS:
        assert_tensors_equal(on(layout, third_gradients, layout, arguments, extra)[-1], expected)


@pytest.mark.parametrize("gate", integration_except(MODELS, "gshard"))
def test_run_resumes_on_other_layouts(on, options, one_process, tmp_path, gate):
    for layout, stop in (("dp=2,ep=2", 5), ("dp=1", 10), ("ep=2", 15), ("dp=2", 20)):
        attempt = f"--layout {layout} --stop-at {stop} --out"
        on(layout, command, "train", options(gate), attempt, tmp_path)
    assert_same_curve(tmp_path, one_process(gate))


@pytest.mark.parametrize("layout", ["dp=2,ep=2", "dp=4"])
def test_resume_on_the_same_four_processes_is_bit_identical(on, options, tmp_path, layout):
    arguments = words("train", options("gshard", "fp32"), "--steps 8 --layout", layout, "--out")
    on(4, command, arguments, tmp_path / "whole")
    on(4, command, arguments, tmp_path / "resumed", "--stop-at 3")
    on(4, command, arguments, tmp_path / "resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_lower_precisions_stay_near_fp64(on, options, one_process, tmp_path, precision, tolerance):
    on(2, command, "train", options("naive", precision), "--layout ep=2 --out", tmp_path)
    assert_same_curve(tmp_path, one_process("naive"), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-8), ("bf16", 0.05)])
def test_cuda_follows_the_cpu(gpu, options, tmp_path, precision, tolerance):
    short = "--steps 3 --val-limit 4 --out"
    command("train", options("sigmoid", precision), f"--device {gpu}", short, tmp_path / "gpu")
    command("train", options("sigmoid"), short, tmp_path / "cpu")
    assert_same_curve(tmp_path / "gpu", tmp_path / "cpu", tolerance)


@pytest.mark.gpu
def test_cuda_resumes_exactly_in_bf16(gpu, options, tmp_path):
    short = f"--model.layers 1 --half-weights --steps 2 --val-limit 2 --device {gpu} --out"
    command("train", options("gshard", "bf16"), short, tmp_path / "whole")
    for stop in (1, 2):
        command("train", options("gshard", "bf16"), short, tmp_path / "parts", f"--stop-at {stop}")
    assert_same_curve(tmp_path / "parts", tmp_path / "whole", 0)
