"""Compiles the slowest CPU kernels on other cores, while a first run reads its data.

Each operation gets a forked process, which only fills Numba's cache. The run compiles for itself
whatever is not there in time, to the same code.
"""

import inspect
import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from shoal.children import fork_helper
from shoal.ops.attend import attention
from shoal.ops.backends import on_numba
from shoal.ops.expert_weights import ExpertWeights
from shoal.ops.experts import Routed, grouped_experts
from shoal.ops.numba import attention as attention_kernels
from shoal.ops.numba import expert_loops
from shoal.ops.numba import experts as expert_kernels
from shoal.ops.numba.matmul import product_kernel, workspace
from shoal.ops.numba.native import native
from shoal.ops.numba.runtime import compiling


@native
def _no_matmul(address: int) -> None:
    """Stands in for the matmul, which another process is compiling."""


def _without_matmul(kernels: ModuleType) -> Tensor:
    """Return a small input for these kernels."""
    patch.object(kernels, "workspace", lambda _: (0, _no_matmul().address)).start()
    return torch.zeros(8, 8, 8, dtype=torch.float32, requires_grad=True)


def _attend() -> None:
    x = _without_matmul(attention_kernels)[None]
    attention(x, x, x).sum().backward()


def _route() -> None:
    x = _without_matmul(expert_kernels)
    routed = Routed(torch.zeros(len(x), 1, dtype=torch.int64), x[:, 0, :1])
    grouped_experts(x[0], routed, ExpertWeights(x, x, x, None, None)).sum().backward()


def compile_ahead(operations: Collection[str], rounds: bool) -> None:
    """Start on those of "matmul", "attention" and "experts" that are not in the cache."""
    if not on_numba(torch.empty(1, device="cpu", dtype=torch.float32)):
        return
    # A small use of each, and the last kernel that it compiles.
    uses: dict[str, tuple[Callable[[], object], Any]] = {
        "matmul": (partial(workspace, rounds), product_kernel(rounds)),
        "attention": (_attend, attention_kernels._backward),
        "experts": (_route, expert_loops.backward),
    }
    for use, last in (uses[name] for name in operations):
        if _is_due(inspect.unwrap(last)):
            compiling[last] = fork_helper("shoal-compile", partial(_compile, use))


def _is_due(function: Any) -> bool:
    """Return whether there is a cache, with no entry that is as new as the function's source."""
    kernel: Any = expert_loops.backward
    source, folder = Path(inspect.getfile(function)), kernel.stats.cache_path
    entries = Path(folder or "").glob(f"{source.stem}.{function.__name__}-*.nbi")
    return bool(folder) and all(e.stat().st_mtime < source.stat().st_mtime for e in entries)


def _compile(use: Callable[[], object]) -> None:
    compiling.clear()
    os.nice(10)
    torch.set_num_threads(1)  # OpenMP would wait forever for its old team.
    use()
