"""All that defines a table, in a form that travels to its servers."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.random import key_of
from shoal.sparse.storage.initializers import Initializer, parse_initializer
from shoal.sparse.storage.optimizers import OPTIMIZERS, Optimizer
from shoal.sparse.storage.policies import Admission, Eviction

_WIDEST = 65536


@dataclass(frozen=True)
class Spec:
    name: str
    dim: int
    dtype: str
    init: Initializer
    init_text: str
    optimizer: Optimizer
    admission: Admission | None
    eviction: Eviction | None
    seed: int
    memory_bytes: int | None = None
    """For the records of all shards together. The rest are on disk."""

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int) or not 1 <= self.dim <= _WIDEST:
            raise ShoalError(f"a table's dim is {self.dim!r}; use 1 to {_WIDEST:,}.")
        if self.dtype not in ("float32", "float64"):
            raise ShoalError(f"a table cannot hold {self.dtype}; use float32 or float64.")
        if type(self.optimizer) not in OPTIMIZERS.values():
            raise ShoalError(
                f"a table cannot run the optimizer {self.optimizer!r}; use one of shoal.sparse's, "
                "such as shoal.sparse.Adagrad(lr=0.05)."
            )
        for rule, kind in ((self.admission, Admission), (self.eviction, Eviction)):
            if rule is not None and not isinstance(rule, kind):
                raise ShoalError(f"{rule!r} is not a rule; use shoal.sparse.{kind.__name__}(...).")

    @property
    def optimizer_name(self) -> str:
        return next(name for name, kind in OPTIMIZERS.items() if type(self.optimizer) is kind)

    @cached_property
    def key(self) -> int:
        return key_of(self.seed, self.name)

    @cached_property
    def first_state(self) -> Array:
        return np.array(self.optimizer._first_state(self.dim), self.dtype)

    @property
    def trained_width(self) -> int:
        """The columns of a record that hold weights and optimizer state."""
        return self.dim + len(self.first_state)

    @property
    def counts_frequency(self) -> bool:
        """If so, one more column holds the frequency as of the id's last step."""
        return self.eviction is not None and self.eviction.min_frequency is not None

    def columns(self) -> dict[str, tuple[int, int]]:
        """Return the parts of a record, each with its first column and its width."""
        parts = {
            "weight": (0, self.dim),
            "state": (self.dim, len(self.first_state)),
            "frequency": (self.trained_width, int(self.counts_frequency)),
        }
        return {name: part for name, part in parts.items() if part[1]}

    def first_rows(self, ids: Array) -> Array:
        return self.init.rows(ids, self.key, self.dim, np.dtype(self.dtype))

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dim": self.dim,
            "dtype": self.dtype,
            "init": self.init_text,
            "optimizer": {"kind": self.optimizer_name, **asdict(self.optimizer)},
            "admission": self.admission and asdict(self.admission),
            "eviction": self.eviction and asdict(self.eviction),
            "seed": self.seed,
            **({"memory_bytes": self.memory_bytes} if self.memory_bytes else {}),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Spec":
        optimizer = dict(fields["optimizer"])
        return cls(
            str(fields["name"]),
            fields["dim"],
            fields["dtype"],
            parse_initializer(fields["init"]),
            fields["init"],
            OPTIMIZERS[optimizer.pop("kind")](**optimizer),
            fields["admission"] and Admission(**fields["admission"]),
            fields["eviction"] and Eviction(**fields["eviction"]),
            int(fields["seed"]),
            int(fields.get("memory_bytes", 0)) or None,
        )
