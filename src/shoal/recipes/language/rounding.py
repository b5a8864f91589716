"""Rounds a tuned model to half precision so that its tuning stays.

Most of a short run's changes are under half a step of bf16, and rounding to the nearest value
erases them all. So a changed weight goes to either neighbour, at odds that keep its mean.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat

import torch
from torch import Tensor

from shoal.data import Index, Stored
from shoal.errors import ShoalError
from shoal.random import key_of, random_words
from shoal.recipes.language.tokens import grown

Weights = Mapping[str, Stored]

_LEAST_KEPT = 0.9
_CHUNK = 1 << 18
_DRAWS_IN_A_WORD = 4


def _drawn(values: Tensor, dtype: torch.dtype, key: int, start: int) -> Tensor:
    """Round (n,) values stochastically. They are the elements from `start` on of their tensor."""
    nearest = values.to(dtype)
    error = values - nearest
    other = nearest.nextafter(torch.full_like(nearest, math.inf).copysign(error).to(dtype))
    odds = error / (other.to(values.dtype) - nearest)
    words = torch.arange(start, start + len(values), _DRAWS_IN_A_WORD) // _DRAWS_IN_A_WORD
    draws = random_words(key, words).view(torch.int16)[: len(values)]
    return torch.where((draws + 32768.5) / 65536 < odds, other, nearest)


def _unknown(weight: Stored) -> Stored:
    def read(index: Index) -> Tensor:
        return torch.full([part.stop - part.start for part in index], math.nan)

    return Stored(weight.shape, torch.float32, read)


class Rounding:
    """One export's casts. It measures what they keep of the update."""

    def __init__(self, seed: int = 0, untuned: Callable[[], Weights] | None = None) -> None:
        """Prepare the casts. `untuned` gives the weights before any tuning that can still be had.

        Without it nothing was tuned, and each value goes to the nearest.
        """
        self._seed, self._untuned = seed, untuned
        self._rounds = self._knows = False
        self._projection = self._update = 0.0

    def cast(
        self,
        weights: Weights,
        as_files: Callable[[Weights], Iterable[tuple[str, Tensor]]],
        dtype_of: Callable[[str], torch.dtype],
        has_half_precision: bool,
        tied: Mapping[str, str] | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the keys and tensors that `as_files` makes of the weights, each in its dtype.

        Keys that are `tied` to one name get the same draws.
        """
        befores: Iterable[tuple[str, Tensor | None]] = repeat(("", None))
        if has_half_precision and self._untuned:
            known = self._untuned()
            self._rounds, self._knows = True, bool(known)
            befores = as_files({name: _like(x, known.get(name)) for name, x in weights.items()})
        for (key, tensor), (_, before) in zip(as_files(weights), befores, strict=False):
            dtype = dtype_of(key)
            if before is None or not dtype.is_floating_point:
                yield key, tensor.to(dtype)
            else:
                draws = key_of(self._seed, "export", (tied or {}).get(key, key))
                yield key, self._rounded(tensor, before, dtype, draws)

    def _rounded(self, tensor: Tensor, before: Tensor, dtype: torch.dtype, key: int) -> Tensor:
        out = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        chunks = (x.reshape(-1).split(_CHUNK) for x in (out, tensor, before))
        for number, (rounded, new, old) in enumerate(zip(*chunks, strict=True)):
            new, old = new.to(wide), old.to(wide)
            if new.equal(old):
                continue
            if dtype.itemsize == 2:
                rounded.copy_(rounded.where(new == old, _drawn(new, dtype, key, number * _CHUNK)))
            update = (new - old).double()
            self._projection += float((update * (rounded - old)).nansum())
            self._update += float(update.square().nansum())
        return out

    def verdict(self, otherwise: str) -> str | None:
        """Say how much of the update the casts kept, or refuse them and advise `otherwise`."""
        if self._untuned is None:
            return None
        if not self._rounds:
            return "The export keeps 100% of the update, as it is not in half precision"
        if not self._knows:
            return (
                "The first weights are gone, so what the export keeps of the update is unmeasured"
            )
        if not self._update:
            return "The run has changed no weight"
        if not (kept := self._projection / self._update) >= _LEAST_KEPT:
            raise ShoalError(
                f"in half precision the export would keep only {kept:.1%} of the update, which is "
                f"too small for it; give {otherwise}."
            )
        return f"The export keeps {kept:.1%} of the update"


def _like(weight: Stored, before: Stored | None) -> Stored:
    """Return a weight as it was, with rows for any new tokens, or NaNs if that is not known."""
    if before is None:
        return _unknown(weight) if weight.dtype.is_floating_point else weight
    return grown(before, weight.shape[0]) if weight.shape else before
