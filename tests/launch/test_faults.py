"""Real runs that are signalled, stopped and killed."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from shoal.cli.entry import run
from shoal.training.run_folder import RunFolder
from tests.jobs import Job, adopting_orphans, is_alive, require_namespaces, until
from tests.runs import assert_identical, command, metrics, shell, words

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
TORCHRUN = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


LINE = (
    [f"{ROOT}/tests/launch/line.py:Line"],
    "--device cpu --steps 100000 --checkpoint-every 0 --eval-every 0",
)

SLOW_TO_PLAN = """
import pathlib, time, shoal

class Slow(shoal.Recipe):
    def build_model(self, *_):
        pathlib.Path(__file__).with_name("planning").touch()
        time.sleep(100)

    samples = loss = build_model
"""


def start(tmp_path, options, launcher="shoal"):
    job = Job(tmp_path / "log", launcher, "train", *LINE, options, "--out", tmp_path / "run")
    job.reach(tmp_path / "run", 3)
    return job


def saved_step(tmp_path):
    (step,) = RunFolder(tmp_path / "run").saved_steps()
    assert [line["step"] for line in metrics(tmp_path / "run")] == list(range(1, step + 1))
    return step


def test_repeated_signals_to_all_save_one_step_and_the_run_resumes_exactly(on, tmp_path):
    with start(tmp_path, "--nproc 2") as job:
        family = job.family()
        listening = [c for p in [job.process, *family] for c in p.net_connections() if not c.raddr]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        os.killpg(job.process.pid, signal.SIGINT)
        while job.process.poll() is None:
            os.killpg(job.process.pid, signal.SIGTERM)
            time.sleep(0.005)
        assert job.wait() == 75, job.output
    assert not any(map(is_alive, family))
    step = saved_step(tmp_path)
    assert job.output.count(f"saved after step {step} of") == 1
    for name in ("run", "calm"):
        on(
            2,
            command,
            "train",
            *LINE,
            f"--stop-at {step + 2} --eval-every {step + 2} --out",
            tmp_path / name,
        )
    assert_identical(tmp_path / "run", tmp_path / "calm")


@pytest.mark.parametrize(("options", "rank"), [("--nproc 2", 1), ("--nproc 1", None)])
def test_signal_to_one_process_saves(tmp_path, options, rank):
    with start(tmp_path, options) as job:
        (job.process if rank is None else job.rank(rank)).send_signal(signal.SIGUSR1)
        assert job.wait() == 75, job.output
    assert f"stopped by SIGUSR1, and saved after step {saved_step(tmp_path)}" in job.output


def test_second_ctrl_c_aborts(tmp_path):
    with adopting_orphans(), start(tmp_path, "--max-restarts 1") as job:
        (tmp_path / "run" / "hang-0").touch()
        until((tmp_path / "run" / "hanging").exists)
        family = job.family()
        job.process.send_signal(signal.SIGINT)
        until(lambda: "Ctrl-C again" in job.output)
        time.sleep(0.2)
        job.process.send_signal(signal.SIGINT)
        assert job.wait() == 130
    assert RunFolder(tmp_path / "run").saved_steps() == []
    assert family and not any(process.is_running() for process in family)


@pytest.mark.parametrize(("options", "children"), [("--nproc 2", 1), ("--layout auto", 2)])
def test_signal_before_training_leaves_no_process(tmp_path, options, children):
    (recipe := tmp_path / "slow.py").write_text(SLOW_TO_PLAN)
    arguments = f"shoal train {recipe}:Slow --device cpu {options} --out {tmp_path / 'run'}"
    with adopting_orphans(), Job(tmp_path / "log", arguments) as job:
        until((tmp_path / "planning").exists)
        family = job.family()
        job.process.terminate()
        assert job.wait() == 75
    assert job.output.endswith("shoal: stopped by SIGTERM before training.\n")
    assert len(family) == children and not any(process.is_running() for process in family)


def test_time_limit_saves_and_always_makes_progress(tmp_path):
    for step in (1, 2):
        failure = run(words("train", *LINE, "--time-limit 0 --out", tmp_path))
        assert (failure.code, RunFolder(tmp_path).saved_steps()[-1]) == (75, step)


def test_stalled_rank_is_named_whether_stuck_or_stopped(tmp_path):
    with start(tmp_path, "--nproc 2 --timeout 6 --max-restarts 1") as job:
        (flag := tmp_path / "run" / "hang-1").touch()
        until(lambda: "Restart 1 of 1" in job.output)
        assert re.search(r"rank 1 \(on .*\) has stalled at .*line.py", job.output)
        flag.unlink()
        until(lambda: job.output.count("Training Line") == 2)
        job.reach(tmp_path / "run", 3)
        (stopped := job.rank(0)).suspend()
        assert job.wait() == 1
    assert re.match(rf"shoal: rank 0 \(.*pid {stopped.pid}\)", job.output.splitlines()[-1])
    assert not is_alive(stopped)


def test_workers_restart_from_the_warm_process_and_also_without_it(tmp_path):
    def restart(number):
        job.rank(1).kill()
        until(lambda: job.output.count("Training Line") == 1 + number)
        job.reach(tmp_path / "run", 3)
        assert {job.rank(rank).ppid() for rank in (0, 1)} == {job.process.pid}
        return "-P" not in job.rank(0).cmdline()

    with start(tmp_path, "--nproc 2 --max-restarts 2") as job:
        assert restart(1)
        (warm,) = (process for process in job.family() if process.name() == "shoal-warm")
        warm.kill()
        until(lambda: not is_alive(warm))
        assert not restart(2)
        job.process.terminate()
        assert job.wait() == 75, job.output
    assert "Traceback" not in job.output


HELD_UP = """
import socket, time
from shoal.cli.entry import main

