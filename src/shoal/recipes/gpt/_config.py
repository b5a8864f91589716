"""The options of the gpt recipe."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

from shoal.errors import ShoalError, _one_of, _require_at_least
from shoal.moe._gates import GATES, GateName
from shoal.training._config import TrainConfig, path_or_hub_name


@dataclass(frozen=True)
class ModelConfig:
    """The model's shape. Options left as None follow from the others."""

    style: Literal["llama", "gpt2"] = "llama"
    """llama: rotary positions, RMSNorm, SwiGLU. gpt2: learned positions, LayerNorm, GELU."""
    hidden: int = 256
    layers: int = 4
    heads: int = 4
    kv_heads: int | None = None
    """Key-value heads, each shared by a group of query heads. By default, one for each."""
    experts: int = 8
    """Routed experts in each layer, over all processes; 0 makes the model dense."""
    top_k: int | None = None
    """Experts for each token. By default 1 for the switch gate, and otherwise 2."""
    expert_hidden: int | None = None
    """The width of an expert, by default twice --model.hidden; or of a dense MLP, four times."""
    shared_experts: int = 0
    """Further experts that every token goes through."""
    gate: GateName = "naive"
    """naive and sigmoid drop no tokens; switch and gshard have a capacity."""
    normalize: bool | None = None
    """Whether a token's expert weights sum to 1. By default yes, but for switch and top-1."""
    capacity_factor: float | None = None
    """An expert's limit, as a multiple of its even share of a sequence; 0 for none."""
    balance_loss: float | None = None
    """The balance loss's coefficient. By default 0.01, or 0.0001 for sigmoid."""
    z_loss: float = 0.0
    """The router z-loss's coefficient."""
    bias_rate: float = 1e-3
    """How far the sigmoid gate's balancing bias moves in a step."""
    tie_embeddings: bool | None = None
    """Whether the head is the embedding. By default, only in the gpt2 style."""
    rope_base: float = 10000.0
    norm_eps: float = 1e-5
    init_std: float = 0.02

    def __post_init__(self) -> None:
        sizes = ("hidden", "layers", "heads", "kv_heads", "top_k", "expert_hidden", "rope_base")
        rest = ("experts", "shared_experts", "capacity_factor", "balance_loss", "z_loss")
        for minimum, names in ((1, sizes), (0, (*rest, "bias_rate", "norm_eps", "init_std"))):
            values = {f"--model.{name.replace('_', '-')}": getattr(self, name) for name in names}
            _require_at_least(minimum, values)

    def settled(self) -> "ModelConfig":
        """With every option filled in, and checked against the others."""
        gate = GATES[self.gate]
        top_k = self.top_k or min(gate.top_k, self.experts or 1)
        defaults = {
            "kv_heads": self.heads,
            "top_k": top_k,
            "expert_hidden": self.hidden * (2 if self.experts else 4),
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
        if self.hidden % (self.heads * unit):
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


@dataclass(frozen=True)
class GPTConfig(TrainConfig):
    """Pretrain a GPT, by default a Mixture of Experts, on text or token stores."""

    seq_len: int = 256
    """Tokens in a sample."""
    tokenizer: str | None = None
    """A hub name, file or folder. By default a token store's own, or one trained on the data."""
    vocab_size: int | None = None
    """Rows in the embedding. By default the tokenizer's size, which is 4096 if it is trained."""
    text_field: str = "text"
    """The field of a JSON Lines record that holds its text."""
    model: ModelConfig = field(default_factory=ModelConfig)

    INHERITED: ClassVar = ("model", "seq_len", "tokenizer", "vocab_size", "text_field")
    FIXED: ClassVar = ("model", "seq_len", "tokenizer", "vocab_size")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(1, {"--seq-len": self.seq_len, "--vocab-size": self.vocab_size})

    def with_full_paths(self) -> Self:
        tokenizer = self.tokenizer and path_or_hub_name(self.tokenizer)
        return replace(super().with_full_paths(), tokenizer=tokenizer)
