"""Tells a trace of the arithmetic inside kernels, which torch does not see."""

from collections.abc import Callable

import torch

listeners: list[Callable[[int, torch.dtype], None]] = []


def count_matmul(multiplications: int, dtype: torch.dtype = torch.float32) -> None:
    for listener in listeners:
        listener(multiplications, dtype)
