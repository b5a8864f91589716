"""All that needs a GPU, in under 8 minutes: the CUDA tests, each kernel, and the step.

With --rehearse the CPU stands in, with Triton's interpreter and at a tiny size. That shows that
the checks run, and says nothing of speed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import torch

Row = tuple[str, str, str, bool | None]

ROOT = Path(__file__).parents[1]
# The parts of a stage run together, for at most its seconds. The step has the card to itself.
STAGES = {("tests", "kernels"): 170, ("step",): 290}
KERNELS = [("experts", 1), ("experts", 0), ("rows",), ("dropout",), ("cross_entropy",)]
KERNELS += [("attention", 64, 1), ("attention", 128, 0)]
FULL_SIZE = [("experts", 1, 2048, 1024, 8192), ("cross_entropy", 32_000)]


def tests(device: str) -> Iterator[Row]:
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        workers = "4" if device == "cuda" else "2"
        command = ["pytest", "-q", "-m", "cuda", "-n", workers, f"--junitxml={report.name}"]
        subprocess.run([sys.executable, "-m", *command], cwd=ROOT, stdout=sys.stderr, check=False)
        cases = list(ElementTree.parse(report.name).iter("testcase"))
    faults = [(c, f) for c in cases for f in c if f.tag in ("failure", "error", "skipped")]
    yield "CUDA tests", f"{len(cases) - len(faults)} of {len(cases)}", "all", cases and not faults
    for case, fault in faults:
        yield case.get("name", ""), fault.get("message", ""), "passes", False


def kernels(device: str) -> Iterator[Row]:
    from stand_in import card_or_stand_in

    from shoal.ops._cases import TOLERANCE, error_of

    card = card_or_stand_in(device).bind(0)
    for operation, *variant in KERNELS + FULL_SIZE * (device == "cuda"):
        name, limit = f"kernel: {operation} {variant or ''}", TOLERANCE[torch.bfloat16]
        try:
            error = error_of(operation, card, torch.bfloat16, *variant)
            yield name, f"{error:.2%} off", f"under {limit:.1%}", error <= limit
        except Exception as failure:
            yield name, repr(failure), "runs", False


def step(device: str) -> Iterator[Row]:
    from gpu_step import step_rows

    return step_rows(device)


def run_stage(parts: tuple[str, ...], seconds: float, folder: Path) -> Iterator[Row]:
    """Each part has a process of its own, so that one that crashes or hangs keeps its rows."""
    deadline, started = time.monotonic() + seconds, {}
    for part in parts:
        (rows := folder / part).touch()
        command = [sys.executable, *sys.argv, "--part", str(rows)]
        started[part] = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)
    try:
        for part, process in started.items():
            try:
                problem = process.wait(max(0, deadline - time.monotonic())) and "crashed"
            except subprocess.TimeoutExpired:
                problem = f"took over {seconds} s"
            yield from map(json.loads, (folder / part).read_text().splitlines())
            if problem:
                yield part, problem, "finishes", False
    finally:
        for process in started.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--part", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    device = "cpu" if options.rehearse else "cuda"
    if options.part:
        with options.part.open("w", buffering=1) as file:
            for row in {"tests": tests, "kernels": kernels, "step": step}[options.part.name](
                device
            ):
                print(json.dumps(row), file=file)
        return
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", SHOAL_REHEARSAL="1", CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        sys.exit("torch finds no GPU; make rehearsal runs the same checks on the CPU.")
    with tempfile.TemporaryDirectory() as folder:
        patience = 3 if options.rehearse else 1
        stages = (
            run_stage(parts, patience * limit, Path(folder)) for parts, limit in STAGES.items()
        )
        rows = [row for stage in stages for row in stage]
    card = "A rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name()
    print(
        f"{card}; torch {torch.__version__}\n| Check | Result | Target | Met |\n" + "|---" * 4 + "|"
    )
    for check, result, target, met in rows:
        verdict = "not judged" if met is None else "yes" if met else "NO"
        print(f"| {check.strip()} | {' '.join(result.split())[:120]} | {target} | {verdict} |")
    sys.exit(any(met is not None and not met for *_, met in rows))


if __name__ == "__main__":
    main()
