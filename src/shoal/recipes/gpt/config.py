"""The options of the gpt recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from shoal.errors import ShoalError, _one_of, _require_at_least
from shoal.nn.moe import GATES, GateName, require_groups
from shoal.recipes.gpt.presets import (
    PRESETS,
    QUICK_INIT_STD,
    QUICK_OPTIM,
    QUICK_SCHEDULE,
    suits_quick_settings,
)
from shoal.recipes.language import LanguageConfig


@dataclass(frozen=True)
class ModelConfig:
    """The model."""

    style: Literal["llama", "gpt2"] = "llama"
    """llama has rotary positions, RMSNorm and SwiGLU. gpt2 has learned positions, LayerNorm and
    GELU."""
    hidden: int = 256
    """The hidden size."""
    layers: int = 4
    """The number of transformer blocks."""
    heads: int = 4
    """The number of attention heads."""
    kv_heads: int | None = None
    """The key-value heads of grouped-query attention (GQA). By default, one for each head."""
    head_size: int | None = None
    """The size of a head. By default --model.hidden over --model.heads."""
    qk_norm: bool = False
    """An RMSNorm on each head's queries and keys, as in Qwen3."""
    positions: int | None = None
    """The longest context that the model takes. By default --seq-len."""
    experts: int = 8
    """The routed experts in each layer, over all processes; 0 makes the model dense."""
    top_k: int | None = None
    """The experts that each token goes through. By default 1 for the switch gate, and otherwise 2.
    """
    expert_hidden: int | None = None
    """The width of an expert, by default twice --model.hidden; or of a dense MLP, four times."""
    shared_experts: int = 0
    """Further experts that every token goes through."""
    gate: GateName = "naive"
    """The router. naive and sigmoid drop no tokens; switch and gshard have a capacity."""
    normalize: bool | None = None
    """Whether a token's expert weights sum to 1. By default yes, but for switch and top-1."""
    capacity_factor: float | None = None
    """An expert's limit, as a multiple of its even share of a sequence; 0 for none. The default
    follows --model.gate."""
    balance_loss: float | None = None
    """The coefficient of the auxiliary load-balancing loss. By default 0.01, or 0.0001 for sigmoid.
    """
    z_loss: float = 0.0
    """The router z-loss's coefficient."""
    bias_rate: float = 1e-3
    """How far the sigmoid gate's balancing bias moves in a step."""
    tie_embeddings: bool | None = None
    """Whether the head is the embedding. By default, only in the gpt2 style."""
    rope_base: float = 10000.0
    """The base (theta) of the rotary positions."""
    rope_scaling: tuple[float, ...] = ()
    """Llama 3.1's factor, low and high frequency factors, and original context."""
    norm_eps: float = 1e-5
    """The epsilon of the norms."""
    init_std: float = 0.02
    """The standard deviation of the initial weights."""
    embedding_std: float | None = None
    """That of the embedding. By default 1, which learns faster; or --model.init-std if the head is
    the embedding."""
    sliding_window: int | None = None
    """How many tokens each one attends to, itself included. By default all earlier ones."""
    yarn: float | None = None
    """Stretch the rotary positions by YaRN, to this multiple of --model.yarn-context."""
    yarn_context: int | None = None
    """The context before YaRN stretches it. By default that of --init-from's model."""
    dense_layers: int = 0
    """How many of the first layers have an MLP in place of experts."""
    dense_hidden: int | None = None
    """The width of those MLPs. By default four times --model.hidden."""
    groups: int = 1
    """Equal groups of experts, of which a token may use only its best --model.top-groups."""
    top_groups: int = 1
    """How many of those groups a token may use."""
    routed_scale: float = 1.0
    """Multiplies the routed experts' weights."""
    dropout: float = 0.0
    """The share of attention's and the feed-forward's outputs that training drops."""
    mtp_depth: int = 0
    """Multi-token prediction: training adds this many blocks, each for one token further on."""
    mtp_weight: float = 0.3
    """The coefficient of those blocks' mean loss."""

    def __post_init__(self) -> None:
        sizes = (
            "hidden",
            "layers",
            "heads",
            "kv_heads",
            "top_k",
            "expert_hidden",
            "rope_base",
            "head_size",
            "positions",
            *("sliding_window", "yarn", "yarn_context", "dense_hidden", "groups", "top_groups"),
        )
        rest: tuple[str, ...] = (
            "experts",
            "shared_experts",
            "capacity_factor",
            "balance_loss",
            "z_loss",
        )
        rest += ("dense_layers", "routed_scale", "mtp_depth", "mtp_weight")
        for minimum, names in (
            (1, sizes),
            (0, (*rest, "bias_rate", "norm_eps", "init_std", "embedding_std")),
        ):
            values = {f"--model.{name.replace('_', '-')}": getattr(self, name) for name in names}
            _require_at_least(minimum, values)
        if not 0 <= self.dropout < 1:
            raise ShoalError(f"--model.dropout is {self.dropout}; use a share from 0 to below 1.")
        scaling = self.rope_scaling
        if scaling and not (len(scaling) == 4 and min(scaling) > 0 and scaling[1] < scaling[2]):
            raise ShoalError("--model.rope-scaling takes four numbers; write it like 8 1 4 8192.")

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden // self.heads

    @property
    def context(self) -> int | None:
        """The longest sequence that the model takes, if that is given."""
        stretched = int((self.yarn or 0) * (self.yarn_context or 0))
        return max(self.positions or 0, stretched) or None

    def settled(self) -> "ModelConfig":
        """Return the config with every option filled in, and checked against the others."""
        gate = GATES[self.gate]
        top_k = self.top_k or min(gate.top_k, self.experts or 1)
        defaults = {
            "kv_heads": self.heads,
            "top_k": top_k,
            "expert_hidden": self.hidden * (2 if self.experts else 4),
            "dense_hidden": 4 * self.hidden if self.dense_layers else None,
            "normalize": gate.normalizes(top_k),
            "capacity_factor": gate.capacity_factor,
            "balance_loss": gate.balance_loss,
            "tie_embeddings": self.style == "gpt2",
        }
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        model = replace(self, **unset)  # type: ignore[arg-type]
        model._check()
        return model

    def _check(self) -> None:
        assert self.kv_heads and self.top_k
        # Rotary positions turn a head's elements in pairs.
        unit = 2 if self.style == "llama" else 1
        llamas = self.head_size, self.qk_norm, self.rope_scaling, self.yarn
        if self.style == "gpt2" and any(llamas):
            raise ShoalError(
                "--model.head-size, --model.qk-norm, --model.rope-scaling and --model.yarn are for "
                "the llama style; leave them out."
            )
        if bool(self.yarn) != bool(self.yarn_context):
            raise ShoalError(
                "--model.yarn stretches the context that --model.yarn-context names; give both."
            )
        if self.yarn and (self.rope_scaling or self.rope_base == 1):
            raise ShoalError(
                "--model.yarn needs plain rotary positions; give --model.rope-scaling no numbers, "
                "and a --model.rope-base above 1."
            )
        if self.head_size and self.head_size % unit:
            raise ShoalError(f"--model.head-size is {self.head_size}; use an even number.")
        if not self.head_size and self.hidden % (self.heads * unit):
            raise ShoalError(
                f"--model.hidden {self.hidden} does not split into --model.heads {self.heads}"
                f"{' of even size' * (unit == 2)}; use a multiple of {self.heads * unit}."
            )
        if self.heads % self.kv_heads:
            sizes = [size for size in range(1, self.heads + 1) if self.heads % size == 0]
            raise ShoalError(
                f"--model.kv-heads {self.kv_heads} cannot share out {self.heads} heads; use "
                f"{_one_of(sizes)}."
            )
        if self.top_k > self.experts > 0:
            raise ShoalError(
                f"--model.top-k {self.top_k} is more than --model.experts {self.experts}; lower it."
            )
        if self.shared_experts and not self.experts:
            raise ShoalError("--model.shared-experts needs routed ones too; set --model.experts.")
        if self.dense_layers >= self.layers or (self.dense_hidden and not self.dense_layers):
            raise ShoalError(
                "--model.dense-layers takes fewer than --model.layers, and --model.dense-hidden is "
                "their width; for a dense model, use --model.experts 0."
            )
        if self.experts:
            names = "--model.groups and --model.top-groups"
            require_groups(self.experts, self.top_k, self.groups, self.top_groups, names)
        elif self.dense_layers or self.groups > 1 or self.routed_scale != 1:
            raise ShoalError(
                "--model.dense-layers, --model.groups and --model.routed-scale are for a model "
                "with experts; set --model.experts."
            )


