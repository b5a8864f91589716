"""Compiles the slowest CPU kernels on other cores, while a first run reads its data.

Each operation gets a forked process, which only fills Numba's cache. The run never waits for it,
and compiles for itself whatever is not there in time, to the same code.
"""

import atexit
import os
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor

from shoal.children import STOP_SIGNALS, die_with_parent, end_child, name_process, started
from shoal.ops.attend import attention
from shoal.ops.backends import on_numba
from shoal.ops.expert_weights import ExpertWeights
from shoal.ops.experts import Routed, grouped_experts
from shoal.ops.numba import attention as attention_kernels
from shoal.ops.numba import expert_loops
from shoal.ops.numba import experts as expert_kernels
from shoal.ops.numba.native import native


def _attend(x: Tensor) -> Tensor:
    return attention(x[None], x[None], x[None])


def _route(x: Tensor) -> Tensor:
    routed = Routed(torch.zeros(len(x), 1, dtype=torch.int64), x[:, 0, :1])
    return grouped_experts(x[0], routed, ExpertWeights(x, x, x, None, None))


# A small use of each operation, and the last kernel that it compiles.
_USES: dict[str, tuple[Callable[[Tensor], Tensor], Any]] = {
    "attention": (_attend, attention_kernels._backward),
    "experts": (_route, expert_loops.backward),
}


def compile_ahead(operations: Collection[str]) -> None:
    """Start on those of "attention" and "experts" that are not in the cache."""
    if sys.platform != "linux" or not on_numba(torch.empty(1, device="cpu", dtype=torch.float32)):
        return
    for use, last in (_USES[name] for name in operations):
        if _is_due(last):
            with suppress(OSError):
                if (pid := os.fork()) == 0:
                    _compile(use)
                started.add(pid)
                atexit.register(end_child, pid)


def _is_due(kernel: Any) -> bool:
    """Return whether it has a cache, with no entry that is as new as its source."""
    source, folder = Path(kernel.__code__.co_filename), kernel.stats.cache_path
    entries = Path(folder or "").glob(f"{source.stem}.{kernel.__name__}-*.nbi")
    return bool(folder) and all(e.stat().st_mtime < source.stat().st_mtime for e in entries)


@native
def _no_matmul(address: int) -> None:
    """Stands in for the matmul, which the run is compiling meanwhile."""


def _compile(use: Callable[[Tensor], Tensor]) -> NoReturn:
    try:
        die_with_parent()
        name_process("shoal-compile")
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.nice(10)
        torch.set_num_threads(1)  # OpenMP would wait forever for its old team.
        space = 0, _no_matmul().address
        for module in (attention_kernels, expert_kernels):
            patch.object(module, "workspace", lambda _: space).start()
        use(torch.zeros(8, 8, 8, dtype=torch.float32, requires_grad=True)).sum().backward()
    finally:
        os._exit(0)
