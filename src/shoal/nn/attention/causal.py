"""Causal self-attention with grouped queries and rotary positions.

Shapes: B batch, S new positions, H hidden, N key-value heads, D head size.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shoal.distributed import Group, Layout, Mesh
from shoal.errors import ShoalError, _one_of
from shoal.nn.basic import Linear, RMSNorm
from shoal.nn.packed_batch import PackedBatch
from shoal.ops import attention, pairs_seen, rms_norm, rotate
from shoal.parallel import MeshAware, copy_to_tp

YARN_TURNS = 32, 1


def require_whole_heads(heads: int, layout: Layout) -> None:
    if heads % layout.tp:
        sizes = [size for size in range(1, heads + 1) if heads % size == 0]
        raise ShoalError(
            f"tp={layout.tp} cannot split {heads} key-value heads; use tp={_one_of(sizes)}."
        )


class Angles(NamedTuple):
    cos: Tensor  # (S, 1, D / 2)
    sin: Tensor


def rotary_angles(
    positions: Tensor,
    head_size: int,
    base: float,
    dtype: torch.dtype,
    scaling: Sequence[float] = (),
    yarn: tuple[float, int] | None = None,
) -> Angles:
    """Return the angles for positions (S,), in fp32 or wider.

    `scaling` is Llama 3.1's. `yarn` is a factor, and the context that it stretches.
    """
    dtype = torch.promote_types(dtype, torch.float32)
    exponents = torch.arange(0, head_size, 2, dtype=dtype, device=positions.device) / head_size
    rates = 1 / base**exponents
    if scaling:
        factor, few, many, context = scaling
        turns = rates * context / math.tau
        rates = (rates / factor).lerp(rates, ((turns - few) / (many - few)).clamp(0, 1))
    gain = 1.0
    if yarn:
        gain += 0.1 * math.log(yarn[0])
        rates = rates.lerp(rates / yarn[0], _stretched(rates, base, yarn[1]))
    angles = positions.to(dtype)[:, None, None] * rates
    return Angles(angles.cos() * gain, angles.sin() * gain)


def _stretched(rates: Tensor, base: float, context: int) -> Tensor:
    """Return 0 for pairs that turn often within the context, up to 1 for those that never do."""
    fast, slow = (len(rates) * math.log(context / (n * math.tau), base) for n in YARN_TURNS)
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * len(rates) - 1)
    pairs = torch.arange(len(rates), dtype=rates.dtype, device=rates.device)
    return ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)


class Cached(Protocol):
    """A step of generation, which has the keys and values of the steps before."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor: ...


class HeadNorm(RMSNorm, MeshAware):
    """One weight for all heads, so under `tp` each rank has a share of its gradient."""

    _tp_group = Group((0,), 0)

    def _join(self, mesh: Mesh) -> None:
        self._tp_group = mesh.group("tp")

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, copy_to_tp(self.weight, self._tp_group), self.eps)


class CausalAttention(nn.Module):
    sums_side_inputs = True

    def __init__(
        self,
        hidden: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        bias: bool,
        norm_eps: float | None,
        window: int | None = None,
    ) -> None:
        """Build the layer. With a `norm_eps`, each head's queries and keys are normalised."""
        super().__init__()
        self.head_size, self.window = head_size, window
        self.query = Linear(hidden, heads * head_size, bias)
        self.key = Linear(hidden, kv_heads * self.head_size, bias)
        self.value = Linear(hidden, kv_heads * self.head_size, bias)
        self.out = Linear(heads * head_size, hidden, bias)
        self.query_norm, self.key_norm = (
            None if norm_eps is None else HeadNorm(head_size, norm_eps) for _ in range(2)
        )

    def _multiplications(
        self, x: Tensor, _: object, __: object, packed: PackedBatch | None = None
    ) -> int:
        lengths: Sequence[int] = [packed.ulysses.length if packed else x.shape[1]]
        lengths = packed.sequences.lengths if packed and packed.sequences else lengths
        pairs = 2 * sum(pairs_seen(length, length, True, self.window) for length in lengths)
        pairs //= packed.ulysses.group.size if packed else 1
        return x.shape[0] * pairs * self.query.weight.numel() // x.shape[2]

    def forward(
        self,
        x: Tensor,
        angles: Angles | None,
        cache: Cached | None,
        packed: PackedBatch | None = None,
    ) -> Tensor:
        """Apply attention to (B, S, H), and return the same shape."""
        query, key, value = (
            rows.unflatten(2, (rows.shape[2] // self.head_size, self.head_size))
            for rows in (self.query(x), self.key(x), self.value(x))
        )
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if angles is not None:
            query, key = rotate(query, *angles), rotate(key, *angles)
        attend: Any = cache.attend if cache else packed.attend if packed else attention
        return self.out(attend(query, key, value, window=self.window).flatten(2))
