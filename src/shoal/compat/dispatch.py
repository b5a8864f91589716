"""The base class for watching operators, which torch documents but keeps in a private module."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "changes_input"]


def changes_input(operator: Any) -> bool:
    """Say whether an operator writes to an argument, which only its schema tells."""
    return operator._schema.is_mutable