# What leaves a trained model's outputs as they are, and what a dense one has yet to settle.
_OF_TRAINING = (
    "capacity_factor",
    "balance_loss",
    "z_loss",
    "bias_rate",
    "init_std",
    "embedding_std",
    "dropout",
    "mtp_depth",
    "mtp_weight",
)
_OF_ROUTING = ("experts", "top_k", "shared_experts", "gate", "groups", "top_groups")
# What has no weights, so that a trained model may go on with a longer context.
_OF_CONTEXT = ("sliding_window", "yarn", "yarn_context", "rope_base", "rope_scaling")


@dataclass(frozen=True)
class GPTConfig(LanguageConfig):
    """Pretrain a GPT, by default a Mixture of Experts (MoE), on text or token stores; or tune it.

    For example:

      shoal train gpt --preset tiny --data corpus.txt --steps 200 --layout ep=2
    """

    vocab_size: int | None = None
    """The vocabulary size. By default the tokenizer's, which is 4096 if it is trained on the data.
    """
    model: ModelConfig = field(default_factory=ModelConfig)

    COMMON: ClassVar = (
        *("data", "out", "preset", "steps", "batch", "optim.lr", "seq_len", "model.experts"),
        *("micro_batch", "layout"),
    )
    SECTIONS: ClassVar = {"Data": ("vocab_size",)}
    PRESETS: ClassVar = PRESETS
    INHERITED: ClassVar = ("model", "seq_len", "tokenizer", "vocab_size", "text_field")
    FIXED: ClassVar = (
        *("tokenizer", "vocab_size"),
        *(f"model.{name}" for name in vars(ModelConfig()) if name not in _OF_TRAINING),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(1, {"--vocab-size": self.vocab_size})

    def settled_for_help(self) -> Self:
        model = replace(self.model.settled(), head_size=self.model.head_width)
        return replace(super().settled_for_help(), model=model)

    def _as_source(self) -> Self:
        model = replace(self.model, mtp_depth=0)
        if model.style == "gpt2":
            model = replace(model, positions=model.positions or self.seq_len)
        if not model.yarn:
            model = replace(model, yarn_context=model.positions or self.seq_len)
        if not model.experts:
            # Copies of one MLP give its output only if their weights sum to 1.
            model = replace(
                model, top_k=None, normalize=True, capacity_factor=None, balance_loss=None
            )
        return replace(self, model=model)

    def _suited_to(self, given: Mapping[str, Any]) -> Self:
        config = super()._suited_to(given)
        if suits_quick_settings(given):
            model = replace(config.model, init_std=QUICK_INIT_STD)
            optim = QUICK_OPTIM | ({} if "optim.schedule" in given else QUICK_SCHEDULE)
            config = replace(config, model=model, optim=replace(config.optim, **optim))
        if not given.get("model.yarn", self.model.yarn):
            return replace(config, model=replace(config.model, yarn_context=None))
        return config

    def _fixed(self) -> set[str]:
        free = [*_OF_CONTEXT, *_OF_ROUTING * (not self.model.experts)]
        free += ["positions"] * (self.model.style == "llama")
        return super()._fixed() - {f"model.{name}" for name in free}
