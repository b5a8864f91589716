"""Low-rank adapters: a frozen weight W acts as W + scale * B @ A.

An adapter is the child `lora` of the layer that it adapts, so the layer keeps its names. A
quantized weight cannot have an earlier stage's adapters merged into it, so there those stay apart,
as the frozen child `earlier_lora`.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.compat import parameter_slots
from shoal.distributed import Group, Layout, Mesh
from shoal.nn.basic import Linear
from shoal.ops import adapted_linear, low_rank
from shoal.parallel import Columns, MeshAware, Rows, copy_to_tp, feature_dims
from shoal.subclass import extend

Dims = Mapping[str, Mapping[str, int]]

EARLIER = "earlier_lora"


class Adapter(MeshAware):
    """Factors whose names end in "a" take a layer's inputs, and those in "b" give its outputs."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], dims: Dims, scale: float, like: Tensor
    ) -> None:
        """Make the factors. `dims` says how each is split, along with the weight."""
        super().__init__()
        self.scale, self.enabled, self._dims, self._tp_group = scale, True, dims, Group((0,), 0)
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(like.new_empty(shape)))

    def _shard_dims(self, layout: Layout) -> Dims:
        return self._dims

    def _join(self, mesh: Mesh) -> None:
        if any("tp" in dims for dims in self._dims.values()):
            self._tp_group = mesh.group("tp")

    def factors(self) -> dict[str, Tensor]:
        """Return the factors. Beside one that `tp` splits, a full one sums its gradient."""
        found = {}
        for name in parameter_slots(self):
            factor, is_split = getattr(self, name), "tp" in self._dims.get(name, {})
            found[name] = factor if is_split else copy_to_tp(factor, self._tp_group)
        return found


def adapter_of(layer: nn.Module) -> Adapter | None:
    child = getattr(layer, "lora", None)
    return child if isinstance(child, Adapter) else None


def factors_of(layer: nn.Module) -> tuple[dict[str, Tensor], float]:
    """Return the factors of a layer's adapters, as those of one, and its scale."""
    adapter, earlier = adapter_of(layer), getattr(layer, EARLIER, None)
    own, scale = (adapter.factors(), adapter.scale) if adapter and adapter.enabled else ({}, 1.0)
    if earlier is None:
        return own, scale
    both = earlier.factors()
    for name, factor in own.items():
        dim, factor = (-2, factor) if name.endswith("a") else (-1, scale * factor)
        both[name] = torch.cat([both[name], factor], dim)
    return both, 1.0


def adapt_linear(
    layer: Any, style: Columns | Rows | None, rank: int, scale: float, slot: str = "lora"
) -> None:
    """Give a linear layer an adapter. `style` is how `tp` splits the layer."""
    outputs, inputs = (layer.weight.shape[dim] for dim in feature_dims("", layer)[:2])
    dims = {"b": {"tp": 0}} if isinstance(style, Columns) else {"a": {"tp": 1}} if style else {}
    shapes = {"a": (rank, inputs), "b": (outputs, rank)}
    setattr(layer, slot, Adapter(shapes, dims, scale, layer.weight))
    extend(layer, _WithAdapter)


class _WithAdapter(nn.Module):
    """Mixed into a linear layer, to add its adapter's output."""

    def forward(self, x: Tensor) -> Tensor:
        factors, scale = factors_of(self)
        if not factors:
            return super().forward(x)
        adapter = factors["a"], factors["b"], scale
        if isinstance(self, Linear):
            return adapted_linear(x, self.matrix("weight"), self.bias, *adapter)
        return super().forward(x) + low_rank(x, *adapter)


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    adapters = [module for module in model.modules() if isinstance(module, Adapter)]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True


def keep_only_adapters(model: nn.Module, others: Collection[str] = ()) -> None:
    """Freeze all but the adapters and the `others`, and leave it out of the state dict."""
    model.requires_grad_(False)
    names = set(others)
    for name in others:
        model.get_parameter(name).requires_grad_()
    for prefix, module in model.named_modules():
        if isinstance(module, Adapter):
            module.requires_grad_()
            names |= {name for name, _ in module.named_parameters(prefix)}

    def drop_the_rest(_: nn.Module, state: dict[str, Tensor], prefix: str, __: Any) -> None:
        for name in [name for name in state if name.removeprefix(prefix) not in names]:
            del state[name]

    model.register_state_dict_post_hook(drop_the_rest)
