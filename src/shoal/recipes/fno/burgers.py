"""Burgers' equation, u_t + u u_x = 0.1 u_xx, on a circle of length 2 pi."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal.errors import _require_at_least

VISCOSITY = 0.1
_POINTS, _STEPS, _FIRST_MODES = 512, 200, 127


def solve(spectrum: Tensor) -> Tensor:
    """Return the Fourier coefficients at time 1 from those at time 0, by pseudo-spectral ETDRK4."""
    k, dt = torch.arange(_POINTS // 2 + 1, dtype=torch.float64), 1 / _STEPS
    rate = -VISCOSITY * k**2 * dt
    # The weights cancel badly near 0, so each is its mean on a circle (Kassam and Trefethen, 2005).
    z = rate[:, None] + torch.exp(1j * math.pi * (torch.arange(32).double() + 0.5) / 32)
    weights = (
        ((z / 2).exp() - 1) / z,
        (-4 - z + z.exp() * (4 - 3 * z + z**2)) / z**3,
        2 * (2 + z + z.exp() * (z - 2)) / z**3,
        (-4 - 3 * z - z**2 + z.exp() * (4 - z)) / z**3,
    )
    derivative = -0.5j * k * (k < _POINTS / 3)
    half, first, middle, last = (dt * derivative * weight.mean(1).real for weight in weights)
    decay, half_decay = rate.exp() + 0j, (rate / 2).exp() + 0j

    def squared(v: Tensor) -> Tensor:
        return torch.fft.rfft(torch.fft.irfft(v, norm="forward").square_(), norm="forward")

    v = torch.nn.functional.pad(spectrum, (0, len(k) - spectrum.shape[1]))
    for _ in range(_STEPS):
        at_v, halfway = squared(v), half_decay * v
        at_a = squared(a := halfway.addcmul(half, at_v))
        at_b = squared(halfway.addcmul_(half, at_a))
        at_c = squared(a.mul_(half_decay).addcmul_(half, 2 * at_b - at_v))
        v.mul_(decay).addcmul_(first, at_v).addcmul_(middle, at_a + at_b).addcmul_(last, at_c)
    return v


def on_grid(spectrum: Tensor, grid: int) -> Tensor:
    """Return the values at `grid` evenly spaced points, of a function with zero mean."""
    turns = torch.outer(torch.arange(spectrum.shape[1]), torch.arange(grid)).double() / grid
    return 2 * (spectrum @ torch.exp(2j * math.pi * turns)).real


def burgers(samples: int, grid: int = 256, seed: int = 0) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return states at times 0 and 1, each (samples, 1, grid).

    A seed gives the same ones on any grid. The first is Gaussian with covariance 625 (-Laplacian +
    25)^-2, less its mean.
    """
    _require_at_least(1, {"samples": samples, "grid": grid})
    draws = np.random.RandomState(seed).standard_normal((samples, _FIRST_MODES + 1, 2))
    k = torch.arange(_FIRST_MODES + 1).double()
    spread = 25 / (k**2 + 25) * (k > 0) / (2 * math.sqrt(math.pi))
    start = torch.view_as_complex(torch.from_numpy(draws)) * spread
    end = torch.cat([solve(some) for some in start.split(100)])
    return on_grid(start, grid)[:, None].numpy(), on_grid(end, grid)[:, None].numpy()
