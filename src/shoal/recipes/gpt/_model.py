"""A pre-norm GPT, as single-device code.

Shapes: B batch, S positions, H hidden, V vocabulary.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shoal.nn import MLP, RMSNorm, Segments, TokenHead
from shoal.nn.attention import Angles, CausalAttention, KeyValueCache, rotary_angles
from shoal.nn.moe import MoE
from shoal.parallel import mesh_of
from shoal.recipes.gpt._config import ModelConfig


def _norm(config: ModelConfig) -> nn.Module:
    return (RMSNorm if config.style == "llama" else nn.LayerNorm)(config.hidden, config.norm_eps)


def _feed_forward(config: ModelConfig, seq_len: int) -> nn.Module:
    assert config.expert_hidden is not None
    if not config.experts:
        return MLP(config.hidden, config.expert_hidden, gated=config.style == "llama")
    return MoE(
        config.hidden,
        config.expert_hidden,
        config.experts,
        config.top_k,
        gate=config.gate,
        activation="swiglu" if config.style == "llama" else "gelu",
        shared_experts=config.shared_experts,
        normalize=config.normalize,
        capacity_factor=config.capacity_factor,
        seq_len=seq_len,
        balance_loss=config.balance_loss,
        z_loss=config.z_loss,
        bias_rate=config.bias_rate,
    )


class Block(nn.Module):
    def __init__(self, config: ModelConfig, seq_len: int) -> None:
        super().__init__()
        self.attention_norm = _norm(config)
        self.attention = CausalAttention(
            config.hidden,
            config.heads,
            config.kv_heads or config.heads,
            config.head_width,
            bias=config.style == "gpt2",
            norm_eps=config.norm_eps if config.qk_norm else None,
            window=config.sliding_window,
        )
        self.mlp_norm = _norm(config)
        self.mlp = _feed_forward(config, seq_len)

    def forward(
        self,
        x: Tensor,
        angles: Angles | None,
        cache: KeyValueCache | None,
        segments: Segments | None = None,
    ) -> Tensor:
        x = x + self.attention(self.attention_norm(x), angles, cache, segments)
        if isinstance(self.mlp, MoE):
            return x + self.mlp(self.mlp_norm(x), segments)
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    _splits_sequences = True

    def __init__(self, config: ModelConfig, vocab_size: int, seq_len: int) -> None:
        super().__init__()
        self.config, self.context = config.settled(), config.context or seq_len
        self.embedding = nn.Embedding(vocab_size, config.hidden)
        self.positions = (
            nn.Embedding(self.context, config.hidden) if config.style == "gpt2" else None
        )
        self.blocks = nn.ModuleList(Block(self.config, seq_len) for _ in range(config.layers))
        self.norm = _norm(config)
        self.head = TokenHead(config.hidden, vocab_size, bias=False)
        if self.config.tie_embeddings:
            self.head.weight = self.embedding.weight

    def features(
        self,
        tokens: Tensor,
        caches: Sequence[KeyValueCache] | None = None,
        segments: Segments | None = None,
    ) -> Tensor:
        """(B, S, H) for tokens (B, S), which follow those in `caches` or are packed samples."""
        config, past = self.config, caches[0].length if caches else 0
        positions = torch.arange(past, past + tokens.shape[1], device=tokens.device)
        positions = segments.positions[0] if segments else positions
        x, angles = self.embedding(tokens), None
        if self.positions is None:
            yarn = (config.yarn, config.yarn_context or 0) if config.yarn else None
            angles = rotary_angles(
                positions, config.head_width, config.rope_base, x.dtype, config.rope_scaling, yarn
            )
        else:
            x = x + self.positions(positions)
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, caches[layer] if caches else None, segments)
        return self.norm(x)

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """Logits (B, S, V); or, given targets (B, S), their summed loss without the logits.

        Samples with `lengths` (B,) are packed. Pairs (B, 2, S) get a loss for each sample.
        """
        self.head.sums, mesh = tokens.dim() == 2, mesh_of(self)
        if targets is None or (lengths is None and (mesh is None or mesh.group("cp").size == 1)):
            return self.head(self.features(tokens), targets)
        # A router's noise and capacity are each sample's own, so samples share no tokens.
        segments = Segments.of(tokens, targets, lengths, lengths is not None, False).over(mesh)
        return segments.loss(self.head, self.features(segments.tokens, None, segments))
