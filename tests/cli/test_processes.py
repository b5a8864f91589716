"""The command as users start it, in processes of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shoal.devices import usable_cores
from tests.runs import TINY_GPT, assert_identical, assert_same_curve, command, metrics, shell

pytestmark = pytest.mark.integration

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def test_import_and_help_do_not_load_torch():
    code = "import sys, shoal.cli.entry as m; m.run(['--help']); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout[:12]) == (0, "usage: shoal")


def test_preparing_text_does_not_import_torch(text, tmp_path):
    code = "import sys, shoal.cli.entry as m; m.run(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    words = [sys.executable, "-c", code, "prepare", text, "--out", tmp_path / "tokens"]
    assert subprocess.run(words, timeout=60).returncode == 0
    assert (tmp_path / "tokens.idx").exists()


def test_a_first_run_compiles_each_kernel_once_and_gives_the_usual_result(text, tmp_path):
    usual, cache = ("train gpt", TINY_GPT, "--steps 3 --data", text), tmp_path / "kernels"
    variables = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    first = shell("shoal", *usual, "--out", tmp_path / "first", env=variables)
    assert (first.returncode, first.stderr) == (0, "")
    assert shell("shoal", *usual, "--out", tmp_path / "later").returncode == 0
    assert_identical(tmp_path / "first", tmp_path / "later")
    assert any(cache.rglob("ahead.*")) == (sys.platform == "linux" and usable_cores() > 1)
    for kernel in ("attention._forward", "attention._backward", "*.forward", "*.backward"):
        assert len([*cache.rglob(f"{kernel}-*.nbc")]) == 1


def test_demo_trains_on_the_built_in_text(tmp_path):
    done = shell("shoal train gpt --steps 8 --val-limit 8 --config", EXAMPLES / "demo.toml",
                 cwd=tmp_path)  # fmt: skip
    assert (done.returncode, done.stderr) == (0, "")
    last = next(line for line in done.stdout.splitlines() if line.startswith("step 8/8"))
    assert all(part in last for part in ("loss", "tokens/s", "left", "expert load"))
    losses = [line["loss"] for line in metrics(tmp_path / "runs" / "demo")]
    assert losses[-1] < losses[0] - 0.5


def test_torchrun_starts_a_run_that_follows_one_process(text, tmp_path):
    options = TINY_GPT, "--steps 3 --precision fp64 --device cpu --data", text, "--out"
    done = shell(TORCHRUN, "-m shoal train gpt --layout ep=2", *options, tmp_path / "two")
    assert done.returncode == 0, done.stderr
    command("train gpt", *options, tmp_path / "one")
    assert_same_curve(tmp_path / "two", tmp_path / "one")


def test_mistake_that_every_worker_meets_is_printed_once(text, tmp_path):
    options = "--nproc 2 --device cpu --precision fp64 --optim.lr 1e300 --optim.warmup 0 --data"
    done = shell("shoal train gpt", TINY_GPT, options, text, "--out", tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith("shoal: loss is nan at step 2")
    assert done.stderr.count("\n") == 1


def test_hand_written_loop_learns_the_same_on_two_processes():
    script = EXAMPLES / "moe_loop.py"
    alone = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    outputs = alone.stdout, shell(TORCHRUN, script, "ep=2").stdout
    one, two = ([float(line.split()[-1]) for line in out.splitlines()] for out in outputs)
    assert one[-1] < 0.7 * one[0]
    assert two == pytest.approx(one, rel=0.05)
