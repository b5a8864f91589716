"""The options of the rec recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.data.tabular import column_name, parse_join
from shoal.errors import ShoalError, _require_at_least
from shoal.recipes.recsys.config import TableConfig, TableRunConfig
from shoal.training import OptimConfig

_OPTIM = OptimConfig(lr=3e-3, weight_decay=0.1, beta2=0.98, warmup=50, final_ratio=0.05)
_TABLE = TableConfig(dim=64, init="normal(0, 0.02)", optimizer="adagrad", lr=0.05, eps=1e-8)
_EPOCHS_OF_A_NEW_DAY = 3


@dataclass(frozen=True)
class ModelConfig:
    """The encoder of histories. Its width is --table.dim."""

    style: Literal["sasrec", "hstu", "two-tower"] = "sasrec"
    """sasrec is a transformer, hstu has gated pointwise attention, and two-tower pools."""
    layers: int = 2
    heads: int = 2
    history_length: int = 50
    """How many of a user's last events count, and how many events make a sample."""
    dropout: float = 0.3
    experts: int = 0
    """Make each layer's MLP a Mixture of this many Experts."""
    top_k: int = 2
    """The experts that each event goes through."""

    def __post_init__(self) -> None:
        names = ("layers", "heads", "history_length", "top_k")
        _require_at_least(1, {f"--model.{n.replace('_', '-')}": vars(self)[n] for n in names})
        _require_at_least(0, {"--model.experts": self.experts})
        if not 0 <= self.dropout < 1:
            raise ShoalError(f"--model.dropout is {self.dropout}; use a share from 0 to below 1.")


@dataclass(frozen=True)
class RecConfig(TableRunConfig):
    """Learn each user's next item from a log of events, until the held-out NDCG stops rising."""

    user: str = "user"
    """The column that says who."""
    item: str = "item"
    """The column that says what."""
    time: str = "time"
    """The column of dates or numbers that orders a user's events; or none, for the files' order."""
    split: Literal["last", "time"] = "last"
    """last holds out users' last events, and time the log's last days."""
    val_share: float = 0.05
    """Under --split time, the share of the events for validation, and by default for the test."""
    val_limit: int = 5000
    """The most users to validate on."""
    test_limit: int = 50_000
    """The most users to test on."""
    top: int = 10
    """The length of the list that the metrics judge, and that shoal predict writes."""
    repeats: bool = False
    """Let a user be recommended what they have seen, as for music or groceries."""
    negatives: int = 512
    """The items drawn in each step, against which all of its events are scored."""
    id_dropout: float = 0.1
    """With --join, the share of the items that a step knows by their features alone."""
    columns: tuple[str, ...] = ()
    """Corrections: TIME=date:dmy or mdy; for side tables NAME=id, ids:CHARACTER, number or skip."""
    batch: int = 32
    """Samples in a step, over all processes. Each has --model.history-length events."""
    checkpoint_every: int = 5000
    """Steps between checkpoints, beside those of the best evaluations."""
    keep_best: bool = field(default=True, kw_only=True)
    """Keep the checkpoint with the highest NDCG, which other commands then take."""
    patience: int = field(default=5, kw_only=True)
    """Stop after this many evaluations in a row without a higher NDCG; 0 for never."""
    eval_every: int | None = None
    """Steps between evaluations. By default an epoch's and at least 200, less in short runs."""
    optim: OptimConfig = _OPTIM
    model: ModelConfig = field(default_factory=ModelConfig)
    table: TableConfig = _TABLE

    PRESETS: ClassVar = {
        "long": {"epochs": 20, "negatives": 1024, "model": {"dropout": 0.5}, "table": {"dim": 128}}
    }
    USUAL_LENGTH: ClassVar = {"epochs": 20}
    INHERITED: ClassVar = (
        *("model", "table", "user", "item", "time", "columns", "slots", "join", "repeats"),
        *("negatives", "top"),
    )
    FIXED: ClassVar = ("model", "table.dim", "table.optimizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = {"--negatives": self.negatives, "--test-limit": self.test_limit}
        _require_at_least(1, {**limits, "--top": self.top})
        if not 0 <= self.id_dropout < 1:
            raise ShoalError(f"--id-dropout is {self.id_dropout}; use a share from 0 to below 1.")
        if len({*map(column_name, (self.user, self.item, self.time))}) < 3:
            raise ShoalError("--user, --item and --time need three columns; name each once.")
        if self.table.dim % (2 * self.model.heads):
            raise ShoalError(
                f"--table.dim {self.table.dim} does not make {self.model.heads} heads of an even "
                f"size; use a multiple of {2 * self.model.heads}, or other --model.heads."
            )
        if self.table.optimizer == "wide_adagrad":
            raise ShoalError("--table.optimizer wide_adagrad is for ctr; use adagrad or adam.")
        if self.test_share and self.split != "time":
            raise ShoalError("--test-share is for --split time; give that, or --test-limit.")
        if self.val_split in ("random", "even"):
            raise ShoalError(f"rec has no --val-split {self.val_split}; give --split last or time.")
        for option in self.join:
            if parse_join(option)[1] != column_name(self.item):
                raise ShoalError(
                    f"--join {option} is not by {self.item}, and a request has only items; give "
                    f"a table of the items, as FILE:{self.item}."
                )

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        """Score a new day first and then train on all of it, unless told to hold some out."""
        holds_out = {"split", "val_data", "patience", "keep_best"} & given.keys()
        if (way := given.get("val_split")) == "before" or (
            given.get("init_from") and not (way or holds_out)
        ):
            epochs = _EPOCHS_OF_A_NEW_DAY if given.get("init_from") else None
            optim = replace(self.optim, warmup=None)
            before = replace(self, keep_best=False, patience=0, epochs=epochs, optim=optim)
            return replace(before, val_split="before")
        return self
