"""Scripts and notebooks that call Shoal, and what the calls leave behind in them."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from shoal.training import RunFolder
from tests.jobs import Job, is_alive, until
from tests.runs import metrics

ROOT = Path(__file__).parents[2]
LINE = ROOT / "tests" / "launch" / "line.py"

# A script without a main guard. It fails if a call has changed its process.
OPENING = """
import logging, os, random, signal, sys, threading
import psutil, shoal

def state():
    me = psutil.Process()
    return {
        "children": me.children(recursive=True),
        "threads": (threading.enumerate(), me.num_threads()),
        "descriptors": me.num_fds(),
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "variables": dict(os.environ),
        "logging": [logging.getLogger(name).handlers[:] for name in ("", "shoal")],
        "random": random.getstate(),
        "torch": "torch" in sys.modules,  # Without it, none of its settings can have changed.
    }

def train(**options):
    return shoal.train("line.py:Line", out="run", device="cpu", eval_every=0, **options)

def raised(kind, call, **options):
    try:
        call(**options)
    except kind as error:
        assert state() == before
        return str(error)
    raise AssertionError("nothing was raised")

print("the script begins")
before = state()
assert not before["torch"]
"""


def script(folder, body):
    shutil.copy(LINE, folder)
    (folder / "script.py").write_text(body)
    return [sys.executable, "script.py"]


def run_script(folder, body):
    arguments = script(folder, body)
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done


def test_a_callback_that_raises_stops_two_ranks_at_its_step_and_leaves_nothing(tmp_path):
    body = """
def stop(line):
    if line["step"] == 3:
        raise LookupError(os.getpid())

assert raised(LookupError, train, steps=9999, nproc=2, on_metrics=stop) == str(os.getpid())
"""
    done = run_script(tmp_path, OPENING + body)
    assert (done.stdout.count("the script begins"), done.stderr) == (1, "")
    assert RunFolder(tmp_path / "run").saved_steps() == [3]


@pytest.mark.integration
def test_a_workers_failure_is_an_error_and_the_next_call_works(tmp_path):
    body = """
os.mkdir("run")
open("run/greedy-1", "w").close()
assert raised(shoal.ShoalError, train, steps=2, nproc=2).startswith("the memory ran out; lower")
os.remove("run/greedy-1")
assert train(steps=9999, time_limit=0).metrics[-1]["step"] == 1
assert state() == before
"""
    run_script(tmp_path, OPENING + body)


@pytest.mark.parametrize(
    ("number", "code"),
    [
        pytest.param(signal.SIGINT, 0, marks=pytest.mark.integration),
        pytest.param(signal.SIGTERM, -signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_the_run_and_then_does_what_it_would_have(number, code, tmp_path):
    body = """
signal.signal(signal.SIGINT, signal.default_int_handler)
before = state()
raised(KeyboardInterrupt, train, steps=10**6, nproc=2, checkpoint_every=0)
"""
    script(tmp_path, OPENING + body)
    with Job(tmp_path / "log", "script", cwd=tmp_path) as job:
        job.reach(tmp_path / "run", 4)
        family = job.family()
        os.killpg(job.process.pid, number)
        assert job.wait() == code, job.output
    assert not any(map(is_alive, family))
    assert RunFolder(tmp_path / "run").saved_steps() == [metrics(tmp_path / "run")[-1]["step"]]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stuck_run_ends_at_a_second_interrupt_or_with_its_caller(number, tmp_path):
    body = """
signal.signal(signal.SIGINT, signal.default_int_handler)
train(steps=10**6, nproc=2)
"""
    script(tmp_path, OPENING + body)
    with Job(tmp_path / "log", "script", cwd=tmp_path) as job:
        job.reach(tmp_path / "run", 2)
        (tmp_path / "run" / "hang-1").touch()
        until((tmp_path / "run" / "hanging").exists)
        family = job.family()
        job.process.send_signal(number)
        if number == signal.SIGINT:
            until(lambda: "interrupt again" in job.output)
            job.process.send_signal(number)
        job.wait()
        until(lambda: not any(map(is_alive, family)), 20)


@pytest.mark.slow
def test_a_script_may_define_its_recipe_only_if_it_guards_its_calls(tmp_path):
    call = "shoal.train(Line, steps=2, nproc=2, out='run')"
    guarded = f"if __name__ == '__main__':\n    assert 'val_loss' in {call}.evaluate()\n"
    run_script(tmp_path, LINE.read_text() + guarded)
    for unguarded in (call, call.replace("Line", "'script.py:Line'")):
        arguments = script(tmp_path, LINE.read_text() + unguarded)
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=99)
        assert "ShoalError" in done.stderr and 'under if __name__ == "__main__"' in done.stderr


@pytest.mark.integration
def test_the_tour_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    notebook.cells.append(
        nbformat.v4.new_code_cell(
            "import psutil\n"
            "assert not psutil.Process().children()\n"
            "assert held_out[-1] < held_out[0] - 1 and scores['val_auc'] > 0.7"
        )
    )
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    client.execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = "".join(output.get("text", "") for output in outputs)
    assert "on ep=2" in shown and "\x1b" not in shown
    assert (tmp_path / "exports" / "tour" / "model.safetensors").is_file()
