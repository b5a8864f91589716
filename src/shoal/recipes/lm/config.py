"""The options of the lm recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.data import PretrainedModel
from shoal.errors import _require_at_least
from shoal.recipes.language import CHAT_TOKENS, CONTINUING_LR, LanguageConfig
from shoal.recipes.lm.model import positions_of
from shoal.training import OptimConfig, path_or_hub_name

_FROM_SCRATCH_LR = 1e-3


@dataclass(frozen=True)
class LMConfig(LanguageConfig):
    """Fine-tune or pretrain any causal language model of transformers.

    The data decides how: text by next-token prediction, chats by SFT, pairs of a chosen and a
    rejected answer by DPO, and prompts with --reward by GRPO. For example:

      shoal train lm --init-from HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
    """

    architecture: str | None = None
    """In place of --init-from: a hub name, folder or config.json to train from scratch."""
    seq_len: int = CHAT_TOKENS
    """The maximum length of a chat, and the sequence length of a sample of text, in tokens. The
    default shrinks to the context of a model that takes fewer."""
    batch: int = 8
    """The global batch size: the chats, pairs or samples of text in a step, over all processes."""
    balance_loss: float | None = None
    """The coefficient of the model's own load-balancing loss. By default its config's, if that
    turns the loss on."""
    noise: bool | None = None
    """Whether to keep the model's dropout and router jitter, which depend on the layout. By default
    one process keeps them, except in DPO and GRPO, and several need to be told."""
    packing: bool = True
    """Sequence packing: put chats end to end, where the model can keep them apart. It changes no
    result."""
    quantize: Literal["nf4", "fp8"] | None = field(default=None, kw_only=True)
    """With --lora.rank, nf4 is QLoRA. It quantizes the frozen experts and linear layers to 4 bits
    as they load, and fp8 to 8 bits."""
    optim: OptimConfig = field(default_factory=lambda: OptimConfig(lr=CONTINUING_LR))

    COMMON: ClassVar = (
        *("init_from", "data", "out", "epochs", "batch", "optim.lr", "seq_len", "lora.rank"),
        *("micro_batch", "layout"),
    )
    SECTIONS: ClassVar = {
        "The run and its length": ("architecture",),
        "Memory, speed and precision": ("quantize", "packing"),
        "What learns, and from what": ("balance_loss", "noise"),
    }
    USUAL_LENGTH: ClassVar = {"epochs": 1}
    INHERITED: ClassVar = ("seq_len", "tokenizer", "text_field")
    ADJUSTABLE: ClassVar = (*LanguageConfig.ADJUSTABLE, "packing")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(0, {"--balance-loss": self.balance_loss})

    def help_notes(self) -> dict[str, str]:
        notes = super().help_notes()
        notes["optim.lr"] += f" With --architecture it is {_FROM_SCRATCH_LR:g}."
        return notes | {"data": "A published model has none."}

    @property
    def _prefers_text(self) -> bool:
        return self.text_field != LMConfig.text_field

    def within(self, source: PretrainedModel) -> Self:
        """Return the config with no longer samples than the model takes."""
        return replace(
            self, seq_len=min(self.seq_len, positions_of(source.settings) or self.seq_len)
        )

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        config = super()._suited_to(given)
        if not (named := given.get("architecture")):
            return config
        return config.within(PretrainedModel(architecture_path(named), "--architecture"))

    def _usual_rate(self, given: Mapping[str, Any], adapts: bool) -> float:
        return _FROM_SCRATCH_LR if given.get("architecture") else super()._usual_rate(given, adapts)

    def with_full_paths(self) -> Self:
        architecture = self.architecture and architecture_path(self.architecture)
        return replace(super().with_full_paths(), architecture=architecture)


def architecture_path(name: str) -> str:
    return path_or_hub_name(f"./{name}" if name.endswith(".json") and "/" not in name else name)
