"""A pre-norm GPT, as single-device code.

Shapes: B batch, S positions, H hidden, V vocabulary.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from shoal.generation import DecodingStep
from shoal.nn import (
    MLP,
    Criterion,
    Head,
    PackedBatch,
    Readout,
    RMSNorm,
    Routing,
    TokenDropout,
    TokenHead,
)
from shoal.nn.attention import Angles, CausalAttention, rotary_angles
from shoal.nn.moe import MoE, Router
from shoal.ops import IGNORED
from shoal.parallel import mesh_of
from shoal.recipes.gpt.config import ModelConfig
from shoal.recipes.gpt.multi_token import MTPModule, MultiTokenPrediction, shifted

NewRouter = Callable[[], Router | None]


def _norm(config: ModelConfig) -> nn.Module:
    return (RMSNorm if config.style == "llama" else nn.LayerNorm)(config.hidden, config.norm_eps)


def _feed_forward(config: ModelConfig, layer: int, seq_len: int, router: NewRouter) -> nn.Module:
    assert config.expert_hidden is not None
    if not config.experts or layer < config.dense_layers:
        width = config.dense_hidden or config.expert_hidden
        return MLP(config.hidden, width, gated=config.style == "llama")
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
        groups=config.groups,
        top_groups=config.top_groups,
        routed_scale=config.routed_scale,
        router=router(),
    )


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, seq_len: int, router: NewRouter) -> None:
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
        self.mlp = _feed_forward(config, layer, seq_len, router)
        self.attention_drop, self.mlp_drop = (TokenDropout(config.dropout) for _ in range(2))

    def forward(
        self,
        x: Tensor,
        angles: Angles | None,
        cache: DecodingStep | None,
        packed: PackedBatch | None = None,
    ) -> Tensor:
        attended = self.attention(self.attention_norm(x), angles, cache, packed)
        x = x + self.attention_drop(attended, packed)
        normed = self.mlp_norm(x)
        out = self.mlp(normed, packed) if isinstance(self.mlp, MoE) else self.mlp(normed)
        return x + self.mlp_drop(out, packed)


class GPT(nn.Module):
    _splits_sequences = True
    criterion: Criterion | None = None

    def __init__(
        self, config: ModelConfig, vocab_size: int, seq_len: int, router: NewRouter = lambda: None
    ) -> None:
        super().__init__()
        self.config, self.context = config.settled(), config.context or seq_len
        self.embedding = nn.Embedding(vocab_size, config.hidden)
        self.positions = (
            nn.Embedding(self.context, config.hidden) if config.style == "gpt2" else None
        )
        self.blocks = nn.ModuleList(
            Block(self.config, layer, seq_len, router) for layer in range(config.layers)
        )
        self.norm = _norm(config)
        self.head = TokenHead(config.hidden, vocab_size, bias=False)
        if self.config.tie_embeddings:
            self.head.weight = self.embedding.weight
        depths = [
            MTPModule(config.hidden, partial(_norm, config), Block(self.config, n, seq_len, router))
            for n in range(config.layers, config.layers + config.mtp_depth)
        ]
        self.ahead = MultiTokenPrediction(depths, config.mtp_weight) if depths else None

    def _angles(self, positions: Tensor, dtype: torch.dtype) -> Angles | None:
        if self.positions is not None:
            return None
        config = self.config
        yarn = (config.yarn, config.yarn_context or 0) if config.yarn else None
        return rotary_angles(
            positions, config.head_width, config.rope_base, dtype, config.rope_scaling, yarn
        )

    def features(
        self,
        tokens: Tensor,
        step: DecodingStep | None = None,
        packed: PackedBatch | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        """Return (B, S, H) for tokens (B, S), which may be a step of generation, or packed."""
        given, more = step or packed, {"routing": routing} if routing else {}
        positions = (
            given.positions[0] if given else torch.arange(tokens.shape[1], device=tokens.device)
        )
        x = self.embedding(tokens)
        angles = self._angles(positions, x.dtype)
        if self.positions is not None:
            x = x + self.positions(positions)
        for block in self.blocks:
            x = block(x, angles, step, packed, **more)
        return self.norm(x)

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, lengths: Tensor | None = None, *,
        step: DecodingStep | None = None, routing: Routing | None = None,
        readout: Readout | None = None, routes: Mapping[int, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        """Return logits (B, S, V); or, given targets (B, S), only their summed loss.

        Samples with `lengths` (B,) are packed. Pairs (B, 2, S) get a loss for each sample.
        A `step` of generation gets the logits of its last tokens. A `readout` gives each target a
        value in place of the loss, and `routes` are the experts that each block is to choose.
        """
        if step is not None:
            return self.head(self.features(tokens, step, None, routing)[:, step.last])[0]
        self.head.sums, mesh = tokens.dim() == 2, mesh_of(self)
        is_whole = lengths is None and (mesh is None or mesh.group("cp").size == 1)
        uses_mtp = self.ahead is not None and self.training
        if targets is None or (is_whole and not (self.criterion or uses_mtp or readout)):
            return self.head(self.features(tokens), targets)
        # A router's noise and capacity are each sample's own, so samples share no tokens.
        pack = partial(PackedBatch.of, lengths=lengths, packs=lengths is not None, shares=False)
        packed = pack(tokens, targets).over(mesh)
        x = self.features(packed.tokens, None, packed, Routing(routes, packed) if routes else None)
        head = Head(self.head, self.criterion)
        if readout is not None:
            return packed.per_target(partial(readout, head), x, tokens.shape[-1])
        if self.ahead is not None and uses_mtp:
            later = []
            for places in range(1, self.config.mtp_depth + 1):
                moved = pack(shifted(tokens, places, 0), shifted(targets, places, IGNORED))
                later.append(moved._replace(real=shifted(moved.real, places, 0)).over(mesh))
            angles = self._angles(packed.positions[0], x.dtype)
            x = self.ahead(x, later, angles, self.embedding, partial(head.losses, False))
        return packed.loss(partial(head.losses, tokens.dim() == 2), x)
