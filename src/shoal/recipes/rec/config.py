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
    """The model. It encodes a user's history, and its width is --table.dim."""

    style: Literal["sasrec", "hstu", "two-tower"] = "sasrec"
    """sasrec is a transformer, hstu has gated pointwise attention, and two-tower pools."""
    layers: int = 2
    """The number of layers."""
    heads: int = 2
    """The number of attention heads."""
    history_length: int = 50
    """The maximum length of a history: how many of a user's last events count, and make a sample.
    """
    dropout: float = 0.3
    """The share of the activations that training drops."""
    experts: int = 0
    """Make each layer's MLP a Mixture of Experts (MoE), with this many experts."""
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
    """Train a recommender of each user's next item on a log of events.

    It stops early when the held-out NDCG no longer rises. For example:

      shoal train rec --data events.csv --user user_id --item item_id --time timestamp
    """

    user: str = "user"
    """The column with the user's id."""
    item: str = "item"
    """The column with the item's id."""
    time: str = "time"
    """The column of dates or numbers that orders a user's events; or none, for the files' order."""
    split: Literal["last", "time"] = "last"
    """What is held out: last takes each user's last events, and time the log's last days."""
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
    """The negative samples: items drawn in each step, against which all of its events are scored.
    """
    id_dropout: float = 0.1
    """With --join, the share of the items that a step knows by their features alone."""
    columns: tuple[str, ...] = ()
    """Corrections to the kinds of columns that Shoal guesses: date:dmy or date:mdy for the time,
    and in side tables id, ids:CHARACTER, number or skip."""
    batch: int = 32
    """The global batch size: the samples in a step, over all processes. Each has
    --model.history-length events."""
    checkpoint_every: int = 5000
    """Save a checkpoint every this many steps, beside those of the best evaluations."""
    keep_best: bool = field(default=True, kw_only=True)
    """Keep the checkpoint with the highest NDCG, which other commands then take."""
    patience: int = field(default=5, kw_only=True)
    """Sets early stopping: end the run after this many evaluations in a row without a higher NDCG;
    0 for never."""
    eval_every: int | None = None
    """Evaluate every this many steps. By default after each epoch, but at least 200 steps apart; or
    each quarter of a short run."""
    optim: OptimConfig = _OPTIM
    model: ModelConfig = field(default_factory=ModelConfig)
    table: TableConfig = _TABLE

    COMMON: ClassVar = (
        *("data", "out", "user", "item", "time", "model.style", "table.dim", "epochs", "batch"),
        "optim.lr",
    )
    SECTIONS: ClassVar = {
        "Data": ("columns", "repeats", "negatives", "id_dropout"),
        "Evaluation and logging": ("split", "top", "test_limit"),
    }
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

    def help_notes(self) -> dict[str, str]:
        notes = super().help_notes()
        return notes | {
            "init_from": f"By default the run then has {_EPOCHS_OF_A_NEW_DAY} epochs on all of the "
            "new data, which it scores at step 0."
        }

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        """Score a new day first and then train on all of it, unless told to hold some out."""
        holds_out = {"split", "val_data", "patience"} & given.keys() or given.get("keep_best")
        if (way := given.get("val_split")) == "before" or (
            given.get("init_from") and not (way or holds_out)
        ):
            epochs = _EPOCHS_OF_A_NEW_DAY if given.get("init_from") else None
            optim = replace(self.optim, warmup=None)
            before = replace(self, keep_best=False, patience=0, epochs=epochs, optim=optim)
            return replace(before, val_split="before")
        return self
