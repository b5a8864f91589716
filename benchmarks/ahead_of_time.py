"""Compiles the Triton kernels for an A100 and an H100, with no card, and reads what each needs.

It takes every variant that traces of the large presets launch, and that a card's own check does.
It fails if one spills registers, exceeds the card's shared memory, or misses the matrix units.
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shoal.ops.triton import _launch

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}
PRODUCTS = {80: "mma.sync", 90: "wgmma"}
RUNS = (
    "gpt --preset base --layout dp=8",
    "gpt --preset large --layout ep=8",
    "gpt --preset mixtral-8x7b --layout fsdp=64",
    "gpt --preset base --layout dp=8 --model.style gpt2 --precision fp16",
    "ernie --preset base --layout dp=8",
)
CHECKS = (("experts", 1), ("experts", 0), ("attention", 128, 1), ("attention", 64, 0))
_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "int32": "i32", "int64": "i64"}


class Variant(NamedTuple):
    kernel: str
    types: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stage_bytes: int


def variant_of(kernel: str, _: Any, *arguments: Any) -> Variant:
    """For the arguments of the operator `shoal::launch`."""
    *lists, warps, stage_bytes = arguments
    types, constants, values = {}, {}, [value for some in lists for value in some]
    for parameter, value in zip(_launch.find(kernel).params, values, strict=True):
        if parameter.is_constexpr or value is None:
            types[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            types[parameter.name] = "*" + _TYPES[str(value.dtype).removeprefix("torch.")]
        else:
            types[parameter.name] = "i32" if isinstance(value, int) else "fp32"
    return Variant(kernel, tuple(types.items()), tuple(constants.items()), warps, stage_bytes)


def launched_variants() -> list[Variant]:
    from tracing import trace

    from shoal.ops._cases import error_of
    from shoal.planning._fake_card import FakeCard

    found: dict[Variant, None] = {}
    note = mock.Mock(side_effect=lambda *arguments: found.setdefault(variant_of(*arguments)))
    with mock.patch.object(FakeCard, "launched", note), mock.patch.object(_launch, "_run", note):
        for run in RUNS:
            trace([*run.split(), "--model.layers", "1"])
        for operation, *variant in CHECKS:
            error_of(operation, torch.device("cpu"), torch.bfloat16, *variant)
    return list(found)


def needs(variant: Variant, card: int) -> tuple[int, int, list[str]]:
    """Its registers and shared memory, and what is wrong with it."""
    pointers = [place for place, (_, kind) in enumerate(variant.types) if kind[0] == "*"]
    aligned = {(place,): [["tt.divisibility", 16]] for place in pointers}
    function = _launch.find(variant.kernel)
    source = ASTSource(function, dict(variant.types), dict(variant.constants), aligned)
    stages = _launch.stages(variant.stage_bytes, SHARED_MEMORY[card])
    options = {"num_warps": variant.warps, "num_stages": stages}
    compiled = triton.compile(source, GPUTarget("cuda", card, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    spilled, shared = int(usage["STACK"]) + int(usage["LOCAL"]), compiled.metadata.shared
    faults = {
        f"spills {spilled} bytes": spilled,
        f"needs {shared} bytes of shared memory": shared > SHARED_MEMORY[card],
        f"has no {PRODUCTS[card]}": variant.stage_bytes
        and PRODUCTS[card] not in compiled.asm["ptx"],
    }
    return int(usage["REG"]), shared, [fault for fault, found in faults.items() if found]


def main() -> None:
    jobs = [(variant, card) for variant in launched_variants() for card in SHARED_MEMORY]
    with ProcessPoolExecutor(min(8, torch.get_num_threads()), get_context("spawn")) as pool:
        results = list(pool.map(needs, *zip(*jobs, strict=True)))
    by_kernel, failures = defaultdict(lambda: defaultdict(list)), []
    for (variant, card), (registers, shared, faults) in zip(jobs, results, strict=True):
        by_kernel[variant.kernel][card].append((registers, shared >> 10))
        name = f"{variant.kernel} with {dict(variant.constants)} on sm_{card}"
        failures += [f"{name} {fault}" for fault in faults]
    print("| Kernel | Variants | Most registers and KiB on sm_80 | On sm_90 |\n" + "|---" * 4 + "|")
    for kernel, cards in by_kernel.items():
        most = (", ".join(str(max(kind)) for kind in zip(*c, strict=True)) for c in cards.values())
        print(f"| `{kernel}` | {len(cards[80])} | {' | '.join(most)} |")
    every = vars(sys.modules["shoal.ops.triton.kernels"]).items()
    kernels = {name for name, value in every if isinstance(value, triton.JITFunction)}
    failures += [f"{kernel} was never launched" for kernel in kernels - by_kernel.keys()]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
