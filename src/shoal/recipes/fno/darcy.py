"""Darcy flow, -div(a grad u) = 1 on the unit square, with u = 0 on its edge."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from shoal.errors import _require_at_least

_MODES, _ITERATIONS = 64, 24


def solve(a: Tensor) -> Tensor:
    """Solve for u with each (n, n) coefficient, by five-point differences and conjugate gradients.

    Preconditioned by the Laplacian, the condition number is at most max(a) / min(a), which is 4,
    so each iteration divides the error by 3.
    """
    n = a.shape[-1] - 1
    down, across = (a[:, 1:, 1:-1] + a[:, :-1, 1:-1]) / 2, (a[:, 1:-1, 1:] + a[:, 1:-1, :-1]) / 2
    k = torch.arange(1, n).double()
    sines = torch.sin(math.pi * torch.outer(k, k) / n) * math.sqrt(2 / n)
    eigenvalues = 2 - 2 * torch.cos(math.pi * k / n)

    def outflow(u: Tensor) -> Tensor:
        vertical = (down * F.pad(u, (0, 0, 1, 1)).diff(dim=1)).diff(dim=1)
        return -vertical - (across * F.pad(u, (1, 1)).diff(dim=2)).diff(dim=2)

    def dot(p: Tensor, q: Tensor) -> Tensor:
        return (p * q).sum((1, 2), keepdim=True).clamp(min=1e-300)

    residual = torch.full_like(a[:, 1:-1, 1:-1], 1 / n**2)
    u, direction, before = torch.zeros_like(residual), torch.zeros_like(residual), a.new_ones(())
    for _ in range(_ITERATIONS):
        eased = sines @ (sines @ residual @ sines / (eigenvalues[:, None] + eigenvalues)) @ sines
        now = dot(residual, eased)
        direction, before = eased + now / before * direction, now
        change = outflow(direction)
        length = now / dot(direction, change)
        u, residual = u + length * direction, residual - length * change
    return F.pad(u, (1, 1, 1, 1))


def darcy(samples: int, grid: int = 43, seed: int = 0) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return coefficients and pressures, each (samples, 1, grid, grid), the edges included.

    The coefficient is 12 where a Gaussian field with covariance (-Laplacian + 9)^-2, less its
    mean, is positive, and 3 elsewhere. A seed gives the same fields on any grid.
    """
    _require_at_least(1, {"samples": samples})
    _require_at_least(3, {"grid": grid})
    draws = torch.from_numpy(np.random.RandomState(seed).standard_normal((samples, _MODES, _MODES)))
    k = math.pi * torch.arange(_MODES).double()
    spread = 1 / (k[:, None] ** 2 + k**2 + 9)
    spread[0, 0] = 0
    cosines = torch.outer(k, torch.linspace(0, 1, grid, dtype=torch.float64)).cos()
    cosines[1:] *= math.sqrt(2)
    a = 3 + 9 * (cosines.T @ (draws * spread) @ cosines >= 0).double()
    return a[:, None].numpy(), torch.cat([solve(some) for some in a.split(50)])[:, None].numpy()
