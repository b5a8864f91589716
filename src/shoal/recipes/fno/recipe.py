"""The fno recipe."""

import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from shoal.data import Samples, cached, files_in, output_format
from shoal.devices import device_of
from shoal.distributed import Layout
from shoal.errors import ShoalError
from shoal.parallel import SplitPlan, Stage
from shoal.random import normal
from shoal.recipes.fno.burgers import burgers
from shoal.recipes.fno.config import FNOConfig
from shoal.recipes.fno.darcy import darcy
from shoal.recipes.fno.data import FieldPairs, Fields, Scales
from shoal.recipes.fno.model import FNO
from shoal.training import Recipe, weight_dtype
from shoal.writing import opened_for_user

_PROBLEMS = {"burgers": (burgers, 256), "darcy": (darcy, 43)}
_SAMPLES, _SHOWN = 1200, 3
_POINTS_AT_ONCE = 1 << 16


def relative_errors(output: Tensor, targets: Tensor) -> Tensor:
    """Return each sample's relative L2 error; the absolute one if its target is all zero."""
    sizes = targets.flatten(1).norm(dim=1)
    return (output - targets).flatten(1).norm(dim=1) / sizes.where(sizes > 0, 1)


class FNORecipe(Recipe[FNOConfig]):
    config_type = FNOConfig
    prepares_only_to_train = True
    recipe_name = "fno"

    @cached_property
    def scales(self) -> Scales:
        return Scales.read(self.assets) if self.assets else Scales.of(self._pairs(self.config.data))

    def check_options(self, layout: Layout) -> None:
        if self.config.data and self.config.grid:
            raise ShoalError("--grid is for the built-in data, and --data has its own; drop one.")

    def prepare(self) -> None:
        # The scales are read now, as the model is built on the meta device.
        config, _ = self.config, self.scales
        if config.model.periodic is None:
            periodic = not config.data and config.problem == "burgers"
            self.config = replace(config, model=replace(config.model, periodic=periodic))

    def save_assets(self, folder: Path) -> None:
        self.scales.write(folder)

    def _pairs(self, paths: Sequence[str]) -> FieldPairs:
        solver, grid = _PROBLEMS[self.config.problem]
        grid = self.config.grid or grid

        def solve(folder: Path) -> None:
            x, y = solver(_SAMPLES, grid)
            np.savez(folder / "fields.npz", x=x.astype(np.float32), y=y.astype(np.float32))

        name = "" if paths else f"{self.config.problem} on {grid} points"
        paths = paths or [str(cached(self.config.problem, [_SAMPLES, grid], solve) / "fields.npz")]
        return FieldPairs(files_in(paths), weight_dtype(self.config), name)

    def samples(self, paths: Sequence[str]) -> FieldPairs:
        pairs = self._pairs(paths)
        self.scales.require(pairs.x)
        self.scales.require(pairs.y)
        return pairs

    def build_model(self) -> nn.Module:
        return FNO(self.config.model, self.scales)

    def initial_value(
        self, name: str, shape: torch.Size, index: tuple[slice, ...], dtype: torch.dtype
    ) -> Tensor | float:
        if name.endswith("_scales"):
            return torch.tensor(getattr(self.scales, name[0]), dtype=dtype).T.reshape(shape)[index]
        if name.endswith("bias"):
            return 0.0
        seed, std = self.config.seed, shape[-1] ** -0.5
        if not dtype.is_complex:
            return normal(seed, name, shape, index, std=std, dtype=dtype)
        parts = (
            normal(seed, f"{name}.{part}", shape, index, std=std / 4, dtype=dtype.to_real())
            for part in ("real", "imag")
        )
        return torch.complex(*parts)

    def plan(self) -> SplitPlan:
        return {"blocks.*": Stage()}

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return relative_errors(output, targets).mean()

    def observe(self, output: Tensor, targets: Tensor) -> Tensor:
        return relative_errors(output, targets)[:, None]

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        return {"relative_l2": observations.mean().item(), "worst_l2": observations.max().item()}

    def report_figures(
        self, model: nn.Module, samples: Samples, observations: Any
    ) -> dict[str, Any]:
        """Return the first channel of a few samples, on a grid that is coarse enough to keep."""
        x, y = samples.batch(np.arange(min(_SHOWN, len(samples))))
        pairs = torch.stack([y, self._outputs(model, x).to(y.dtype)], 1)[:, :, 0]
        most = 512 if pairs.dim() == 3 else 64
        strides = (slice(None, None, -(-size // most)) for size in pairs.shape[2:])
        return {"fields": pairs[(slice(None), slice(None), *strides)].tolist()}

    @torch.no_grad()
    def _outputs(self, model: nn.Module, x: Tensor) -> Tensor:
        device = next(model.parameters()).device
        with self.config.autocast(device_of(device)):
            return model(x.to(device)).cpu()

    def predict_rows(
        self, model: nn.Module, paths: Sequence[str], out: Path, keep: Sequence[str]
    ) -> None:
        if keep:
            raise ShoalError("--keep names columns, which fields do not have; leave it out.")
        inputs, dtype = Fields(files_in(paths), "x"), weight_dtype(self.config)
        self.scales.require(inputs)
        header = {
            "descr": torch.empty(0, dtype=dtype).numpy().dtype.str,
            "fortran_order": False,
            "shape": (len(inputs), len(self.scales.y), *inputs.shape[1:]),
        }
        batch = max(1, _POINTS_AT_ONCE // int(np.prod(inputs.shape[1:])))
        is_archive = output_format(out, [".npz", ".npy"]) == ".npz"
        with ExitStack() as stack:
            y: IO[bytes] = stack.enter_context(opened_for_user(out))
            if is_archive:
                # /dev/null claims that it can seek, and then tells no position.
                sink: Any = SimpleNamespace(write=y.write, flush=y.flush)
                archive = stack.enter_context(
                    zipfile.ZipFile(sink if out.is_char_device() else y, "w")
                )
                y = stack.enter_context(archive.open("y.npy", "w", force_zip64=True))
            np.lib.format.write_array_header_1_0(y, header)
            for start in range(0, len(inputs), batch):
                x = inputs.take(np.arange(start, min(start + batch, len(inputs))), dtype)
                y.write(self._outputs(model, x).to(dtype).numpy().tobytes())
