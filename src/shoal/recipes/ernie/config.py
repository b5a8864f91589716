"""The options of the ernie recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.errors import ShoalError, _require_at_least
from shoal.recipes.datasets import with_splits
from shoal.training import OptimConfig, TrainConfig, full_path, path_or_hub_name

Activation = Literal["relu", "gelu", "gelu_new"]

# A trained model forgets what it knows at the rate that suits a fresh one.
CONTINUING_LR = 5e-5
_BATCHES = {"classify": 32, "tag": 16}
_LABELLED_TOKENS, _LABELLING_EPOCHS, _LABELLING_STEPS = 256, 3, 600
_LABELLING_SHARE = 0.1


@dataclass(frozen=True)
class ModelConfig:
    """The model."""

    hidden: int = 256
    """The hidden size."""
    layers: int = 4
    """The number of transformer blocks."""
    heads: int = 4
    """The number of attention heads."""
    ffn_hidden: int | None = None
    """The feed-forward width. By default, four times --model.hidden."""
    activation: Activation = "relu"
    """The feed-forward activation. gelu_new is GELU's tanh form."""
    dropout: float = 0.1
    """The dropout on the embeddings, the attention weights and each sublayer's output."""
    positions: int = 513
    """The longest sample that the model can ever take."""
    token_types: int = 2
    """The number of segments that the model can tell apart, as in a pair of texts."""
    task_types: int = 0
    """Rows of ERNIE 3.0's task embedding, of which the first is used; 0 for none."""
    norm_eps: float = 1e-12
    """The epsilon of the norms."""
    init_std: float = 0.02
    """The standard deviation of the initial weights."""

    def __post_init__(self) -> None:
        sizes = ("hidden", "layers", "heads", "ffn_hidden", "positions")
        for least, names in (
            (1, sizes),
            (2, ("token_types",)),
            (0, ("task_types", "norm_eps", "init_std")),
        ):
            _require_at_least(
                least, {f"--model.{n.replace('_', '-')}": vars(self)[n] for n in names}
            )
        if not 0 <= self.dropout < 1:
            raise ShoalError(f"--model.dropout is {self.dropout}; use a share from 0 to below 1.")

    def settled(self) -> "ModelConfig":
        if self.hidden % self.heads:
            raise ShoalError(
                f"--model.hidden {self.hidden} does not split into --model.heads {self.heads}; "
                f"use a multiple of {self.heads}."
            )
        return replace(self, ffn_hidden=self.ffn_hidden or 4 * self.hidden)


@dataclass(frozen=True)
class MaskConfig:
    """Masking. It says what pretraining hides from the model."""

    rate: float = 0.15
    """The share of tokens to predict. Of those, 80% are masked, 10% replaced and 10% kept."""
    span_weights: tuple[float, ...] = (6.0, 3.0, 2.0)
    """How often a span has 1, 2, 3... words. A phrase or a name counts as one."""
    phrases: bool = True
    """Find names and phrases by the segmenter's tags, and by capital letters."""
    lexicon: str | None = None
    """A file with a phrase or a name on each line, to mask only as a whole."""

    def __post_init__(self) -> None:
        if not 0 < self.rate <= 0.5:
            raise ShoalError(f"--mask.rate is {self.rate}; use a share above 0, up to 0.5.")
        for weight in self.span_weights:
            _require_at_least(0, {"--mask.span-weights": weight})
        if not any(self.span_weights):
            raise ShoalError("--mask.span-weights has no weight above 0; give some, such as 6 3 2.")


