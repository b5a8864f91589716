"""The base class for watching operators, which torch documents but keeps in a private module."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["EagerDispatchMode", "TorchDispatchMode", "changes_input", "may_give_views"]


class EagerDispatchMode(TorchDispatchMode):
    """For code that is never compiled. Any other mode imports the compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def may_give_views(operator: Any) -> bool:
    """Say whether it may return views of its first argument. One that does keeps that quiet."""
    return operator.is_view or operator is torch.ops.aten._unsafe_view.default


def changes_input(operator: Any) -> bool:
    """Say whether an operator writes to an argument, which only its schema tells."""
    return operator._schema.is_mutable
