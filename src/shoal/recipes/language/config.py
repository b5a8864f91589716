"""The options that gpt and lm share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.data import split_files
from shoal.data.chat import Reading, chat_files, has_only_prompts
from shoal.errors import ShoalError, _require_at_least
from shoal.recipes.datasets import with_splits
from shoal.recipes.trust import reward_path
from shoal.training import TrainConfig, data_path, full_path, path_or_hub_name

CONTINUING_LR = 5e-5
CHAT_TOKENS = 1024
_ADAPTERS_LR = 2e-4
# At the rates for chats, preferences make even the chosen answers less likely within a few steps.
_PAIRS_LR, _PAIRS_ADAPTERS_LR = 1e-6, 1e-5


@dataclass(frozen=True)
class LoraConfig:
    """LoRA. These low-rank adapters learn, while the model stays as it is."""

    rank: int | None = None
    """Turns on LoRA, with adapters of this rank. By default, the whole model is trained."""
    alpha: float | None = None
    """An adapter's output is multiplied by this over the rank. By default twice the rank."""
    targets: tuple[Literal["attention", "experts", "mlp"], ...] = ("attention", "experts", "mlp")
    """The target modules: attention's projections, routed experts, and all other MLPs."""

    def __post_init__(self) -> None:
        _require_at_least(1, {"--lora.rank": self.rank})
        _require_at_least(0, {"--lora.alpha": self.alpha})

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / (self.rank or 1)


@dataclass(frozen=True)
class DPOConfig:
    """Preferences (DPO). Records with a prompt, a chosen and a rejected answer train by it."""

    beta: float = 0.1
    """The higher this is, the closer the model stays to the one that the run began with."""

    def __post_init__(self) -> None:
        if not 0 < self.beta < float("inf"):
            raise ShoalError(f"--dpo.beta is {self.beta}; use a number above 0.")


@dataclass(frozen=True)
class GRPOConfig:
    """Reinforcement learning (GRPO). With --reward, records that have only a prompt train by it."""

    group: int = 8
    """The number of answers to each prompt, which are compared with each other."""
    max_tokens: int = 256
    """The most tokens in an answer, also in an evaluation with --reward."""
    temperature: float = 1.0
    """The sampling temperature of the answers in training. An evaluation's are greedy."""
    kl: float = 0.0
    """The weight of the KL divergence from the model that the run began with."""
    ratio: Literal["token", "sequence"] = "token"
    """Whose probability ratio is clipped. sequence is GSPO."""
    clip: float = 0.2
    """How far from 1 a ratio may go and still gain."""
    updates: int = 1
    """The updates of the weights in a step, all on the same answers."""
    batch: int = 64
    """The most answers that a process generates at once. It changes no result."""

    def __post_init__(self) -> None:
        _require_at_least(2, {"--grpo.group": self.group})
        _require_at_least(1, {"--grpo.max-tokens": self.max_tokens, "--grpo.batch": self.batch})
        _require_at_least(1, {"--grpo.updates": self.updates})
        _require_at_least(0, {"--grpo.kl": self.kl, "--grpo.clip": self.clip})
        if not 0 < self.temperature < math.inf:
            raise ShoalError(f"--grpo.temperature is {self.temperature}; use a number above 0.")


@dataclass(frozen=True)
class DistillConfig:
    """Distillation. The model learns the distribution that --teacher gives each target."""

    temperature: float = 1.0
    """Divides both models' logits. The divergence is multiplied by its square."""
    weight: float = 1.0
    """The teacher's share of the loss. The rest is the usual loss on the targets."""
    quantize: Literal["nf4", "fp8"] | None = None
    """Pack the teacher's experts and linear layers into 4 or 8 bits as they load."""

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise ShoalError(f"--distill.temperature is {self.temperature}; use a number above 0.")
        if not 0 < self.weight <= 1:
            raise ShoalError(f"--distill.weight is {self.weight}; use a share above 0, up to 1.")


