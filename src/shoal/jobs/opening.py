"""Opens a run's model for a job. A process that does several jobs keeps the latest model."""

import gc
from pathlib import Path
from typing import Any

from torch import nn

from shoal.distributed import Mesh
from shoal.recipes import is_published, open_run
from shoal.training import Recipe, RunFolder

Opened = tuple[Recipe[Any], nn.Module, Mesh]

_kept: list[tuple[object, Opened]] | None = None


def keep_models() -> None:
    global _kept
    _kept = []


def opened(
    run: str, device: str, layout: str | None, kind: type[Recipe[Any]], **changes: Any
) -> Opened:
    if _kept is None:
        return open_run(run, device, layout, kind, **changes)
    folder = Path(run) if is_published(run) else RunFolder.named(run).model_checkpoint()
    written = [path.stat().st_mtime_ns for path in sorted(folder.glob("*"))]
    key = folder.absolute(), written, device, layout, kind, changes
    if not (_kept and _kept[0][0] == key):
        _kept.clear()
        gc.collect()  # Before the next model takes as much again.
        _kept.append((key, open_run(run, device, layout, kind, **changes)))
    return _kept[0][1]
