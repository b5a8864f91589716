"""Layers on fields shaped (samples, channels, *grid), whose first grid dimension `tp` splits."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from shoal.distributed import Group, Layout, Mesh, Sharded, Transform
from shoal.parallel import MeshAware, copy_to_tp


class OnGrid(MeshAware):
    """A layer that sees only this rank's rows of the grid, out of those that `tp_group` share."""

    tp_group = Group((0,), 0)

    def _join(self, mesh: Mesh) -> None:
        self.tp_group = mesh.group("tp")


class Pointwise(OnGrid):
    """One linear map of the channels, at every point."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def _multiplications(self, x: Tensor) -> int:
        return len(x) * x.shape[2:].numel() * self.weight.numel()

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = copy_to_tp(self.weight, self.tp_group), copy_to_tp(self.bias, self.tp_group)
        out = torch.baddbmm(bias[:, None], weight.expand(len(x), -1, -1), x.flatten(2))
        return out.unflatten(2, x.shape[2:])


class SpectralConv(OnGrid):
    """Multiplies each of a field's lowest frequencies by its own complex matrix.

    The weight is (frequencies of the last dimension, [of the first,] inputs, outputs). Those of the
    first run from -modes to modes - 1. `tp` splits those of the last.
    """

    def __init__(self, channels: int, modes: int, dims: int) -> None:
        super().__init__()
        self.modes = modes
        shape = (modes, *[2 * modes] * (dims - 1), channels, channels)
        self.weight = nn.Parameter(torch.empty(shape, dtype=torch.get_default_dtype().to_complex()))

    def _shard_dims(self, layout: Layout) -> Mapping[str, Mapping[str, int]]:
        return {"weight": {"tp": 0}}

    def forward(self, x: Tensor, grid: Sequence[int], periods: Sequence[int]) -> Tensor:
        """Convolve a field that counts as zero from the end of the `grid` to that of `periods`."""
        last = x.dim() - 1
        aside = last - 1
        field = Sharded.split(x.to(self.weight.dtype.to_real()), 2, grid[0], self.tp_group).along(
            aside
        )
        spectrum = Transform("rfft", last, periods[-1])(field.local)[..., : self.modes]
        low = field.holding(spectrum, last).along(last, self.modes)
        if len(grid) == 1:
            mixed = torch.einsum("bik,kio->bok", low.local, self.weight)
        else:
            mixed = self._mix_columns(low.local, periods[0])[:, :, : grid[0]]
        low = low.holding(mixed, 1).along(aside)
        values = Transform("irfft", last, periods[-1])(low.local)[..., : grid[-1]]
        return low.holding(values, last).along(2).local

    def _mix_columns(self, x: Tensor, period: int) -> Tensor:
        spectrum, kept = Transform("fft", 2, period)(x), min(self.modes, period // 2)
        low = torch.cat([spectrum[:, :, period - kept :], spectrum[:, :, :kept]], 2)
        weight = self.weight[:, self.modes - kept : self.modes + kept]
        mixed = torch.einsum("bijk,kjio->bojk", low, weight)
        high = mixed.new_zeros(*mixed.shape[:2], period - 2 * kept, mixed.shape[3])
        spectrum = torch.cat([mixed[:, :, kept:], high, mixed[:, :, :kept]], 2)
        return Transform("ifft", 2, period)(spectrum)