@dataclass(frozen=True)
class LanguageConfig(TrainConfig):
    seq_len: int = 256
    """The maximum length of a chat, and the sequence length of a sample of text, in tokens."""
    tokenizer: str | None = None
    """The tokenizer, as a hub name, file or folder. By default the model's or the token store's
    own, or else one that is trained on the data."""
    text_field: str = "text"
    """The field of a record that holds its text."""
    prompt_field: str | None = None
    """The field of a record that holds a user's message, if it has no usual name."""
    completion_field: str | None = None
    """The field that holds the answer to learn, beside --prompt-field."""
    chat_template: str | None = None
    """The chat template: a Jinja file, a model that has one, or none. By default the tokenizer's
    own."""
    drop_long: bool = field(default=False, kw_only=True)
    """Leave out a chat or pair that is over --seq-len. By default its end is cut off."""
    data_weights: tuple[float, ...] = ()
    """For each path in --data, its share of the samples. By default, its share of the tokens."""
    add_tokens: tuple[str, ...] = field(default=(), kw_only=True)
    """New special tokens, whose rows learn even if the rest of the embedding does not."""
    train: tuple[str, ...] = field(default=(), kw_only=True)
    """Freeze all but these parameters and any adapters. Give parts of names, with * for any text.
    """
    reward: tuple[str, ...] = field(default=(), kw_only=True)
    """Reward functions that score answers: for GRPO on prompts, or in evaluations."""
    teacher: str | None = field(default=None, kw_only=True)
    """Turns on distillation from this run or model, which must have the same vocabulary."""
    lora: LoraConfig = field(default_factory=LoraConfig)
    dpo: DPOConfig = field(default_factory=DPOConfig)
    grpo: GRPOConfig = field(default_factory=GRPOConfig, kw_only=True)
    distill: DistillConfig = field(default_factory=DistillConfig, kw_only=True)

    SECTIONS: ClassVar = {
        "Data": (
            *("seq_len", "text_field", "prompt_field", "completion_field", "chat_template"),
            *("drop_long", "data_weights", "tokenizer", "add_tokens"),
        ),
        "What learns, and from what": ("train", "reward", "teacher"),
    }
    FIXED: ClassVar[tuple[str, ...]] = ("tokenizer",)
    # A reward's file may move, and so may the teacher, which is compared by its weights.
    ADJUSTABLE: ClassVar = (*TrainConfig.ADJUSTABLE, "grpo.batch", "teacher", "reward")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(1, {"--seq-len": self.seq_len})
        if not all(token.strip() for token in self.add_tokens):
            raise ShoalError("--add-tokens has a blank token; check the command's quotes.")

    def help_notes(self) -> dict[str, str]:
        rates = (
            f"The default becomes {_ADAPTERS_LR:g} with LoRA. For DPO and GRPO it is "
            f"{_PAIRS_LR:g}, or {_PAIRS_ADAPTERS_LR:g} with LoRA."
        )
        return super().help_notes() | {"optim.lr": rates}

    @property
    def _is_partial(self) -> bool:
        """Whether the model is frozen, but for its adapters and what --train names."""
        return bool(self.lora.rank or self.train)

    @property
    def _prefers_text(self) -> bool:
        """Whether a record that is both text and a chat is read as text."""
        return True

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        adapts = given.get("lora.rank") is not None
        if self._names_pairs_or_prompts(given):
            rate = _PAIRS_ADAPTERS_LR if adapts else _PAIRS_LR
        else:
            rate = self._usual_rate(given, adapts)
        return replace(self, optim=replace(self.optim, lr=rate))

    def _names_pairs_or_prompts(self, given: Mapping[str, Any]) -> bool:
        """Return whether the first path of --data holds preference pairs, or prompts for GRPO."""
        if not (data := given.get("data")) or given.get("completion_field"):
            return False
        config = replace(self, text_field=str(given.get("text_field", self.text_field)))
        reading = Reading(config.text_field, config._prefers_text, None, given.get("encoding"))
        try:
            path = data_path(str(data[0] if isinstance(data, list | tuple) else data))
            first = split_files(path).get("train", [path])[:1]
            if given.get("reward") and has_only_prompts(first, reading.encoding):
                return True
            found = chat_files(first, reading)
        except ShoalError:  # The run reads the data again, and names the mistake then.
            return False
        return found is not None and found.pairs

    def _usual_rate(self, given: Mapping[str, Any], adapts: bool) -> float:
        """Return the default learning rate for text or chats."""
        return _ADAPTERS_LR if adapts else self.optim.lr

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
        config = replace(super().with_full_paths(), tokenizer=tokenizer, chat_template=template)
        teacher = self.teacher and path_or_hub_name(self.teacher)
        config = replace(config, reward=tuple(map(reward_path, self.reward)), teacher=teacher)
        return with_splits(config, bool(self.data_weights))
