"""Keeps a router in fp32 where its family asks for that, which autocast would overrule."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shoal.devices import honouring_fp32
from shoal.distributed import tensors_in
from shoal.nn.transformers.experts import TransformersExperts
from shoal.parallel import keep_in_fp32
from shoal.subclass import extend

_NAMES = ("gate", "router")


def routers_of(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers that stand beside some experts, and are named as routers are."""
    for parent in model.modules():
        if any(isinstance(child, TransformersExperts) for child in parent.children()):
            yield from (child for name, child in parent.named_children() if name in _NAMES)


def _multiplies_itself(layer: nn.Module) -> bool:
    """Return whether it is a family's own small layer with a matrix, such as a mixer of streams."""
    return (
        type(layer).__module__.startswith("transformers.models.")
        and any(parameter.dim() == 2 for parameter in layer.parameters(recurse=False))
        and not any(
            isinstance(m, nn.Linear | nn.Embedding | TransformersExperts) for m in layer.modules()
        )
    )


def protect_routers(model: nn.Module) -> None:
    for layer in {*routers_of(model), *filter(_multiplies_itself, model.modules())}:
        keep_in_fp32(layer)
        extend(layer, _HonoursFp32)


class _HonoursFp32(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first: Tensor | None = next(iter(tensors_in([args, kwargs])), None)
        if first is None or first.is_meta or not torch.is_autocast_enabled(first.device.type):
            return super().forward(*args, **kwargs)
        with honouring_fp32():
            return super().forward(*args, **kwargs)
