"""The Fourier neural operator of Li et al. (2021)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.distributed import chunk
from shoal.nn import OnGrid, Pointwise, SpectralConv
from shoal.parallel import gather_from_tp
from shoal.recipes.fno.config import ModelConfig
from shoal.recipes.fno.data import Scales

# How much longer than a domain with edges its period is, so that the edges do not meet.
_PADDED = 9 / 8


class Block(nn.Module):
    def __init__(self, config: ModelConfig, dims: int) -> None:
        super().__init__()
        self.spectral = SpectralConv(config.hidden, config.modes, dims)
        self.local = Pointwise(config.hidden, config.hidden)

    def forward(self, x: Tensor, grid: Sequence[int], periods: Sequence[int]) -> Tensor:
        return F.gelu(self.spectral(x, grid, periods) + self.local(x))


class FNO(OnGrid):
    """Maps (samples, inputs, *grid) to (samples, outputs, *grid), on any grid."""

    x_scales: Tensor
    y_scales: Tensor

    def __init__(self, config: ModelConfig, scales: Scales) -> None:
        super().__init__()
        self.periodic, ones = config.periodic, [1] * scales.dims
        self.register_buffer("x_scales", torch.empty(2, len(scales.x), *ones))
        self.register_buffer("y_scales", torch.empty(2, len(scales.y), *ones))
        self.lift = Pointwise(len(scales.x) + (0 if self.periodic else scales.dims), config.hidden)
        self.blocks = nn.ModuleList(Block(config, scales.dims) for _ in range(config.layers))
        self.up = Pointwise(config.hidden, 2 * config.hidden)
        self.down = Pointwise(2 * config.hidden, len(scales.y))

    def forward(self, x: Tensor) -> Tensor:
        grid = periods = tuple(x.shape[2:])
        x = (x - self.x_scales[0]) / self.x_scales[1]
        if not self.periodic:
            periods = tuple(max(n, round((n - 1) * _PADDED)) for n in grid)
            axes = [torch.linspace(-1, 1, n, dtype=x.dtype, device=x.device) for n in grid]
            places = torch.stack(torch.meshgrid(axes, indexing="ij"))
            x = torch.cat([x, places.expand(len(x), *places.shape)], 1)
        x = self.lift(x[:, :, chunk(grid[0], self.tp_group)])
        for block in self.blocks:
            x = block(x, grid, periods)
        y = gather_from_tp(self.down(F.gelu(self.up(x))), 2, grid[0], self.tp_group)
        return y * self.y_scales[1] + self.y_scales[0]
