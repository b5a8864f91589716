"""Offload changes where tensors wait, and no result."""

import pytest
import torch
from torch import nn

from shoal.devices import CPU
from shoal.devices.pinned import PinnedPool
from shoal.parallel.activations import ActivationOffload
from tests.recipes.test_tuning import root, tuning  # noqa: F401
from tests.runs import TINY_GPT, assert_identical, assert_same_curve, command, words
from tests.tiers import slow

BOTH = "--offload optimizer activations"


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    options = "--model.gate sigmoid --model.bias-rate 0.01 --model.layers 4 --seq-len 32 --steps 4"
    arguments = words("train gpt", TINY_GPT, options, "--precision fp64 --val-limit 4 --data", text)
    command(arguments, "--out", out := tmp_path_factory.mktemp("plain"))
    return arguments, out


@pytest.mark.parametrize(
    "layout",
    [
        "fsdp=2,ep=2 --micro-batch 1",
        "tp=2,pp=2 --recompute",
        slow("pp=2 --pipeline-schedule interleaved"),
        slow("dp=2,cp=2 --recompute experts"),
    ],
)
def test_any_layout_follows_one_process(on, run, layout, tmp_path):
    on(layout.split()[0], command, run[0], BOTH, "--layout", layout, "--out", tmp_path)
    assert_same_curve(tmp_path, run[1])


def test_a_run_resumes_with_and_without_it(on, run, tmp_path):
    attempts = f"fsdp=2 {BOTH}", "dp=1 --offload optimizer", f"pp=2 {BOTH}", "ep=2"
    for stop, attempt in enumerate(attempts, 1):
        options = f"--layout {attempt} --stop-at {stop} --out"
        on(attempt.split()[0], command, run[0], options, tmp_path)
    assert_same_curve(tmp_path, run[1])


@pytest.fixture
def late_copies(monkeypatch):
    """As on a GPU, a copy is not there until it is waited for. It notes the bytes of each."""
    sizes = []

    def start_copy(self, target, source):
        sizes.append(source.nbytes)
        target.fill_(torch.nan if target.is_floating_point() else 0)
        return lambda: target.copy_(source)

    monkeypatch.setattr(CPU, "start_copy", start_copy)
    return sizes


@pytest.mark.parametrize("recipe", ["gpt", "lm", "ernie", "fno"])
def test_no_bit_changes_when_copies_come_late(recipe, late_copies, root, text, tmp_path):  # noqa: F811
    options = {
        "gpt": words("gpt", TINY_GPT, "--precision bf16 --half-weights --data", text),
        "lm": words(tuning(root, "lm"), "--lora.rank 2 --precision fp32"),
        "ernie": words("ernie --preset tiny --seq-len 16 --batch 4 --data", text),
        "fno": words("fno --batch 2"),
    }[recipe]
    options = words("train", options, "--steps 3 --val-limit 2 --out")
    command(options, tmp_path / "plain")
    assert not late_copies
    command(options, tmp_path / "offloaded", BOTH)
    assert late_copies
    assert_identical(tmp_path / "offloaded", tmp_path / "plain")


def test_each_activation_travels_once_each_way_and_no_weight_does(late_copies):
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)) for _ in range(3)]
    ActivationOffload(model := nn.Sequential(*blocks), blocks)
    loss = model(torch.randn(100, 64)).sum()
    # A block's input, and its tanh, which two operators save.
    assert late_copies == [100 * 64 * 4] * 6
    loss.backward()
    assert late_copies == [100 * 64 * 4] * 12


@pytest.mark.gpu
def test_on_a_gpu_no_bit_changes(gpu, text, tmp_path):
    options = words("train gpt", TINY_GPT, "--model.layers 1 --steps 2 --val-limit 2 --data", text)
    options = words(options, f"--precision bf16 --device {gpu} --out")
    command(options, tmp_path / "plain")
    for stop in (1, 2):
        command(options, tmp_path / "offloaded", BOTH, f"--stop-at {stop}")
    assert_same_curve(tmp_path / "offloaded", tmp_path / "plain", 0)


def test_pinned_buffers_are_close_to_their_size_and_are_used_again():
    pinned = []
    pool = PinnedPool(lambda address, size: pinned.append((address, size)))
    like = torch.empty(1030, 1030, dtype=torch.bfloat16).T
    first = pool.empty_like(like)
    assert (first.shape, first.stride(), first.dtype) == (like.shape, like.stride(), like.dtype)
    view, second = first[1:], pool.empty_like(like)
    assert [address for address, _ in pinned] == [first.data_ptr(), second.data_ptr()]
    assert like.nbytes <= pinned[0][1] < 1.07 * like.nbytes
    del first, second
    assert pool.empty_like(like).data_ptr() == pinned[1][0] != view.untyped_storage().data_ptr()
    assert len(pinned) == 2
