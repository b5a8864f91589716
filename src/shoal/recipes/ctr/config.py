"""The options of the ctr recipe."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.data.tabular import column_name
from shoal.errors import ShoalError, _require_at_least
from shoal.recipes.recsys.config import TableRunConfig
from shoal.training import OptimConfig, TrainConfig

_OPTIM = OptimConfig(lr=2e-3, weight_decay=0.0, schedule="wsd", decay_share=0.5, final_ratio=0.02)


@dataclass(frozen=True)
class ModelConfig:
    """The model. This is its dense part, beside the table."""

    style: Literal["deepfm", "wide-deep", "dnn", "dcn"] = "deepfm"
    """dnn is an MLP. wide-deep adds a linear term, deepfm also pairs of features, and dcn is
    DCN-v2."""
    hidden: tuple[int, ...] = (128, 64)
    """The widths of the MLP's layers."""
    pooling: Literal["sum", "mean"] = "sum"
    """How the rows of a cell with several ids are joined."""
    cross_layers: int = 2
    """The cross layers of dcn, which come before the MLP."""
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
class CTRConfig(TableRunConfig):
    """Train a click-through rate (CTR) model on CSV, Parquet, JSON, Criteo or slot files.

    For example:

      shoal train ctr --data clicks.csv --label click
    """

    val_share: float = 0.1
    val_limit: int = 100_000
    batch: int = 512
    checkpoint_every: int = 5000
    eval_every: int | None = None
    """Evaluate every this many steps; 0 for only at the start and the end. By default 1000, or a
    quarter of a short run."""
    optim: OptimConfig = _OPTIM
    label: tuple[str, ...] = ("label",)
    """The column with 1 for a click and else 0, or a comparison like "rating>=4". Several make a
    multi-task model."""
    weight: str | None = None
    """A column with each row's weight in the loss and the metrics."""
    group_by: str | None = None
    """The column, such as the user, within whose groups val_gauc is measured."""
    time: str | None = None
    """The column by which the latest rows are held out, or none. By default it is guessed."""
    history: str | None = None
    """Give each row the column seen: the items that its user had clicked before it."""
    allow_leak: tuple[str, ...] = ()
    """Columns that may give the label away, since requests really have them."""
    id_dropout: float = 0.02
    """The share of the cells that training hides, to learn what an unknown id means."""
    columns: tuple[str, ...] = ()
    """Corrections to the kinds of columns that Shoal guesses. A kind is id, ids:CHARACTER, number,
    time, date:dmy, history:ITEM or skip."""
    model: ModelConfig = field(default_factory=ModelConfig)

    COMMON: ClassVar = (
        *("data", "out", "label", "columns", "model.style", "table.dim", "epochs", "batch"),
        *("optim.lr", "layout"),
    )
    SECTIONS: ClassVar = {
        "Data": ("time", "weight", "history", "allow_leak", "id_dropout"),
        "Evaluation and logging": ("group_by",),
    }
    USUAL_LENGTH: ClassVar = {"epochs": 1}
    EARLIER: ClassVar = {**TrainConfig.EARLIER, "id_dropout": 0.0}
    INHERITED: ClassVar = (
        *("model", "table", "label", "weight", "group_by", "slots", "columns", "time"),
        *("allow_leak", "join", "history"),
    )
    ADJUSTABLE: ClassVar = (*TableRunConfig.ADJUSTABLE, "group_by")
    FIXED: ClassVar = ("model", "table.dim", "table.optimizer", "label")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.id_dropout < 1:
            raise ShoalError(f"--id-dropout is {self.id_dropout}; use a share from 0 to below 1.")
        names = [*map(column_name, (*self.label, *filter(None, [self.weight, self.time])))]
        if not self.label or len(set(names)) < len(names):
            raise ShoalError(
                "--label needs one column or more, and --weight and --time others; name each once."
            )
        if self.history is not None and not re.fullmatch("[^:]+:[^:]+", self.history):
            raise ShoalError(f"--history {self.history} needs two columns; write it as user:item.")
        if self.label[1:] and not self.model.hidden:
            raise ShoalError(
                "several labels need experts with a layer; give --model.hidden a width."
            )

    def help_notes(self) -> dict[str, str]:
        return super().help_notes() | {"table.eps": "The styles dnn and dcn halve the default."}

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        """Halve eps for a style without a linear term, where a rare id has only its vector."""
        if given.get("model.style") in ("dnn", "dcn") and not given.get("init_from"):
            return replace(self, table=replace(self.table, eps=self.table.eps / 2))
        return self

    def with_full_paths(self) -> Self:
        config = super().with_full_paths()
        holds_out = config.val_data or config.keeps_best or config.val_share != CTRConfig.val_share
        if config.init_from and config.val_split == "auto" and not holds_out:
            return replace(config, val_split="before")
        return config
