"""`shoal plan` and --layout auto, against real runs, whole traces and closed forms."""

import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from plans import measured_peak
from tracing import trace

import shoal
from shoal.cli.train import parse_recipe
from shoal.distributed import Layout
from shoal.planning import GPUS, Choice, Estimator, hardware_named
from shoal.planning.hardware import REACHED
from shoal.training import specify_run
from tests import families
from tests.runs import TINY_GPT, assert_same_curve, command, refusal, shell, words
from tests.tiers import integration

DIGITS = Path(__file__).parents[2] / "examples" / "digits.py:Digits"
DEEP = "gpt --vocab-size 320 --seq-len 64 --batch 8 --model.hidden 64 --model.layers 5"
H100 = GPUS["h100"]


def estimate(arguments, layout, micro_batch, recompute=None, hardware=H100):
    kind, config = parse_recipe(words(arguments, "--dry-run"), "plan")
    estimator = Estimator(specify_run(kind, config, None, planned=True), hardware)
    return estimator.estimate(Choice(Layout.parse(layout), micro_batch, recompute))


def plan(capsys, *parts):
    capsys.readouterr()
    command("plan", *parts, "--json")
    return json.loads(capsys.readouterr().out)


def real_peak(arguments, layout):
    return measured_peak(words(arguments), shoal.init(layout, device="cpu", dtensor_rules=False))


@pytest.mark.parametrize(
    ("layout", "micro_batch", "recompute"),
    [("fsdp=2", 2, "blocks"), integration("pp=2", 2, None), integration("cp=2", 8, None)],
)
def test_the_peak_is_a_real_runs(on, layout, micro_batch, recompute, text, tmp_path):
    arguments = words(DEEP, "--steps 1 --device cpu --data", text, "--out", tmp_path)
    chosen = f"--layout {layout} --micro-batch {micro_batch} --recompute {recompute}"
    measured = on(layout, real_peak, words(arguments, chosen), layout)[0]
    hardware = replace(hardware_named("cpu", 2), threads=1)
    found = estimate(arguments, layout, micro_batch, recompute, hardware)
    assert found.peak == pytest.approx(measured, rel=0.1)


@pytest.mark.integration
def test_shallow_traces_give_what_one_of_all_blocks_does(text):
    arguments = words(DEEP, "--precision bf16 --data", text)
    whole = trace(words(arguments, "--layout fsdp=2,ep=2 --micro-batch 1"))
    found = estimate(arguments, "fsdp=2,ep=2", 1)
    assert found.peak == pytest.approx(whole.peak, rel=0.02)
    assert found.sent == pytest.approx(whole.sent, rel=0.02)


@pytest.mark.parametrize(("precision", "tflops"), [("bf16", 989), ("fp32", 67)])
def test_time_is_that_of_the_counted_products(precision, tflops, text):
    """On a GPU whose memory and host take no time."""
    hardware = replace(H100, memory_gbs=1e15, operator_seconds=0)
    found = estimate(
        words(DEEP, "--precision", precision, "--data", text), "dp=1", 2, hardware=hardware
    )
    layer = 3 * (4 * 64 * 64 + 2 * 3 * 64 * 128) + 7 * 64 * 64 / 2
    seconds = 2 * 8 * 64 * ((5 * layer + 3 * 64 * 320) / tflops + 5 * 3 * 64 * 8 / 67) / 1e12
    assert found.step_seconds == pytest.approx(seconds / REACHED, rel=0.01)


def test_the_trace_shows_what_offload_frees(text):
    arguments = words(
        DEEP, "--model.layers 12 --model.hidden 128 --half-weights False --data", text
    )
    plain, optimizer, activations = (
        estimate(words(arguments, what and f"--offload {what}"), "dp=1", 4)
        for what in ("", "optimizer", "activations")
    )
    assert plain.peak - optimizer.peak == pytest.approx(2 * plain.memory["weights"], rel=0.02)
    assert (plain.host, optimizer.host) == (0, 2 * plain.memory["weights"])
    assert activations.host == pytest.approx(plain.peak - activations.peak, rel=0.35)
    kept = (each.memory["activations and buffers"] for each in (activations, plain))
    assert next(kept) < 0.3 * next(kept)


def test_it_ranks_what_fits_and_its_command_runs(text, tmp_path, capsys):
    options = words("gpt", TINY_GPT, "--steps 1 --out", tmp_path / "run", "--data", text)
    ranked = plan(capsys, options, "--gpus 2 --card A100")
    assert len({each["layout"] for each in ranked}) == len(ranked) > 2
    assert sorted(ranked, key=lambda each: each["step_seconds"]) == ranked
    assert all(each["fits"] and Layout.parse(each["layout"]).size() == 2 for each in ranked)
    assert not (tmp_path / "run").exists()
    command("plan", options, "--micro-batch 3 --recompute")
    printed = capsys.readouterr().out
    assert printed.startswith("Estimates")
    train = shlex.split(next(line for line in printed.splitlines() if "  shoal train" in line))
    assert train[-6:] == words("--layout dp=1 --micro-batch 3 --recompute blocks")
    command(train[1:])


def test_only_a_gpu_gets_a_time(text, tmp_path, capsys):
    options = words("gpt", TINY_GPT, "--micro-batch 8 --out", tmp_path / "run", "--data", text)
    (choice,) = plan(capsys, options, "--card cpu")
    assert choice["fits"] and choice["step_seconds"] is choice["run_seconds"] is None
    for name, more, has_time in (
        ("plan", "--card cpu", False),
        ("train", "--dry-run --device cpu", False),
        ("plan", "--card h100", True),
    ):
        command(name, options, more)
        printed = capsys.readouterr().out
        assert bool(re.search(r"\d (ms|s|min)\b|TFLOP", printed)) == has_time, printed


