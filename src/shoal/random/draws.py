"""Counter-based draws: element i of key k is output i of a SplitMix64 stream seeded with k."""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.opaque import opaque

# SplitMix64's constants as signed integers, because torch has no uint64 arithmetic.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_CHUNK = 1 << 16


def key_of(*names: int | str) -> int:
    """Return a signed 64-bit key for a tuple of names, such as (seed, step, site)."""
    digest = hashlib.blake2b(repr(names).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _top_bits(words: Tensor, count: int) -> Tensor:
    return (words >> (64 - count)).bitwise_and_((1 << count) - 1)


def random_words(keys: Tensor | int, elements: Tensor) -> Tensor:
    """Return 64 random bits for each broadcast pair of int64 key and element number."""
    return _words(torch.as_tensor(keys, device="cpu") if isinstance(keys, int) else keys, elements)


# The compiler would treat this arithmetic as exact, where it has to wrap around.
@opaque(lambda keys, elements: (elements + keys).contiguous())
def _words(keys: Tensor, elements: Tensor) -> Tensor:
    words = ((elements + 1) * _INCREMENT + keys).contiguous()
    for shift, multiplier in _ROUNDS:
        words.bitwise_xor_(_top_bits(words, 64 - shift)).mul_(multiplier)
    return words.bitwise_xor_(_top_bits(words, 64 - 31))


def uniform(keys: Tensor, shape: Sequence[int], starts: Tensor | None = None) -> Tensor:
    """Return (len(keys), *shape) float32 draws from [0, 1), the same bits on every device.

    `starts` has the first element's number for each key.
    """
    elements = torch.arange(math.prod(shape), device=keys.device)
    elements = elements if starts is None else elements + starts[:, None]
    bits = _top_bits(random_words(keys[:, None], elements), 24)
    return bits.to(torch.float32).mul_(2.0**-24).view(len(keys), *shape)


def normal(
    seed: int,
    name: str,
    shape: Sequence[int],
    index: Sequence[slice] = (),
    *,
    std: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Return the part `[index]` of a normally distributed CPU tensor of `shape`.

    Only that part is computed. An element depends on the seed, the name and its position in the
    whole tensor, so shards made on any layout join into the same tensor.
    """
    slices = [*index, *[slice(None)] * (len(shape) - len(index))]
    ranges = [range(size)[part] for size, part in zip(shape, slices, strict=True)]
    values = torch.empty([len(positions) for positions in ranges], dtype=dtype, device="cpu")
    if values.numel() == 0:
        return values
    *leading, columns = [torch.tensor(r, device="cpu") for r in ranges or [range(1)]]
    row_starts = columns.new_zeros(1)
    for positions, next_size in zip(leading, shape[1:], strict=True):
        row_starts = (row_starts[:, None] + positions).flatten() * next_size
    key = key_of(seed, name)
    rows = max(1, _CHUNK // len(columns))
    parts = values.view(-1, len(columns)).split(rows)
    for part, starts in zip(parts, row_starts.split(rows), strict=True):
        bits = _top_bits(random_words(key, starts[:, None] + columns), 52)
        centred = bits.double().add_(0.5).mul_(2.0**-51).sub_(1)
        part.copy_(centred.erfinv_().mul_(std * math.sqrt(2)))
    return values
