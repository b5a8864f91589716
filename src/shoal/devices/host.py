"""Process-wide settings. The shoal command applies them; importing the package never does."""

import ctypes
import mmap
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
_MADV_HUGEPAGE, _HUGE_BYTES = 14, 8 << 30


def keep_freed_memory(most: int = -1) -> None:
    """Have glibc reuse freed tensors' pages, rather than unmap them and fault them in each step.

    Past `most` bytes, a heap's end is given back, which in a thread's heap nothing else does.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        # Aligning a tensor leaves crumbs, which in fast bins would keep freed neighbours apart.
        mallopt(_M_MXFAST, 0)
        mallopt(_M_TRIM_THRESHOLD, most)
        if most < 0:
            _ask_for_huge_pages()


def release_freed_memory() -> None:
    """Give the system back the pages that glibc has kept."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


@cache
def _ask_for_huge_pages() -> None:
    """Grow the heap now, to mark it. Its pages cost nothing until they are written."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    size = min(_HUGE_BYTES, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 4)
    if block := libc.malloc(ctypes.c_size_t(size)):
        start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


@cache
def has_bf16_products() -> bool:
    """Say whether the processor multiplies matrices faster in bf16 than in fp32."""
    from llvmlite.binding import get_host_cpu_features

    return bool(get_host_cpu_features().get("avx512bf16"))


def usable_memory() -> int:
    """Return the machine's bytes, or its container's limit under cgroups v2 or v1."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def usable_cores() -> int:
    """Count the cores within the process's affinity and its cgroup's quota."""
    from joblib import cpu_count

    return int(cpu_count())


def share_threads(processes: int) -> None:
    """Give this process its share of the cores, unless OMP_NUM_THREADS already says."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores()) // processes))
