"""Fourier transforms of a tensor that stays split over a group."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shoal.distributed.regions import Sharded, with_item


class Transform(NamedTuple):
    """Along one dimension, with the arguments of the `torch.fft` function of that name."""

    name: Literal["fft", "ifft", "rfft", "irfft"]
    dim: int
    n: int
    norm: str | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if x.numel():
            x = with_real_ends(x, self.dim, self.n) if self.name == "irfft" else x
            return getattr(torch.fft, self.name)(x, self.n, self.dim, self.norm)
        # torch refuses an empty batch, and a rank that has one must still run backward.
        nothing = x.sum(self.dim, keepdim=True) * 1j
        size = self.n // 2 + 1 if self.name == "rfft" else self.n
        nothing = nothing.real if self.name == "irfft" else nothing
        return nothing.expand(with_item(x.shape, self.dim, size))


def with_real_ends(x: Tensor, dim: int, n: int) -> Tensor:
    """Return a half spectrum of n points, without the imaginary parts that no real signal has.

    Those are frequency 0's and n / 2's. The CPU ignores them, and cuFFT does not.
    """
    if x.is_cpu or not x.is_complex():
        return x
    inner = 2 * torch.arange(x.shape[dim], device=x.device) % n != 0
    return torch.complex(x.real, x.imag * inner.view(-1, *[1] * (x.dim() - dim % x.dim() - 1)))


def transformed(x: Sharded, transforms: Sequence[Transform]) -> Sharded:
    """Apply the transforms in turn, and leave the result in whatever regions they end in."""
    for place, transform in enumerate(transforms):
        dim, coming = transform.dim, [later.dim for later in transforms[place:]]
        if not x.is_whole_along(dim):
            others = [d for d, size in enumerate(x.shape) if d != dim and size >= x.group.size]
            if not others:
                x = _in_two_factors(x, transform)
                continue
            x = x.along(max(others, key=lambda other: (other not in coming, x.shape[other])))
        x = x.holding(transform(x.local), dim)
    return x


def _in_two_factors(x: Sharded, transform: Transform) -> Sharded:
    """Transform the only dimension by folding it into a matrix: Bailey's four-step FFT."""
    name, dim, n, norm = transform
    if name == "irfft":
        # A frequency and its mirror image add up to twice the real part of either.
        x = x.along(dim, n // 2 + 1)
        mirrored = 2 * _positions(x, dim) % n != 0
        x = replace(x, local=x.local * (1 + mirrored))
    rows = next(size for size in range(math.isqrt(n), 0, -1) if n % size == 0)
    columns, inverse = n // rows, name.startswith("i")
    step = Transform("ifft" if inverse else "fft", dim, rows, norm)

    local = x.along(dim, n, unit=columns).local
    local = local.unflatten(dim, (local.shape[dim] // columns, columns))
    matrix = Sharded.split(local, dim, rows, x.group).along(dim + 1)
    local = step(matrix.local)
    turns = (_positions(matrix, dim) * _positions(matrix, dim + 1)).to(local.real.dtype) / n
    local = local * torch.exp(turns * (2j if inverse else -2j) * math.pi)
    matrix = replace(matrix, local=local).along(dim)
    local = step._replace(dim=dim + 1, n=columns)(matrix.local)
    local = replace(matrix, local=local).along(dim + 1).local.transpose(dim, dim + 1)

    local = (local.real if name == "irfft" else local).flatten(dim, dim + 1)
    x = Sharded.split(local, dim, n, x.group, unit=rows)
    return x.along(dim, n // 2 + 1) if name == "rfft" else x


def _positions(x: Sharded, dim: int) -> Tensor:
    """Return this rank's places along `dim`, shaped to broadcast."""
    places = torch.arange(x.region[dim].start, x.region[dim].stop, device=x.local.device)
    return places.view(-1, *[1] * (len(x.shape) - dim - 1))
