"""The options that the recipes with a table share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.data.tabular import Format, parse_join
from shoal.errors import ShoalError, _require_at_least
from shoal.recipes.datasets import with_splits
from shoal.sparse import Mode
from shoal.sparse.service import TOKEN_VARIABLE, is_on_loopback, location
from shoal.sparse.storage import OPTIMIZERS, Admission, Eviction, parse_initializer
from shoal.training import TrainConfig, data_path

_MOST_LOCAL_SERVERS = 256


@dataclass(frozen=True)
class TableConfig:
    """The embedding table. It holds a row for every id of every column."""

    dim: int = 16
    """The embedding size. Styles with a linear term keep one more number in an id's row."""
    init: str = "truncated_normal(0, 0.01)"
    """A new row's values: truncated_normal or normal(mean, std), uniform(low, high),
    constant(value), or Paddle's spelling."""
    optimizer: Literal["wide_adagrad", "sgd", "adagrad", "rowwise_adagrad", "adam"] = "wide_adagrad"
    """The rows' optimizer. wide_adagrad, for ctr, is Adagrad for an id's vector, and takes Newton's
    steps for its linear term."""
    lr: float = 0.05
    """The rows' learning rate. Under wide_adagrad it follows the schedule; else it is constant."""
    eps: float = 4e-4
    """Added to the root in Adagrad and Adam. It keeps a rare id's first steps small."""
    admit_count: int | None = None
    """Give an id its row once it has occurred this often."""
    admit_probability: float | None = None
    """Give an id its row with this probability at each occurrence."""
    max_age: int | None = None
    """Evict an id that has not occurred in this many steps."""
    min_frequency: float | None = None
    """Evict an id whose occurrences, each halved every --table.half-life steps, sum to less."""
    half_life: float = 1000.0
    """The steps after which an occurrence counts half, for --table.min-frequency."""
    evict_every: int = 100
    """The steps between the sweeps that apply --table.max-age and --table.min-frequency."""
    max_mb: float | None = None
    """Evict the ids that are longest unseen when the table passes this many MiB."""
    memory_mb: float | None = None
    """Rows past this many MiB live on disk, in TMPDIR or /var/tmp. It changes no result."""

    def __post_init__(self) -> None:
        positive = ("dim", "admit_count", "max_age", "half_life", "evict_every")
        sizes = "max_mb", "memory_mb"
        for least, names in ((1, positive), (0, ("lr", "min_frequency")), (0.001, sizes)):
            _require_at_least(
                least, {f"--table.{n.replace('_', '-')}": vars(self)[n] for n in names}
            )
        parse_initializer(self.init)
        self.rules()

    def rules(self, batch: int = 1) -> dict[str, Any]:
        """Return the optimizer, admission and eviction, as `Table` takes them."""
        admit: dict[str, Any] = {"count": self.admit_count, "probability": self.admit_probability}
        evict: dict[str, Any] = {
            "max_age": self.max_age,
            "min_frequency": self.min_frequency,
            "max_bytes": self.max_mb and int(self.max_mb * 2**20),
        }
        admits, evicts = (any(v is not None for v in rule.values()) for rule in (admit, evict))
        sweeps: dict[str, Any] = {"half_life": self.half_life, "every": self.evict_every}
        own = {} if self.optimizer == "sgd" else {"eps": self.eps}
        own |= {"batch": batch} if self.optimizer == "wide_adagrad" else {}
        return {
            "optimizer": OPTIMIZERS[self.optimizer](self.lr, **own),
            "admission": Admission(**admit) if admits else None,
            "eviction": Eviction(**evict, **sweeps) if evicts else None,
        }


@dataclass(frozen=True)
class TableRunConfig(TrainConfig):
    format: Format = "auto"
    """The format of the files; auto finds it. slot is slot:value, id-slot is id:slot, and multislot
    has a count before each slot's values."""
    slots: tuple[str, ...] = ()
    """The names of a multislot file's slots, in order. By default label, 1, 2 and so on."""
    join: tuple[str, ...] = ()
    """Side tables of features, such as items.csv:item. They travel in the export."""
    servers: str | None = None
    """How many local parameter servers to start, or the addresses of yours. By default the table is
    in memory."""
    insecure: bool = field(default=False, kw_only=True)
    """Send SHOAL_TOKEN to those servers without TLS. It counts only on the command line."""
    mode: Mode = "sync"
    """How trainers reach the servers. Only sync follows the one-process run."""
    geo_steps: int = 4
    """The steps between exchanges in geo mode."""
    table: TableConfig = field(default_factory=TableConfig)

    SECTIONS: ClassVar = {
        "Data": ("format", "slots", "join"),
        "Parameter servers": ("servers", "mode", "geo_steps", "insecure"),
    }
    PER_ATTEMPT: ClassVar = (*TrainConfig.PER_ATTEMPT, "servers", "insecure")
    ADJUSTABLE: ClassVar = (*TrainConfig.ADJUSTABLE, "table.memory_mb")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(1, {"--geo-steps": self.geo_steps})
        for option in self.join:
            parse_join(option)
        if self.servers is not None and not self.servers.isdecimal():
            for address in self.servers.split(","):
                location(address.strip())
        elif len(self.servers or "") > 9 or int(self.servers or 0) > _MOST_LOCAL_SERVERS:
            raise ShoalError(f"--servers is {self.servers}; start at most {_MOST_LOCAL_SERVERS}.")

    def local_servers(self) -> int | None:
        """Return how many to start, or None if they have addresses.

        Only sync mode can do with none.
        """
        if self.servers is not None and not self.servers.isdecimal():
            return None
        return int(self.servers or 0) or int(self.mode != "sync")

    def _heeded(self, table: dict[str, Any], typed: Mapping[str, Any], file: str) -> dict[str, Any]:
        """Return a file's options, which never decide where the token or the ids go."""
        servers = table.get("servers")
        if isinstance(servers, str) and not servers.isdecimal() and "servers" not in typed:
            addresses = [address.strip() for address in servers.split(",")]
            if os.environ.get(TOKEN_VARIABLE) or not all(map(is_on_loopback, addresses)):
                raise ShoalError(
                    f"{file} names the servers {servers!r:.200}, which would get your ids and any "
                    f"{TOKEN_VARIABLE}; name them with --servers if they are yours, or give "
                    "--servers 0."
                )
        return {name: value for name, value in table.items() if name != "insecure"}

    def with_full_paths(self) -> Self:
        joins = (f"{data_path(path)}:{key}" for path, key in map(parse_join, self.join))
        return with_splits(replace(super().with_full_paths(), join=tuple(joins)), is_mixed=False)
