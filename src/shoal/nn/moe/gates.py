"""The rules by which a token picks its experts.

Shapes: B sequences, S tokens in each, E experts, K choices per token.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.errors import ShoalError

GateName = Literal["naive", "switch", "gshard", "sigmoid"]


@dataclass(frozen=True)
class Gate:
    """What sets a gate apart, and the defaults that go with it."""

    top_k: int = 2
    capacity_factor: float = 0.0
    balance_loss: float = 0.01
    normalize: bool = True
    jitter: float = 0.0
    """The router's input is multiplied by noise from 1 - jitter to 1 + jitter."""
    skips_at_random: bool = False
    """A later choice is kept with probability K times its weight, and only first choices count
    towards the balance loss."""
    biased_sigmoid: bool = False
    """Experts score independently, and a bias that follows the load steers the choice."""

    def normalizes(self, top_k: int) -> bool:
        return self.normalize and top_k > 1


GATES: dict[str, Gate] = {
    "naive": Gate(),
    "switch": Gate(top_k=1, capacity_factor=1.25, normalize=False, jitter=0.01),
    "gshard": Gate(capacity_factor=1.25, skips_at_random=True),
    "sigmoid": Gate(balance_loss=1e-4, biased_sigmoid=True),
}


def count_choices(choices: Tensor, experts: int) -> Tensor:
    """Count (B, E) how often each expert is in each sequence's choices (B, S, K); -1 is none."""
    places = choices.flatten(1) + 1
    counts = choices.new_zeros(len(choices), experts + 1)
    return counts.scatter_add_(1, places, torch.ones_like(places))[:, 1:]


def over_capacity(choices: Tensor, experts: int, capacity: int) -> Tensor:
    """Return (B, S, K) mask of the choices that find their expert full.

    Each sequence fills its own slots in token order, so no token affects an earlier one.
    """
    places = choices + 1
    visits = torch.zeros(*choices.shape[:2], experts + 1, dtype=torch.int32, device=choices.device)
    arrival = visits.scatter_(2, places, 1).cumsum(1, dtype=torch.int32).gather(2, places)
    return (arrival > capacity) & (choices >= 0)


def within_groups(scores: Tensor, groups: int, chosen: int, best: int) -> Tensor:
    """Scores (B, S, E), at -inf outside the `chosen` groups whose `best` scores sum the highest."""
    grouped = scores.unflatten(2, (groups, scores.shape[2] // groups))
    ranking = grouped.topk(min(best, grouped.shape[3])).values.sum(3)
    allowed = torch.zeros_like(ranking, dtype=torch.bool)
    allowed = allowed.scatter(2, ranking.topk(chosen).indices, True)
    return grouped.masked_fill(~allowed[..., None], -torch.inf).flatten(2)


def require_groups(experts: int, top_k: int, groups: int, chosen: int, names: str) -> None:
    if experts % groups or chosen > groups or chosen * (experts // groups) < top_k:
        raise ShoalError(
            f"{names} choose {chosen} of {groups} groups; use groups that divide the {experts} "
            f"experts, and enough of them to hold a token's {top_k}."
        )


def _lengths(x: Tensor, real: Tensor | None) -> Tensor | int:
    """Return the lengths in x (B, S, ...), whose tokens `real` (B, S) marks if some are padding."""
    return max(1, x.shape[1]) if real is None else real.sum(1).clamp(min=1).to(x.dtype)


def balance_losses(shares: Tensor, choices: Tensor, real: Tensor | None = None) -> Tensor:
    """Return (B,) values of E * sum(fraction of choices * mean share), which is 1 if even."""
    experts, top_k, seq = shares.shape[2], choices.shape[2], _lengths(shares, real)
    agreement = (count_choices(choices, experts) * shares.sum(1)).sum(1)
    return agreement * (experts / (seq * seq * top_k))


def z_losses(logits: Tensor, real: Tensor | None = None) -> Tensor:
    """Return (B,) means of the squared log of the softmax's denominator."""
    squares = logits.logsumexp(2).square()
    return (squares if real is None else squares * real).sum(1) / _lengths(logits, real)


def normalized(scores: Tensor) -> Tensor:
    return F.normalize(scores, p=1, dim=-1, eps=torch.finfo(scores.dtype).tiny)
