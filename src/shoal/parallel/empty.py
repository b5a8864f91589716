"""A rank may have to run a pass with no samples, so that its peers' collectives are answered."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TRANSFORMS = {getattr(torch.fft, name) for name in torch.fft.__all__ if "fft" in name}


class _EmptyTransforms(TorchFunctionMode):
    """torch's Fourier transforms refuse an empty batch, so they get one sample of zeros."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        x = args[0] if args else None
        if func in _TRANSFORMS and isinstance(x, Tensor) and not x.numel():
            dim = x.shape.index(0)
            return func(x.sum(dim, keepdim=True), *args[1:], **kwargs or {}).narrow(dim, 0, 0)
        return func(*args, **kwargs or {})


def pass_of(samples: int) -> AbstractContextManager[Any]:
    return nullcontext() if samples else _EmptyTransforms()