@dataclass(frozen=True)
class ErnieConfig(TrainConfig):
    """Pretrain ERNIE, or fine-tune it or a BERT to classify texts or to tag entities (NER).

    For example:

      shoal train ernie --task classify --init-from google-bert/bert-base-uncased --data train.csv
    """

    optim: OptimConfig = field(
        default_factory=lambda: OptimConfig(
            lr=1e-3, schedule="linear", final_ratio=0.0, weight_decay=0.01, beta2=0.98, eps=1e-6
        )
    )
    seq_len: int = 128
    """The maximum length of a sample (the sequence length), in tokens."""
    tokenizer: str | None = None
    """A WordPiece tokenizer: a hub name, file or folder. By default one is trained on the data."""
    vocab_size: int | None = None
    """The vocabulary size. By default the tokenizer's, at most 8000 if it is trained on the data.
    """
    text_field: str = "text"
    """The field of a record that holds its text."""
    task: Literal["classify", "tag"] | None = field(default=None, kw_only=True)
    """Learn a label for each text, or the entities in it. By default, pretrain."""
    pair_field: str | None = field(default=None, kw_only=True)
    """The field with the second text of a pair to classify."""
    label: str = field(default="label", kw_only=True)
    """The field with a text's label, or with its entities."""
    tag_names: tuple[str, ...] = field(default=(), kw_only=True)
    """The names of tags that are given as numbers, from 0 on. By default the data set's own."""
    data_weights: tuple[float, ...] = ()
    """For each path in --data, its share of the samples. By default, as large as it is."""
    model: ModelConfig = field(default_factory=ModelConfig)
    mask: MaskConfig = field(default_factory=MaskConfig)

    COMMON: ClassVar = (
        *("data", "out", "task", "init_from", "label", "epochs", "batch", "optim.lr", "seq_len"),
        "layout",
    )
    SECTIONS: ClassVar = {
        "Data": ("text_field", "pair_field", "tag_names", "data_weights", "tokenizer", "vocab_size")
    }
    PRESETS: ClassVar = {
        "tiny": {"model": {"hidden": 128, "layers": 2, "heads": 2}, "optim": {"lr": 2e-3}},
        "small": {},
        "base": {
            "model": {"hidden": 768, "layers": 12, "heads": 12},
            "optim": {"lr": 1e-4, "beta2": 0.999},
            "vocab_size": 18_000,
            "seq_len": 512,
            "batch": 512,
            "micro_batch": 64,
            "precision": "bf16",
            "steps": 1_000_000,
            "checkpoint_every": 5000,
            "eval_every": 5000,
        },
    }
    ADJUSTABLE: ClassVar = (*TrainConfig.ADJUSTABLE, "mask.lexicon")
    INHERITED: ClassVar = (
        *("model", "mask", "seq_len", "tokenizer", "vocab_size", "text_field"),
        *("task", "pair_field", "label", "tag_names"),
    )
    FIXED: ClassVar = (
        *("tokenizer", "vocab_size"),
        *(f"model.{name}" for name in vars(ModelConfig()) if name not in ("dropout", "init_std")),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(8, {"--seq-len": self.seq_len, "--vocab-size": self.vocab_size})

    def help_notes(self) -> dict[str, str]:
        batches = " and ".join(f"{size} for --task {task}" for task, size in _BATCHES.items())
        return super().help_notes() | {
            "epochs": f"With neither, a --task has {_LABELLING_EPOCHS} epochs, and at most "
            f"{_LABELLING_STEPS} steps.",
            "batch": f"The default is {batches}.",
            "val_share": f"With --task the default is {_LABELLING_SHARE}.",
            "seq_len": f"For a --task on a published model the default is {_LABELLED_TOKENS}.",
            "optim.lr": f"For a --task with --init-from the default is {CONTINUING_LR:g} at a "
            "hidden size of 768, and higher for a narrower model.",
        }

    def settled_for_help(self) -> Self:
        return replace(super().settled_for_help(), model=self.model.settled())

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        task = given.get("task", self.task)
        config = self if task == self.task else replace(self, pair_field=None, label="label")
        if task not in _BATCHES:
            return config
        optim = replace(config.optim, beta2=0.999, eps=1e-8)
        if "init_from" in given:  # A narrower model bears a higher rate.
            optim = replace(optim, lr=min(CONTINUING_LR * 768 / config.model.hidden, 1e-3))
        if "init_from" in given and config.out is None:  # It is a published model.
            config = replace(config, seq_len=min(_LABELLED_TOKENS, config.model.positions))
        return replace(config, optim=optim, batch=_BATCHES[task], val_share=_LABELLING_SHARE)

    def _usual_length(self) -> dict[str, Any]:
        labelling = {"epochs": _LABELLING_EPOCHS, "steps": _LABELLING_STEPS}
        return labelling if self.task else super()._usual_length()

    def with_full_paths(self) -> Self:
        tokenizer = self.tokenizer and path_or_hub_name(self.tokenizer)
        mask = replace(self.mask, lexicon=self.mask.lexicon and full_path(self.mask.lexicon))
        config = replace(super().with_full_paths(), tokenizer=tokenizer, mask=mask)
        return with_splits(config, bool(self.data_weights))
