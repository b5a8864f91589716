"""The options of the ctr recipe."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.data.tabular import Format, column_name
from shoal.errors import ShoalError, _require_at_least
from shoal.recipes.datasets import with_splits
from shoal.sparse import Mode
from shoal.sparse.service import TOKEN_VARIABLE, is_on_loopback, location
from shoal.sparse.storage import OPTIMIZERS, Admission, Eviction, parse_initializer
from shoal.training import OptimConfig, TrainConfig

_MOST_LOCAL_SERVERS = 256
_OPTIM = OptimConfig(lr=2e-3, weight_decay=0.0, schedule="wsd", decay_share=0.5, final_ratio=0.02)


@dataclass(frozen=True)
class ModelConfig:
    """The dense part of the model."""

    style: Literal["deepfm", "wide-deep", "dnn", "dcn"] = "deepfm"
    """dnn is an MLP. wide-deep adds a linear term, deepfm pairs too, and dcn is DCN-v2."""
    hidden: tuple[int, ...] = (128, 64)
    """The widths of the MLP's layers."""
    pooling: Literal["sum", "mean"] = "sum"
    """How the rows of a cell with several ids are joined."""
    cross_layers: int = 2
    """Those of dcn, which come before the MLP."""
    experts: int = 4
    """With several labels, the MLP is an MMoE of this many experts."""
    history: Literal["din", "pooled"] = "din"
    """din weighs a history's ids by attention to the candidate, and pooled weighs them alike."""
    history_length: int = 50
    """How many of a history's last ids count."""

    def __post_init__(self) -> None:
        _require_at_least(1, {"--model.hidden": min(self.hidden, default=1)})
        names = ("cross_layers", "experts", "history_length")
        _require_at_least(1, {f"--model.{n.replace('_', '-')}": vars(self)[n] for n in names})


@dataclass(frozen=True)
class TableConfig:
    """The table that holds a row for every id of every column."""

    dim: int = 16
    """The size of an id's vector. Styles with a linear term keep one more number in its row."""
    init: str = "truncated_normal(0, 0.01)"
    """Also normal(mean, std), uniform(low, high), constant(value), or Paddle's spelling."""
    optimizer: Literal["wide_adagrad", "sgd", "adagrad", "rowwise_adagrad", "adam"] = "wide_adagrad"
    """wide_adagrad is Adagrad for an id's vector, and takes Newton's steps for its linear term."""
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
    evict_every: int = 100
    """Steps between the sweeps that apply those two rules."""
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
        """The optimizer, admission and eviction, as `Table` takes them."""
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
class CTRConfig(TrainConfig):
    """Train a click-through model on CSV, Parquet, JSON, Criteo or slot files, by default once."""

    val_share: float = 0.1
    """The share of --data to hold out, up to --val-limit samples."""
    val_limit: int = 100_000
    """The most samples to hold out."""
    batch: int = 512
    """Samples in a step, over all processes."""
    checkpoint_every: int = 5000
    """Steps between checkpoints; 0 for only the one at the end."""
    eval_every: int = 1000
    """Steps between evaluations; 0 for only the one at the end."""
    optim: OptimConfig = _OPTIM
    label: tuple[str, ...] = ("label",)
    """The column that is 1 for a click and 0 for none; or several, each of which may have gaps."""
    weight: str | None = None
    """A column with each row's weight in the loss and the metrics."""
    group_by: str | None = None
    """The column, such as the user, within whose groups val_gauc is measured."""
    time: str | None = None
    """The column by which the latest rows are held out, or none. By default it is guessed."""
    allow_leak: tuple[str, ...] = ()
    """Columns that may give the label away, since requests really have them."""
    id_dropout: float = 0.02
    """The share of the cells that training hides, to learn what an unknown id means."""
    format: Format = "auto"
    """slot is slot:value, id-slot is id:slot, and multislot a count before each slot's values."""
    slots: tuple[str, ...] = ()
    """The names of a multislot file's slots, in order. By default label, 1, 2 and so on."""
    columns: tuple[str, ...] = ()
    """Corrections: NAME=id, ids:CHARACTER, number, time, date:dmy, history:ITEM or skip."""
    servers: str | None = None
    """How many local servers to start, or HOST:PORT,... By default the table is in memory."""
    insecure: bool = field(default=False, kw_only=True)
    """Send SHOAL_TOKEN to those servers without TLS. It counts only on the command line."""
    mode: Mode = "sync"
    """How trainers reach the servers. Only sync follows the one-process run."""
    geo_steps: int = 4
    """Steps between exchanges in geo mode."""
    model: ModelConfig = field(default_factory=ModelConfig)
    table: TableConfig = field(default_factory=TableConfig)

    USUAL_LENGTH: ClassVar = {"epochs": 1}
    PER_ATTEMPT: ClassVar = (*TrainConfig.PER_ATTEMPT, "servers", "insecure")
    EARLIER: ClassVar = {**TrainConfig.EARLIER, "id_dropout": 0.0}
    INHERITED: ClassVar = (
        *("model", "table", "label", "weight", "group_by", "slots", "columns", "time"),
        "allow_leak",
    )
    ADJUSTABLE: ClassVar = (*TrainConfig.ADJUSTABLE, "group_by", "table.memory_mb")
    FIXED: ClassVar = ("model", "table.dim", "table.optimizer", "label")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(1, {"--geo-steps": self.geo_steps})
        if not 0 <= self.id_dropout < 1:
            raise ShoalError(f"--id-dropout is {self.id_dropout}; use a share from 0 to below 1.")
        names = [*map(column_name, (*self.label, *filter(None, [self.weight, self.time])))]
        if not self.label or len(set(names)) < len(names):
            raise ShoalError(
                "--label needs one column or more, and --weight and --time others; name each once."
            )
        if self.label[1:] and not self.model.hidden:
            raise ShoalError(
                "several labels need experts with a layer; give --model.hidden a width."
            )
        if self.servers is not None and not self.servers.isdecimal():
            for address in self.servers.split(","):
                location(address.strip())
        elif len(self.servers or "") > 9 or int(self.servers or 0) > _MOST_LOCAL_SERVERS:
            raise ShoalError(f"--servers is {self.servers}; start at most {_MOST_LOCAL_SERVERS}.")

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        """Without a linear term, a rare id has only its vector to learn with."""
        if given.get("model.style") in ("dnn", "dcn") and not given.get("init_from"):
            return replace(self, table=replace(self.table, eps=self.table.eps / 2))
        return self

    def local_servers(self) -> int | None:
        """How many to start, or None if they have addresses. Only sync mode can do with none."""
        if self.servers is not None and not self.servers.isdecimal():
            return None
        return int(self.servers or 0) or int(self.mode != "sync")

    def _heeded(self, table: dict[str, Any], typed: Mapping[str, str], file: str) -> dict[str, Any]:
        """A file never decides where the token goes, nor sends ids to another machine."""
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
        config = with_splits(super().with_full_paths(), is_mixed=False)
        holds_out = config.val_data or config.keeps_best or config.val_share != CTRConfig.val_share
        if config.init_from and config.val_split == "auto" and not holds_out:
            return replace(config, val_split="before")
        return config
