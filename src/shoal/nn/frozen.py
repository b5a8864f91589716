"""How layers hold frozen weights: in bfloat16, or quantized.

A quantized weight keeps its name, for a parameter of bytes with its codes. `NAME_scales` is another
such parameter. So the engine splits, shards and gathers both as it does any others.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shoal.distributed import Layout, Mesh, chunk
from shoal.errors import ShoalError
from shoal.ops import Format, FrozenWeight, Weight
from shoal.parallel import Columns, MeshAware, Rows, placements
from shoal.subclass import extend

SCALES = "_scales"


class MayBeQuantized(nn.Module):
    """A layer that takes its matrices from `matrix`, and so can hold them quantized."""

    formats: Mapping[str, Format] = {}
    _first_column = 0

    def matrix(self, name: str) -> Weight:
        """Return a weight as operations take it. A quantized one is (..., outputs, inputs)."""
        if name not in self.formats:
            return getattr(self, name)
        scales, table = getattr(self, name + SCALES), getattr(self, f"{name}_table")
        given = getattr(self, name), self.formats[name], scales, table
        return FrozenWeight(*given, self._first_column)


class _QuantizedLinear(MeshAware, MayBeQuantized):
    """Under `Rows` each rank has all the scales, so that a split may cut a block."""

    in_features: int
    _style: Columns | Rows | None

    def _shard_dims(self, layout: Layout) -> Mapping[str, Mapping[str, int]]:
        if isinstance(self._style, Columns):
            return {name: {"tp": 0} for name in ("weight", "weight" + SCALES, "bias")}
        if self._style and -(-self.in_features // layout.tp) % self.formats["weight"].per_byte:
            raise ShoalError(
                f"tp={layout.tp} would cut a byte in two, in a layer with {self.in_features} "
                "inputs of 4 bits each; use another tp."
            )
        return {"weight": {"tp": 1}} if self._style else {}

    def _join(self, mesh: Mesh) -> None:
        if isinstance(self._style, Rows):
            self._first_column = chunk(self.in_features, mesh.group("tp")).start

    def _multiplications(self, x: Tensor) -> int:
        return x.shape[:-1].numel() * self.matrix("weight").shape.numel()


def store_quantized(layer: Any, name: str, form: Format, style: Columns | Rows | None) -> None:
    """Replace a matrix on the meta device by its codes and scales. `tp` splits by the `style`."""
    weight = getattr(layer, name)
    *rows, inputs = (weight.mT if getattr(layer, "is_transposed", False) else weight).shape
    for slot, size in ((name, inputs // form.per_byte), (name + SCALES, form.scale_bytes(inputs))):
        empty = weight.new_empty(*rows, size, dtype=torch.uint8)
        setattr(layer, slot, nn.Parameter(empty, requires_grad=False))
    layer.register_buffer(f"{name}_table", form.table(), persistent=False)
    layer.formats = {**layer.formats, name: form}
    if isinstance(layer, nn.Linear):
        extend(layer, _QuantizedLinear)
        vars(layer)["_style"] = style


def store_in_bf16(layers: list[Any]) -> None:
    """Keep the frozen matrices of these layers in bfloat16. Their outputs keep their dtype."""
    for layer in layers:
        if isinstance(layer, nn.Embedding):
            vars(layer)["output_dtype"] = layer.weight.dtype
            layer.register_forward_hook(_upcast)
    for layer in layers:
        for name, weight in layer.named_parameters(recurse=False):
            if not name.endswith("bias"):
                weight.data = weight.data.to(torch.bfloat16)


def _upcast(layer: Any, _: Any, rows: Tensor) -> Tensor:
    return rows.to(layer.output_dtype)


def parameter_count(model: nn.Module) -> int:
    """Return how many parameters the unsplit model has, with quantized ones counted as decoded."""
    where = placements(model)
    sizes: dict[Tensor, int] = {p: math.prod(where[p].shape) for p in model.parameters()}
    for layer in model.modules():
        for name, form in layer.formats.items() if isinstance(layer, MayBeQuantized) else ():
            sizes[getattr(layer, name)] *= form.per_byte
            sizes[getattr(layer, name + SCALES)] = 0
    return sum(sizes.values())


def trained_count(model: nn.Module) -> int:
    """Return how many of the unsplit model's parameters learn."""
    where = placements(model)
    return sum(math.prod(where[p].shape) for p in model.parameters() if p.requires_grad)
