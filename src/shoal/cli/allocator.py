"""The one setting of glibc's allocator that a process cannot make once it runs.

Aligning a tensor leaves crumbs on both sides of it. glibc's per-thread cache holds on to them, and
the hole between them is then too small for the next tensor of that size. With the cache off, a
step's activations on the CPU take about a quarter less memory, at the same speed.
"""

import os
import platform
import sys
from pathlib import Path

_VARIABLE, _NO_CACHE = "GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"
# Where tensors lie on an accelerator, the host's small allocations had better be quick.
_ACCELERATORS = ("/dev/nvidiactl", "/dev/davinci_manager")


def allocator_variables() -> dict[str, str]:
    """Return what to add to the environment of a process that will train."""
    is_due = platform.libc_ver()[0] == "glibc" and not any(map(os.path.exists, _ACCELERATORS))
    return {_VARIABLE: _NO_CACHE} if is_due and _VARIABLE not in os.environ else {}


def restart_with_them() -> None:
    """Run the command again in this process, unless another program has called it."""
    before = sys.orig_argv[1 : len(sys.orig_argv) + 1 - len(sys.argv)]
    programs = [Path(word).name for word in before if not word.startswith("-")]
    if programs == ["shoal"] and (variables := allocator_variables()):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)
