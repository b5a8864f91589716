"""Compiles the Triton kernels for an A100 and an H100, with no GPU, and reads what each needs.

It takes every variant that traces of the large presets and of two open models launch, in each of
its tilings, and those of a GPU's own checks.
It fails if one spills registers, exceeds the GPU's shared memory, or misses the matrix units.
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shoal.ops import E8M0, FP32
from shoal.ops.triton import launch, tilings

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}
MATMULS = {80: "mma.sync", 90: "wgmma"}
RUNS = (
    "gpt --preset base --layout dp=8",
    "gpt --preset large --layout ep=8",
    "gpt --preset mixtral-8x7b --layout fsdp=64",
    "gpt --preset base --layout dp=8 --model.style gpt2 --precision fp16",
    "ernie --preset base --layout dp=8",
)
OPEN_RUNS = (
    "--lora.rank 16",
    "--lora.rank 6 --lora.targets experts",
    "--micro-batch 1",
    "--lora.rank 16 --quantize nf4",
    "--lora.rank 16 --quantize fp8",
)
CHECKS = (
    *(("experts", 3), ("experts", 0, 0, 1), ("experts", 0, 0, 0, 1, 1), ("experts", 1, 1)),
    *(("attention", 128), ("rms_norm", 8192), ("rotary",)),
    *(("decode", 1, FP32), ("decode", 2, FP32), ("decode", 2, E8M0)),
)
_TYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
}


class Variant(NamedTuple):
    kernel: str
    types: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stage_bytes: int
    tiling: tilings.Tiling | None


def variants_of(kernel: str, grid: list[int], *arguments: Any) -> list[Variant]:
    """For the arguments of the operator `shoal::launch`."""
    *lists, warps, stage_bytes, _, describable = arguments
    types, constants, values = {}, {}, [value for some in lists for value in some]
    for parameter, value in zip(launch.find(kernel).params, values, strict=False):
        if parameter.is_constexpr or value is None:
            types[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            types[parameter.name] = "*" + _TYPES[str(value.dtype).removeprefix("torch.")]
        else:
            types[parameter.name] = "i32" if isinstance(value, int) else "fp32"
    common = kernel, tuple(types.items()), tuple(constants.items()), warps, stage_bytes
    if kernel not in tilings.TILINGS:
        return [Variant(*common, None)]
    return [
        Variant(*common, each) for each in tilings.candidates(kernel, grid[1], True, describable)
    ]


def launched_variants() -> list[Variant]:
    from open_models import MODELS, write_chats, write_model
    from tracing import trace

    from shoal.ops.cases import error_of
    from shoal.planning.fake_gpu import FakeGPU

    found: dict[Variant, None] = {}
    note = mock.Mock(side_effect=lambda *given: found.update(dict.fromkeys(variants_of(*given))))
    with mock.patch.object(FakeGPU, "launched", note), mock.patch.object(launch, "_run", note):
        for run in RUNS:
            trace([*run.split(), "--model.layers", "1"])
        with tempfile.TemporaryDirectory() as folder:
            chats = write_chats(Path(folder, "chats.jsonl"), 32)
            for name, options in product(MODELS, OPEN_RUNS):
                model = write_model(name, Path(folder, name), num_hidden_layers=1)
                trace(["lm", "--init-from", str(model), "--data", str(chats), *options.split()])
        for operation, *variant in CHECKS:
            error_of(operation, torch.device("cpu"), torch.bfloat16, *variant)
    return list(found)


def needs(variant: Variant, sm: int) -> tuple[int, int, list[str]]:
    """Its registers and shared memory, and what is wrong with it."""
    pointers = [place for place, (_, kind) in enumerate(variant.types) if kind[0] == "*"]
    aligned = {(place,): [["tt.divisibility", 16]] for place in pointers}
    function = launch.find(variant.kernel)
    types, constants = dict(variant.types), dict(variant.constants)
    stages = launch.stages(variant.stage_bytes, SHARED_MEMORY[sm])
    options = {"num_warps": variant.warps, "num_stages": stages}
    if variant.tiling:
        options = launch.options_for(variant.kernel, variant.tiling, SHARED_MEMORY[sm])
        for name in ("N", "DESCRIBED"):
            types[name], constants[name] = "constexpr", options.pop(name)
    source = ASTSource(function, types, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", sm, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    spilled, shared = int(usage["STACK"]) + int(usage["LOCAL"]), compiled.metadata.shared
    faults = {
        f"spills {spilled} bytes": spilled,
        f"needs {shared} bytes of shared memory": shared > SHARED_MEMORY[sm],
        f"has no {MATMULS[sm]}": (variant.stage_bytes or variant.tiling)
        and MATMULS[sm] not in compiled.asm["ptx"],
    }
    return int(usage["REG"]), shared, [fault for fault, found in faults.items() if found]


def main() -> None:
    jobs = [
        (variant, sm)
        for variant, sm in product(launched_variants(), SHARED_MEMORY)
        if sm >= 90 or not (variant.tiling and variant.tiling.needs_sm_90)
    ]
    with ProcessPoolExecutor(min(8, torch.get_num_threads()), get_context("spawn")) as pool:
        results = list(pool.map(needs, *zip(*jobs, strict=True)))
    by_kernel, failures = defaultdict(lambda: defaultdict(list)), []
    for (variant, sm), (registers, shared, faults) in zip(jobs, results, strict=True):
        by_kernel[variant.kernel][sm].append((registers, shared >> 10))
        name = f"{variant.kernel} with {dict(variant.constants)} and {variant.tiling} on sm_{sm}"
        failures += [f"{name} {fault}" for fault in faults]
    print("| Kernel | Variants | Most registers and KiB on sm_80 | On sm_90 |\n" + "|---" * 4 + "|")
    for kernel, gpus in by_kernel.items():
        most = (", ".join(str(max(kind)) for kind in zip(*c, strict=True)) for c in gpus.values())
        print(f"| `{kernel}` | {len(gpus[90])} | {' | '.join(most)} |")
    every = vars(sys.modules["shoal.ops.triton.kernels"]).items()
    kernels = {name for name, value in every if isinstance(value, triton.JITFunction)}
    failures += [f"{kernel} was never launched" for kernel in kernels - by_kernel.keys()]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
