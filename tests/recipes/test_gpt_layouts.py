"""The layout is not a hyperparameter: whole runs of the trainer against the one-process run."""

from functools import cache

import pytest

import shoal
from shoal.cli._train import plan_command
from shoal.parallel._mesh import Place
from shoal.training._loop import Trainer
from tests.closeness import assert_tensors_equal
from tests.parallel.test_parallelize import gradients
from tests.runs import TINY_GPT, assert_identical, assert_same_curve, command, metrics, words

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


@pytest.mark.parametrize(("layout", "extra"), SPLITS)
@pytest.mark.parametrize("gate", MODELS)
def test_curve_follows_one_process(on, options, one_process, tmp_path, gate, layout, extra):
    on(layout, command, "train", options(gate), extra, "--layout", layout, "--out", tmp_path)
    assert_same_curve(tmp_path, one_process(gate))
    for key in ("tokens_per_expert", "dropped_tokens"):
        assert metrics(tmp_path)[-1][key] == metrics(one_process(gate))[-1][key]


def third_gradients(layout, *parts):
    plan = plan_command(words(*parts, "--layout", layout), Place.from_environment())
    trainer = Trainer(plan, shoal.init(layout, device="cpu"))
    seen = []
    trainer.optimizer.register_step_pre_hook(lambda *_: seen.append(gradients(trainer.model)))
    for step in (1, 2, 3):
        trainer.step(step)
    return seen[-1]


@pytest.mark.parametrize("gate", MODELS)
def test_each_raw_gradient_equals_one_process(on, options, tmp_path, gate):
    arguments = words(options(gate), "--optim.clip 0 --out", tmp_path)
    expected = third_gradients("dp=1", arguments)
    for layout, extra in SPLITS:
        assert_tensors_equal(on(layout, third_gradients, layout, arguments, extra)[-1], expected)


@pytest.mark.parametrize("gate", MODELS)
def test_run_resumes_on_other_layouts(on, options, one_process, tmp_path, gate):
    for layout, stop in (("dp=2,ep=2", 5), ("dp=1", 10), ("ep=2", 15), ("dp=2", 20)):
        sitting = f"--layout {layout} --stop-at {stop} --out"
        on(layout, command, "train", options(gate), sitting, tmp_path)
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


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-8), ("bf16", 0.05)])
def test_cuda_follows_the_cpu(options, one_process, tmp_path, precision, tolerance):
    command("train", options("naive", precision), "--device cuda --out", tmp_path)
    assert_same_curve(tmp_path, one_process("naive"), tolerance)