@pytest.mark.integration
def test_less_memory_takes_smaller_passes_and_then_more_gpus(text, capsys):
    options = words(DEEP, "--model.layers 3 --seq-len 256 --card h100 --data", text)
    (roomy,) = plan(capsys, options, "--gpus 1")
    (tight,) = plan(capsys, options, "--gpus 1 --memory", roomy["peak_gib"] / 2)
    assert tight["fits"] and tight["peak_gib"] <= roomy["peak_gib"] / 2
    assert tight["step_seconds"] > roomy["step_seconds"]

    memory = 3.5 * roomy["memory_gib"]["weights"]  # The state alone takes four times those.
    command("plan", options, "--gpus 1 --json --memory", memory)
    out, err = capsys.readouterr()
    assert [each["fits"] for each in json.loads(out)] == [False]
    train = shlex.split(next(line for line in err.splitlines() if "shoal train" in line))
    gpus = Layout.parse(train[train.index("--layout") + 1]).size()
    assert f"The fewest that would are {gpus} GPUs" in err
    assert plan(capsys, train[2:], "--card h100 --memory", memory)[0]["fits"]


@pytest.mark.integration
def test_a_published_model_needs_only_its_config(tmp_path, capsys):
    folder = families.publish("qwen3_moe", tmp_path / "model", torch.bfloat16)
    weights = (folder / "model.safetensors").stat().st_size
    (folder / "model.safetensors").unlink()
    families.write_chats(data := tmp_path / "chats.jsonl", 8)
    options = words("lm --init-from", folder, "--data", data, "--card h100 --layout dp=1")
    whole, adapted = (plan(capsys, options, more)[0] for more in ("", "--lora.rank 1"))
    assert whole["memory_gib"]["weights"] * 2**30 == pytest.approx(2 * weights, rel=0.15)
    assert adapted["memory_gib"]["weights"] < 0.7 * whole["memory_gib"]["weights"]


def test_a_users_batch_norm_keeps_its_whole_share(capsys):
    ranked = plan(capsys, [str(DIGITS)], "--batch 64 --card h100 --layout pp=2,dp=2")
    assert [each["micro_batch"] for each in ranked] == [32]


SHRINKING = """
import torch, shoal
class Mine(shoal.Recipe):
    def samples(self, paths):
        return torch.ones(64, 4, 4096), torch.ones(64)
    def build_model(self):
        return torch.nn.Sequential(*(torch.nn.Conv1d(4, 4, 2, 2) for _ in range(6)))
    def loss(self, output, targets):
        return output.mean()
"""


def test_blocks_that_change_the_shape_are_all_traced(tmp_path):
    (path := tmp_path / "mine.py").write_text(SHRINKING)
    hardware = replace(H100, memory_gbs=1e15, operator_seconds=0)
    found = estimate([f"{path}:Mine", "--precision", "fp32"], "dp=1", 16, hardware=hardware)
    products = 16 * 32 * (3 * sum(4096 >> n for n in range(1, 7)) - 2048)
    assert found.step_seconds == pytest.approx(2 * products / 67e12 / REACHED, rel=0.01)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--card h10", "did you mean h100"),
        ("--gpus 0 --card h100", "--gpus is 0"),
        ("--gpus 99999 --card h100", "at most 4,096"),
        ("--memory nan", "--memory is nan"),
        ("--gpus 4 --card h100 --layout dp=2", "--gpus and --layout give different"),
        ("--gpus 4 --device cpu", "--card h100"),
        ("--card h100 --layout ep=3", "cannot split 4 experts"),
    ],
)
def test_a_mistake_is_named(options, phrase, text):
    assert phrase in refusal("plan gpt", TINY_GPT, options, "--data", text)


@pytest.mark.integration
def test_auto_chooses_again_when_a_run_resumes_on_other_hardware(text, tmp_path):
    arguments = words("train gpt", TINY_GPT, "--steps 3 --precision fp64 --data", text, "--out")
    auto = words("shoal", arguments, tmp_path / "auto", "--device cpu --layout auto")
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m"
    attempts = (
        words(auto, "--nproc 2 --stop-at 1"),
        words(auto, "--stop-at 2"),
        words(torchrun, auto),
    )
    for attempt, size in zip(attempts, (2, 1, 2), strict=True):
        done = shell(attempt)
        assert done.returncode == 0, done.stderr
        (chosen,) = (line.split() for line in done.stdout.splitlines() if "auto chose" in line)
        assert Layout.parse(chosen[4]).size() == size
    command(arguments, tmp_path / "one")
    assert_same_curve(tmp_path / "auto", tmp_path / "one")


def test_under_fsdp_no_block_keeps_its_rounded_weights(tmp_path):
    """Autocast's cache would, to the end of the forward pass."""
    folder = families.publish("qwen3_moe", tmp_path / "model", num_hidden_layers=40, head_dim=1024)
    families.write_chats(data := tmp_path / "chats.jsonl", 8)
    arguments = words("lm --init-from", folder, "--data", data, "--precision bf16 --batch 64")
    found = estimate(arguments, "fsdp=32", 1, "blocks")
    rounded = 32 * found.memory["weights"] / 2
    assert found.memory["activations and buffers"] < 0.6 * rounded


def test_a_dry_run_goes_on_without_a_trace(tmp_path, capsys):
    (path := tmp_path / "mine.py").write_text(
        SHRINKING.replace("return output.mean()", "return {0: output}[int(output.mean())]")
    )
    command(f"train {path}:Mine --dry-run --out", tmp_path / "run")
    assert "optimizer state" in (printed := capsys.readouterr().out)
    assert "Activations come on top: a step of Mine cannot be traced" in printed
    assert "give a --layout by hand" in refusal(f"plan {path}:Mine --card h100")
