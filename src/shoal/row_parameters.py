"""Parameters that are rows of a table. Clipping, the step and checkpoints know only this."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from torch import nn

from shoal.distributed import Group

# Equally long columns for some ids: "id", "last_step", and then either "count", for ids that wait
# for admission, or "weight" with any of "state" and "frequency". Or else "id" and "removed".
Page: TypeAlias = dict[str, np.ndarray[Any, Any]]


class Contents(NamedTuple):
    """Of some shards of a table, as they were at one moment."""

    clock: int
    pages: Iterator[Page]
    rows: int | None = None
    """How many they hold, if the pages have only what has changed since an earlier clock."""


class RowParameters(Protocol):
    """Every rank makes each call, in the same order."""

    def _squared_norm(self) -> float:
        """Return that of the gradient that backward has gathered on all ranks."""

    def _scale(self, factor: float) -> None: ...

    def _step(self) -> None:
        """Apply that gradient, and forget it."""

    def _zero_grad(self) -> None: ...

    def _flush(self) -> None:
        """Return once every step so far has reached the rows that all ranks read."""

    def _description(self) -> dict[str, Any]:
        """Return the "dim", "dtype" and "optimizer", which decide what the pages hold."""

    def _snapshot(self, group: Group, since: int | None) -> Contents:
        """Return what this rank is to save; if it can, only the changes since that clock."""

    def _reset(self, clock: int, group: Group) -> bool:
        """Forget every row. True if ranks share the rows, so that only one restores each page."""

    def _restore(self, page: Page) -> None: ...


class TableUser(nn.Module):
    """A layer that looks rows up in a table."""

    table: Any


def tables(model: nn.Module) -> dict[str, RowParameters]:
    """Return each table, under the name of the first layer that uses it."""
    found: dict[int, tuple[str, RowParameters]] = {}
    for name, module in model.named_modules():
        if isinstance(module, TableUser):
            found.setdefault(id(module.table), (f"{name}.table".lstrip("."), module.table))
    return dict(found.values())