send = socket.socket.sendall
socket.socket.sendall = lambda *arguments: time.sleep(1) or send(*arguments)
main()
"""


def test_last_worker_starts_though_the_warm_process_is_slow_to_release_it(tmp_path):
    arguments = words("train", *LINE, "--steps 2 --nproc 2 --out", tmp_path)
    done = subprocess.run(
        [sys.executable, "-c", HELD_UP, *arguments], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2]


def test_torchrun_restarts_a_run_and_takes_its_workers_with_it(tmp_path):
    with start(tmp_path, "--checkpoint-every 2", f"{TORCHRUN} --max-restarts 1 -m shoal") as job:
        until(RunFolder(tmp_path / "run").saved_steps)
        job.rank(1).kill()
        until(lambda: "Resuming after step" in job.output)
        job.reach(tmp_path / "run", 3)
        family = job.family()
        job.rank(1).suspend()
        job.process.kill()
        until(lambda: not any(map(is_alive, family)), 10)


def test_worker_saves_when_a_warning_to_all_ends_torchrun(tmp_path):
    with start(tmp_path, "", f"{TORCHRUN} -m shoal") as job:
        family = job.family()
        job.process.send_signal(signal.SIGUSR1)
        job.wait()
        for worker in family:
            with suppress(psutil.NoSuchProcess):
                worker.send_signal(signal.SIGUSR1)
        until(lambda: not any(map(is_alive, family)), 20)
    assert f"saved after step {saved_step(tmp_path)}" in job.output


def close_pipe(reader, process):
    os.close(reader)
    process.send_signal(signal.SIGINT)


def close_terminal(reader, process):
    os.close(reader)
    process.send_signal(signal.SIGHUP)


def stop_reading(reader, process):
    filler = os.open(f"/proc/self/fd/{reader}", os.O_WRONLY | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while os.write(filler, bytes(4096)):
            pass
    process.send_signal(signal.SIGUSR2)


@pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc")
@pytest.mark.parametrize(
    ("ends", "event"),
    [(os.pipe, close_pipe), (os.openpty, close_terminal), (os.pipe, stop_reading)],
)
def test_log_that_cannot_be_written_costs_no_checkpoint(tmp_path, ends, event):
    reader, writer = ends()
    arguments = [sys.executable, "-m", *words("shoal train", *LINE, "--out", tmp_path / "run")]
    with subprocess.Popen(arguments, stdout=writer, stderr=writer) as process:
        try:
            os.close(writer)
            until(lambda: (tmp_path / "run" / "report.html").exists())
            event(reader, process)
            assert process.wait(60) == 75
        finally:
            process.kill()
    assert saved_step(tmp_path) > 0


def test_lack_of_memory_on_one_rank_is_one_line(tmp_path):
    with start(tmp_path, "--nproc 2 --max-restarts 1") as job:
        (tmp_path / "run" / "greedy-1").touch()
        assert job.wait() == 2
    assert re.fullmatch("shoal: .*--micro-batch.*--recompute.*", job.output.splitlines()[-1])
    assert "Traceback" not in job.output and "Restart" not in job.output


@pytest.mark.timeout(600)
def test_each_kind_of_fault_changes_nothing():
    require_namespaces()
    script = [sys.executable, ROOT / "benchmarks" / "faults.py", "--recipes", "ctr-remote"]
    done = subprocess.run([*script, "--faults", "4"], capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stderr
    assert "| ctr-remote | 1 | 1 | 1 | 1 |" in done.stdout


SLOW_DISK = """
import hashlib

def slowed(function, is_slow):
    def call(*arguments):
        if os.environ.get("RANK") == "0" and is_slow(arguments[0]):
            time.sleep(5)
        return function(*arguments)
    return call

def is_checkpoints(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}").endswith((".safetensors", "checkpoints"))

os.fsync = slowed(os.fsync, is_checkpoints)
hashlib.file_digest = slowed(hashlib.file_digest, lambda file: "/step-" in str(file.name))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the slow disk is played through /proc")
def test_checkpoint_that_outlasts_the_timeout_is_written_and_read(tmp_path):
    line = Path(__file__).with_name("line.py").read_text()
    (recipe := tmp_path / "slow.py").write_text(line + SLOW_DISK)
    for steps in (1, 2):
        options = f"--nproc 2 --timeout 4 --steps {steps} --device cpu --out"
        done = shell("shoal train", [f"{recipe}:Line"], options, tmp_path / "run")
        assert done.returncode == 0, done.stderr
    assert "Resuming after step 1" in done.stdout
    assert (tmp_path / "run/checkpoints/step-000002/manifest.json").is_file()
