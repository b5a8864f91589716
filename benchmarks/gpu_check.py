"""All that needs a GPU, in 8 minutes. The most telling rows come first, each as it ends.

With --dry-run the CPU stands in, with Triton's interpreter and at a tiny size. That shows that
the checks run, and says nothing of speed.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import gpu_experts
import gpu_lora
import gpu_recipes
import gpu_step
import torch
from gpu_turns import Row
from stand_in import gpu_or_stand_in

from shoal.ops.cases import TOLERANCE, error_of
from shoal.ops.frozen import E8M0, FP32, RELATIVE

ROOT = Path(__file__).parents[1]
# The parts of a stage run together, and a timed one alone. Each stage must have ended so many
# seconds after the start, so time that one leaves over goes to the next.
STAGES = {
    ("qwen3",): 110, ("gpt-oss",): 195, ("experts",): 250, ("recipes", "kernels", "tests"): 370,
    ("step",): 470,
}  # fmt: skip
KERNELS = [
    *(("experts", 3), ("experts", 1, 0, 0, 1), ("experts", 2, 1, 1), ("experts", 0, 0, 0, 1, 1)),
    *(("rows",), ("dropout",), ("cross_entropy",), ("rms_norm",), ("rotary",)),
    *(("attention", 64), ("flash_attention", 128), ("flex_attention", 64, 64)),
]
# Each quantized format's codes in a byte, and its kind of scales.
FORMATS = {
    "NF4, as --quantize packs it": (2, RELATIVE), "NF4 of bitsandbytes": (2, FP32),
    "FP8, as --quantize packs it": (1, E8M0), "block FP8": (1, FP32), "MXFP4": (2, E8M0),
}  # fmt: skip
FULL_SIZE = [("experts", 1, 0, 0, 1, 0, 2048, 768, 8192, 16), ("cross_entropy", 32_000)]
_UNMET = 3  # The exit code of a part that ran to its end, and missed a target.


def tests(device: str) -> Iterator[Row]:
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        workers = "4" if device == "cuda" else "2"
        command = ["pytest", "-q", "-m", "gpu", "-n", workers, f"--junitxml={report.name}"]
        subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=False)
        cases = list(ElementTree.parse(report.name).iter("testcase"))
    faults = [(c, f) for c in cases for f in c if f.tag in ("failure", "error", "skipped")]
    passed = f"{len(cases) - len(faults)} of {len(cases)}"
    yield Row("CUDA tests", passed, "all", bool(cases) and not faults)
    for case, fault in faults:
        yield Row(case.get("name", ""), fault.get("message", ""), "passes", False)


def kernels(device: str) -> Iterator[Row]:
    gpu = gpu_or_stand_in(device).bind(0)
    cases = KERNELS + FULL_SIZE * (device == "cuda")
    named = {f"{case[0]} {list(case[1:]) or ''}": case for case in cases}
    named |= {f"decode {name}": ("decode", *variant) for name, variant in FORMATS.items()}
    for title, (operation, *variant) in named.items():
        name, limit = f"kernel: {title}", TOLERANCE[torch.bfloat16]
        try:
            error = error_of(operation, gpu, torch.bfloat16, *variant)
            yield Row(name, f"{error:.2%} off", f"under {limit:.1%}", error <= limit)
        except Exception as failure:
            yield Row(name, repr(failure), "runs", False)


PARTS = {
    "qwen3": partial(gpu_lora.rows, "Qwen3-30B-A3B"),
    "gpt-oss": partial(gpu_lora.rows, "gpt-oss-20b"),
    "experts": gpu_experts.rows,
    "recipes": gpu_recipes.rows,
    "kernels": kernels,
    "tests": tests,
    "step": gpu_step.rows,
}


def _line(row: Row) -> str:
    verdict = "not judged" if row.met is None else "yes" if row.met else "NO"
    result = " ".join(row.result.split())[:120]
    return f"| {row.check.strip()} | {result} | {row.target} | {verdict} |"


def run_part(part: str, device: str) -> None:
    """Only the rows go to the standard output. All else that is printed joins the errors."""
    table, missed = os.fdopen(os.dup(1), "w", buffering=1), False
    os.dup2(2, 1)
    for row in PARTS[part](device):
        print(_line(row), file=table)
        missed |= row.met is not None and not row.met
    sys.exit(_UNMET * missed)


def run_stage(parts: list[str], deadline: float, dry_run: bool) -> bool:
    """Each part has a process of its own, so that one that crashes or hangs stops no other."""
    command, met = [sys.executable, __file__, *["--dry-run"] * dry_run, "--part"], True
    started = {part: subprocess.Popen([*command, part], start_new_session=True) for part in parts}
    try:
        for part, process in started.items():
            try:
                code = process.wait(max(0, deadline - time.monotonic()))
                problem = code not in (0, _UNMET) and "crashed"
            except subprocess.TimeoutExpired:
                problem = f"ran out of time; --only {part} gives it more"
            if problem:
                print(_line(Row(part, problem, "finishes", False)), flush=True)
            met &= process.returncode == 0
    finally:
        for process in started.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="these share the 8 minutes")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options, began = parser.parse_args(), time.monotonic()
    if options.part:
        return run_part(options.part, "cpu" if options.dry_run else "cuda")
    if options.dry_run:
        os.environ.update(TRITON_INTERPRET="1", SHOAL_GPU_DRY_RUN="1", CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        sys.exit("torch finds no GPU; make gpu-dry-run runs the same checks on the CPU.")
    gpu = "A dry run on the CPU" if options.dry_run else torch.cuda.get_device_name()
    print(f"{gpu}; torch {torch.__version__}\n| Check | Result | Target | Met |")
    print("|---" * 4 + "|", flush=True)
    met, patience = [], 4 if options.dry_run else 1
    for parts, end in STAGES.items():
        deadline = began + patience * (max(STAGES.values()) if options.only else end)
        chosen = [part for part in parts if part in (options.only or PARTS)]
        met.append(run_stage(chosen, deadline, options.dry_run))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
