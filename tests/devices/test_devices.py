import importlib.util
import itertools
import os

import pytest
import torch
import torch.nn.functional as F

from shoal.devices import registry
from shoal.devices.kinds import CPU, NPU
from shoal.devices.precision import mixed_precision
from shoal.training import loss_scale
from tests.runs import (
    TINY_GPT,
    assert_identical,
    assert_same_curve,
    command,
    metrics,
    refusal,
    shell,
    words,
)

PLUGIN = """
import shoal, torch

class Abacus(shoal.Device):
    name, backend = "abacus", "gloo"
    why_unusable = lambda self, processes: None
    bind = lambda self, local_rank: torch.device("cpu")
    memory = lambda self: (0, 0)
"""


def installed(folder, package, version, source, group, entries):
    (folder / f"{package}.py").write_text(source)
    (info := folder / f"{package}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *entries]))


def test_device_arrives_through_an_entry_point(tmp_path, monkeypatch, text):
    entries = ["abacus = beads:Abacus", "broken = beads:Missing"]
    installed(tmp_path, "beads", "1.0", PLUGIN, "shoal.devices", entries)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_known", {})
    arguments = words("train gpt", TINY_GPT, "--steps 1 --data", text, "--out", tmp_path / "run")
    assert "use fp32." in refusal(arguments, "--device abacus --precision bf16")
    assert "beads:Missing does not load" in refusal(arguments, "--device broken")
    command(arguments, "--device abacus")
    assert len(metrics(tmp_path / "run")) == 1


@pytest.mark.skipif(importlib.util.find_spec("torch_npu"), reason="torch_npu is installed")
def test_npu_without_torch_npu_is_refused(tmp_path):
    assert "torch_npu is not installed" in refusal("train ernie --device npu --out", tmp_path)


@pytest.mark.integration
def test_doctor_names_a_torch_npu_that_breaks_torch_and_checks_the_cpu(tmp_path):
    source = "raise ImportError('undefined symbol')"
    installed(tmp_path, "torch_npu", "2.1.0.post3", source, "torch.backends", ["npu = torch_npu:x"])
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = shell("shoal doctor", env=environment)
    assert done.returncode == 0, done.stderr
    assert "npu: not usable: torch_npu 2.1.0.post3 does not match torch" in done.stdout
    assert "cpu: usable (fp32, bf16, fp16, fp64" in done.stdout
    assert done.stdout.endswith("all_to_all: right on 2 process(es)\n")
    done = shell("shoal train gpt", env=environment, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "shoal doctor says why" in done.stderr


def test_npu_zeroes_gradients_only_for_the_optimizers_that_cannot_free_them():
    for name, freed in (("AdamW", True), ("NpuFusedAdamW", False)):
        (weight := torch.ones(2, requires_grad=True)).sum().backward()
        NPU().clear_gradients(type(name, (torch.optim.AdamW,), {})([weight]))
        assert weight.grad is None if freed else weight.grad.tolist() == [0, 0]


def test_lists_overrule_autocast_only_inside_it():
    x = torch.ones(2, 2)
    with mixed_precision(CPU(), torch.bfloat16, ["softmax"], ["linear"]):
        dtypes = [t.dtype for t in (x.softmax(0), F.softmax(x, 0), F.linear(x, x), x @ x)]
        with torch.autocast("cpu", enabled=False):
            assert x.softmax(0).dtype == torch.float32
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32, torch.bfloat16]
    assert x.softmax(0).dtype == torch.float32


def test_unknown_operator_is_refused(tmp_path):
    assert "did you mean softmax" in refusal("train gpt --allow-ops sofmax --out", tmp_path)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("recipe", ["gpt", "ernie", "ctr"])
def test_half_precision_stays_near_fp32(text, tmp_path, recipe, precision, device):
    small = "--model.hidden 16 --model.layers 1 --seq-len 16 --vocab-size 300 --batch 4 --data"
    options = words("--val-limit 64") if recipe == "ctr" else words(small, text, "--val-limit 4")
    options += words("--model.dropout 0") * (recipe == "ernie")
    arguments = words(
        "train", recipe, options, f"--device {device} --steps 3 --loss-scale 512 --out"
    )
    command(arguments, tmp_path / "half", "--precision", precision)
    command(arguments, tmp_path / "full")
    assert_same_curve(tmp_path / "half", tmp_path / "full", 0.05)


def test_loss_scale_backs_off_grows_and_is_checkpointed(text, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "_GROWTH_STEPS", 3)
    options = f"--device cpu --precision fp16 --loss-scale {2**22} --model.gate sigmoid --steps 16"
    arguments = words("train gpt", TINY_GPT, options, "--data", text, "--out")
    command(arguments, tmp_path / "whole")
    lines = metrics(tmp_path / "whole")
    assert (lines[0]["skipped"], lines[0]["grad_norm"]) == (True, None)
    scale, streak = 2**22, 0
    for line in lines:
        assert line["loss_scale"] == scale
        streak = 0 if "skipped" in line else streak + 1
        scale *= 0.5 if streak == 0 else 2 if streak % 3 == 0 else 1
    assert any(a["loss_scale"] < b["loss_scale"] for a, b in itertools.pairwise(lines))
    for stop in (1, 8, 16):
        command(arguments, tmp_path / "resumed", f"--stop-at {stop}")
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
