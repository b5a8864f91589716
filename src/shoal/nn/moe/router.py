"""Scores the experts for each token and applies the gate.

Shapes: B sequences, S tokens in each, H hidden, E experts, K choices per token.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.devices import without_autocast
from shoal.distributed import Group, Mesh, all_reduce
from shoal.errors import ShoalError
from shoal.nn.moe import gates
from shoal.nn.moe.after_step import call_after_step
from shoal.nn.packed_batch import PackedBatch
from shoal.parallel import AuxiliaryLoss, MeshAware, counted_once, recomputing
from shoal.random import DrawsByName, uniform


class Router(nn.Module, ABC):
    """Takes the gate's place in `shoal.MoE(..., router=)`. It may have parameters of its own.

    Shapes: B sequences, S tokens in each, H hidden, E experts, K choices per token.
    """

    def scores(self, x: Tensor, weight: Tensor) -> Tensor:
        """Score tokens (..., H) as (..., E), each by itself. `weight` (E, H) is the layer's."""
        return F.linear(x, weight)

    @abstractmethod
    def choose(self, scores: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the experts (B, S, K), their weights (B, S, K), and the balance losses (B,).

        `scores` (B, S, E) are of whole sequences, which are padding where `real` (B, S) is false.
        An expert of -1 is none. No sequence may affect another, or the layout would matter.
        """


@dataclass(frozen=True)
class Routing:
    """A gate with every option settled. `shoal.MoE` documents them."""

    gate: gates.Gate
    top_k: int
    normalize: bool
    capacity_factor: float
    seq_len: int | None
    balance_loss: float
    z_loss: float
    bias_rate: float
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def capacity(self, seq: int, experts: int) -> int | None:
        if not self.capacity_factor:
            return None
        slots = self.capacity_factor * (self.seq_len or seq) * self.top_k / experts
        # Rounded first, so that a product such as 1.1 * 50 does not gain a slot.
        return math.ceil(round(slots, 9))


def _plus(counts: Tensor, earlier: Tensor) -> Tensor:
    return counts + earlier.to(counts.device)


class LayerRouter(MeshAware, AuxiliaryLoss, DrawsByName):
    bias: Tensor | None

    def __init__(self, hidden: int, experts: int, routing: Routing, own: Router | None) -> None:
        super().__init__()
        self.own = own
        self.routing, self.experts = routing, experts
        self.weight = nn.Parameter(torch.empty(experts, hidden))
        self.register_buffer("bias", torch.empty(experts) if routing.gate.biased_sigmoid else None)
        self.data_group = Group((0,), 0)
        # Never None, and on the layer's device from the start, or a graph would be compiled twice.
        self._tally = torch.zeros(experts + 1, dtype=torch.int64, device="cpu")
        self._step_counts = torch.zeros(experts, dtype=torch.int64, device="cpu")
        self.reset_parameters()
        self._follow_optimizer()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _join(self, mesh: Mesh) -> None:
        self.data_group = mesh._data
        self._tally = self._tally.to(mesh.device)
        self._step_counts = self._step_counts.to(mesh.device)

    def _skip_step(self) -> None:
        self._step_counts = torch.zeros_like(self._step_counts)

    def forward(self, x: Tensor, packed: PackedBatch | None = None) -> tuple[Tensor, Tensor]:
        """Route x (B, S, H): return the experts (B, S, K), or -1 for none, and their weights.

        With `packed`, x holds its tokens. Balance, capacity and noise are each sample's own.
        """
        gate = self.routing.gate
        # Rounding in half precision would change which experts win.
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.training and gate.jitter:
            x = x * (1 + gate.jitter * (2 * self._draw(x, packed).to(x.dtype) - 1))
        with without_autocast(x.device):
            logits = (F.linear if self.own is None else self.own.scores)(x, self.weight.to(x.dtype))
        if packed is None:
            return self._choose(logits, None)
        choices, weights = self._choose(packed.unpack(logits), packed.real)
        return packed.pack(choices), packed.pack(weights)

    def _by_the_gate(self, logits: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        routing, gate = self.routing, self.routing.gate
        if self.bias is None:
            scores = shares = logits.softmax(2)
            ranking = scores.detach()
        else:
            scores = logits.sigmoid()
            shares = gates.normalized(scores)
            ranking = scores.detach() + self.bias
        if routing.top_groups < routing.groups:
            best = 1 if self.bias is None else 2  # As in DeepSeek-V2 and V3.
            ranking = gates.within_groups(ranking, routing.groups, routing.top_groups, best)
        choices = ranking.topk(routing.top_k).indices
        weights = scores.gather(2, choices)
        if routing.normalize:
            weights = gates.normalized(weights)
        if real is not None:
            choices, shares = choices.where(real[..., None], -1), shares * real[..., None]

        losses = logits.new_zeros(len(logits))
        if routing.balance_loss:
            counted = choices[..., :1] if gate.skips_at_random else choices
            losses = losses + routing.balance_loss * gates.balance_losses(shares, counted, real)
        return choices, weights, losses

    def _by_own(self, own: Router, scores: Tensor, real: Tensor | None) -> tuple[Tensor, ...]:
        real = torch.ones_like(scores[..., 0], dtype=torch.bool) if real is None else real
        with without_autocast(scores.device):
            choices, weights, losses = own.choose(scores, real)
        shape = *real.shape, self.routing.top_k
        if (choices.shape, weights.shape, losses.shape) != (shape, shape, shape[:1]):
            given = ", ".join(str(tuple(x.shape)) for x in (choices, weights, losses))
            raise ShoalError(
                f"{type(own).__name__}.choose gave shapes {given}; give experts and weights of "
                f"shape {shape}, where the last is top_k, and losses of shape {shape[:1]}."
            )
        return choices.where(real[..., None], -1), weights, losses.where(real.any(1), 0)

    def _choose(self, logits: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        """Choose by logits (B, S, E) of whole sequences, with padding where `real` is false."""
        routing, gate, experts, own = self.routing, self.routing.gate, self.experts, self.own
        choose = self._by_the_gate if own is None else partial(self._by_own, own)
        choices, weights, losses = choose(logits, real)
        weights = weights if routing.scale == 1 else weights * routing.scale
        if routing.z_loss:
            losses = losses + routing.z_loss * gates.z_losses(logits, real)
        if torch.compiler.is_compiling() or not recomputing():
            self._loss = losses.sum() / max(1, len(logits))
        if not self.training:
            return choices, weights

        if gate.skips_at_random:
            kept = self._draw(weights) < routing.top_k * gates.normalized(weights.detach())
            kept[..., 0] = True
            choices = torch.where(kept, choices, -1)
        capacity = routing.capacity(logits.shape[1], experts)
        dropped = None if capacity is None else gates.over_capacity(choices, experts, capacity)
        self._count(choices, dropped)
        return (choices if dropped is None else choices.masked_fill(dropped, -1)), weights

    def _draw(self, like: Tensor, packed: PackedBatch | None = None) -> Tensor:
        samples, width = len(like if packed is None else packed.real), like.shape[2]
        keys = self.sample_keys(samples, like.device, self.data_group.rank * samples)
        if packed is None:
            return uniform(keys, like.shape[1:])
        starts = packed.positions.flatten() * width
        return uniform(keys[packed.samples().flatten()], [width], starts).view(like.shape)

    def take_tally(self) -> Tensor:
        """Return this rank's (E + 1,) choices by expert, then dropped ones, since the last call."""
        tally = self._tally.to(self.weight.device)
        self._tally = torch.zeros_like(tally)
        return tally

    def _count(self, choices: Tensor, dropped: Tensor | None) -> None:
        counts = gates.count_choices(choices, self.experts).sum(0)
        lost = counts.new_zeros(1) if dropped is None else dropped.sum()[None]
        counts = counted_once(torch.cat([counts, lost]))
        self._tally = _plus(counts, self._tally)
        if self.bias is not None:
            self._step_counts = _plus(counts[:-1], self._step_counts)

    def _follow_optimizer(self) -> None:
        if self.bias is not None:
            call_after_step(self._move_bias)

    def _move_bias(self) -> None:
        """Favour the experts that got less than their share of all ranks' tokens in this step."""
        assert self.bias is not None
        if not len(self.bias):  # It is on another stage.
            return
        counts = _plus(torch.zeros_like(self.bias, dtype=torch.int64), self._step_counts)
        all_reduce(counts, group=self.data_group, check=False)
        shortfall = counts.sum() - counts * len(counts)
        self.bias.add_(shortfall.sign().to(self.bias.dtype), alpha=self.routing.bias_rate)
        self._skip_step()

    def _auxiliary_loss(self) -> Tensor | None:
        weighted = self.routing.balance_loss or self.routing.z_loss
        learning = self.training and torch.is_grad_enabled() and self.weight.requires_grad
        if weighted and learning and self._loss is not None and not self._loss.requires_grad:
            raise ShoalError(
                "the balance loss cannot reach the router, because its latest forward pass kept "
                "no gradients; with torch.utils.checkpoint, pass use_reentrant=False."
            )
        return self._loss

    def __getstate__(self) -> dict[str, Any]:
        # The loss belongs to a graph, which cannot be copied.
        return {**super().__getstate__(), "_loss": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_optimizer()
