"""Starts a kernel. To torch.compile and to fake tensors, each launch is one opaque operator."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.devices import device_of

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
) -> None:
    """The kernel's arguments come in that order, and its tensors are contiguous.

    A loop loads `stage_bytes` for each turn, and runs as far ahead as the card's memory allows.
    """
    arguments = list(grid), list(reads), list(writes), list(integers), list(floats)
    direct = not torch.compiler.is_compiling() and type(writes[0]) is Tensor
    (_run if direct else torch.ops.shoal.launch)(kernel, *arguments, warps, stage_bytes)


def stages(stage_bytes: int, shared_memory: int) -> int:
    return max(1, min(_MOST_STAGES, shared_memory // stage_bytes)) if stage_bytes else 1


def find(kernel: str) -> Any:
    return getattr(importlib.import_module("shoal.ops.triton.kernels"), kernel)


def _run(
    kernel: str,
    grid: list[int],
    reads: list[Tensor | None],
    writes: list[Tensor],
    integers: list[int],
    floats: list[float],
    warps: int,
    stage_bytes: int,
) -> None:
    if all(grid):
        card: Any = device_of(writes[0].device)
        with torch.cuda.device_of(writes[0]):
            ahead = stages(stage_bytes, card.shared_memory())
            find(kernel)[tuple(grid)](
                *reads, *writes, *integers, *floats, num_warps=warps, num_stages=ahead
            )


torch.library.define(
    "shoal::launch",
    "(str kernel, SymInt[] grid, Tensor?[] reads, Tensor(a!)[] writes, SymInt[] integers, "
    "float[] floats, int warps, int stage_bytes) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
torch.library.impl("shoal::launch", "default", _run)
torch.library.register_fake("shoal::launch", lambda *_: None)


def tiles(size: int, each: int) -> int:
    return (size + each - 1) // each


def power_of_two(size: int) -> int:
    """The least one that holds `size`, and that a product's tile may have."""
    power = 16
    while power < size:
        power *= 2
    return power
