"""Starts a kernel. To torch.compile and to fake tensors, each launch is one opaque operator."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.devices import device_of
from shoal.ops.triton import tilings
from shoal.ops.triton.tilings import Tiling

_MOST_STAGES = 5


def launch(
    kernel: str,
    grid: Sequence[int],
    reads: Sequence[Tensor | None],
    writes: Sequence[Tensor],
    integers: Sequence[int],
    floats: Sequence[float] = (),
    *,
    warps: int = 4,
    stage_bytes: int = 0,
    multiplications: int = 0,
    describable: bool = False,
) -> None:
    """Start a kernel, whose arguments come in that order and whose tensors are dense.

    A loop loads `stage_bytes` for each turn, and runs as far ahead as the GPU's memory allows.
    A kernel that has tilings gets its warps and stages from one. Its `grid` is its tiles of rows
    and its columns, and it is `describable` if its operands suit tensor descriptors.
    """
    arguments = list(grid), list(reads), list(writes), list(integers), list(floats)
    direct = not torch.compiler.is_compiling() and type(writes[0]) is Tensor
    settings = warps, stage_bytes, multiplications, describable
    (_run if direct else torch.ops.shoal.launch)(kernel, *arguments, *settings)


def stages(stage_bytes: int, shared_memory: int) -> int:
    return max(1, min(_MOST_STAGES, shared_memory // stage_bytes)) if stage_bytes else 1


def options_for(kernel: str, tiling: Tiling, shared_memory: int) -> dict[str, Any]:
    """Return the compiler's options, and the constants that end a kernel's arguments."""
    ahead = min(tiling.stages, stages(tiling.stage_bytes, shared_memory))
    if kernel == "weight_gradient" and tiling.columns >= 128:
        ahead = 2 * ahead - 1  # A token is loaded after its place, which takes stages too.
    constants = {"N": tiling.columns, "DESCRIBED": tiling.described}
    # Left to itself, the assembler holds this one to 64 registers, and spills for some ranks.
    limit = {"maxnreg": 128} if (kernel, tiling.columns) == ("weight_gradient", 16) else {}
    return {"num_warps": 8, "num_stages": ahead, **limit, **constants}


def find(kernel: str) -> Any:
    return getattr(importlib.import_module("shoal.ops.triton.kernels"), kernel)


def _run(
    kernel: str, grid: list[int], reads: list[Tensor | None], writes: list[Tensor],
    integers: list[int], floats: list[float], warps: int, stage_bytes: int, multiplications: int,
    describable: bool,
) -> None:  # fmt: skip
    if not all(grid):
        return
    gpu: Any = device_of(writes[0].device)
    with torch.cuda.device_of(writes[0]):
        if kernel not in tilings.TILINGS:
            options = {"num_warps": warps, "num_stages": stages(stage_bytes, gpu.shared_memory())}
            find(kernel)[tuple(grid)](*reads, *writes, *integers, *floats, **options)
            return
        is_aligned = all(x is None or x.data_ptr() % 16 == 0 for x in reads)
        describable = describable and is_aligned
        candidates = tilings.candidates(kernel, grid[1], gpu.is_recent(), describable)
        run = partial(_run_tiled, kernel, gpu, grid, reads, [*integers, *floats])
        if len(candidates) == 1 or multiplications < tilings.WORTH_TIMING:
            run(candidates[0], writes)
            return
        key = gpu.title(), kernel, describable, *_variant(kernel, [*reads, *writes], integers)
        run(tilings.choose(key, candidates, run, writes), writes)


def _variant(kernel: str, tensors: list[Tensor | None], integers: list[int]) -> list[object]:
    """Return what the kernel's code depends on, which the number of tokens is no part of."""
    function = find(kernel)
    names = function.arg_names[len(tensors) :]
    constants = [value for name, value in zip(names, integers, strict=False) if name.isupper()]
    version = importlib.import_module("triton").__version__
    return [version, *(None if x is None else x.dtype for x in tensors), *constants]


def _run_tiled(
    kernel: str, gpu: Any, grid: list[int], reads: list[Tensor | None], numbers: list[float],
    tiling: Tiling, writes: list[Tensor],
) -> None:  # fmt: skip
    programs = grid[0] * tiles(grid[1], tiling.columns)
    programs = min(programs, gpu.multiprocessors()) if tiling.persistent else programs
    if tiling.described:  # Triton keeps this for each thread, and backward has its own.
        room = partial(torch.empty, dtype=torch.int8, device=writes[0].device)
        importlib.import_module("triton").set_allocator(lambda size, *_: room(size))
    options = options_for(kernel, tiling, gpu.shared_memory())
    find(kernel)[(programs,)](*reads, *writes, *numbers, **options)


torch.library.define(
    "shoal::launch",
    "(str kernel, SymInt[] grid, Tensor?[] reads, Tensor(a!)[] writes, SymInt[] integers, "
    "float[] floats, int warps, int stage_bytes, SymInt multiplications, bool describable) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
torch.library.impl("shoal::launch", "default", _run)
torch.library.register_fake("shoal::launch", lambda *_: None)


def tiles(size: int, each: int) -> int:
    return (size + each - 1) // each


def power_of_two(size: int) -> int:
    """Return the least power of two that holds `size`, and that a matmul's tile may have."""
    power = 16
    while power < size:
        power *= 2
    return power
