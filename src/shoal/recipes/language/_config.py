"""The options that gpt and lm share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.errors import ShoalError, _require_at_least
from shoal.training import DecodingConfig, full_path, path_or_hub_name

CONTINUING_LR = 5e-5
_ADAPTERS_LR = 2e-4


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters, which learn while the model stays as it is."""

    rank: int | None = None
    """Train only adapters of this rank. By default, the whole model."""
    alpha: float | None = None
    """An adapter's output is multiplied by this over the rank. By default twice the rank."""
    targets: tuple[Literal["attention", "experts", "mlp"], ...] = ("attention", "experts")
    """The layers that get one: attention's projections, routed experts, and other MLPs."""

    def __post_init__(self) -> None:
        _require_at_least(1, {"--lora.rank": self.rank})
        _require_at_least(0, {"--lora.alpha": self.alpha})

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / (self.rank or 1)


@dataclass(frozen=True)
class DPOConfig:
    """Direct preference optimization, for records with a prompt, a chosen and a rejected answer."""

    beta: float = 0.1
    """The higher, the closer the model stays to the one that the run began with."""

    def __post_init__(self) -> None:
        if not 0 < self.beta < float("inf"):
            raise ShoalError(f"--dpo.beta is {self.beta}; use a number above 0.")


@dataclass(frozen=True)
class LanguageConfig(DecodingConfig):
    seq_len: int = 256
    """Tokens in a sample of text, and the most in a chat."""
    tokenizer: str | None = None
    """A hub name, file or folder. By default the model's or store's own, or one trained here."""
    text_field: str = "text"
    """The field of a record that holds its text."""
    prompt_field: str | None = None
    """With --completion-field, read each record as a user's message and the answer to it."""
    completion_field: str | None = None
    chat_template: str | None = None
    """A Jinja file, a model that has a template, or none. By default the tokenizer's own."""
    data_weights: tuple[float, ...] = ()
    """For each path in --data, its share of the samples. By default, its share of the tokens."""
    lora: LoraConfig = field(default_factory=LoraConfig)
    dpo: DPOConfig = field(default_factory=DPOConfig)

    FIXED: ClassVar[tuple[str, ...]] = ("tokenizer",)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(1, {"--seq-len": self.seq_len})

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        adapts = given.get("lora.rank") not in (None, "None")
        return replace(self, optim=replace(self.optim, lr=_ADAPTERS_LR)) if adapts else self

    def _fixed(self) -> set[str]:
        # A Hugging Face model may have come without a tokenizer.
        return set(self.FIXED) - {*["tokenizer"] * (self.out is None)}

    def with_full_paths(self) -> Self:
        tokenizer, template = (
            self.tokenizer and path_or_hub_name(self.tokenizer),
            self.chat_template,
        )
        if template not in (None, "none"):
            template = (full_path if template.endswith(".jinja") else path_or_hub_name)(template)
        return replace(super().with_full_paths(), tokenizer=tokenizer, chat_template=template)
