"""Functions that torch.compile calls from its graph, and does not look into."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")


def opaque(
    fake: Callable[..., Tensor], *tags: torch.Tag
) -> Callable[[Callable[Arguments, Tensor]], Callable[Arguments, Tensor]]:
    """Make a function without gradients one operator for `torch.compile`.

    `fake` gives an empty tensor like its result.
    """

    def decorate(function: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
        name = f"shoal::{function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=(), tags=tags)
        operator.register_fake(fake)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Tensor:
            return (operator if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return decorate
