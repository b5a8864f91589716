"""Keeps a model of transformers in fp64, where its norms and softmaxes would cast to fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.subclass import extend


class _Double(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if value is torch.float32 and func is not Tensor.view else value

        kwargs = {name: wide(value) for name, value in (kwargs or {}).items()}
        return (Tensor.double if func is Tensor.float else func)(*map(wide, args), **kwargs)


def in_double(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` with fp64 in place of every fp32."""
    if (usual := torch.get_default_dtype()) == torch.float64:
        return forward(*args, **kwargs)
    torch.set_default_dtype(torch.float64)
    try:
        with _Double():
            return forward(*args, **kwargs)
    finally:
        torch.set_default_dtype(usual)


class _InDouble(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return in_double(super().forward, *args, **kwargs)


def keep_double(model: nn.Module) -> None:
    """Keep each of transformers' layers in fp64, as any may be recomputed by itself."""
    for module in model.modules():
        if type(module).forward.__module__.startswith("transformers."):
            extend(module, _InDouble)
