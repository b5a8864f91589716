"""The base class for watching operators, which torch documents but keeps in a private module."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["EagerDispatchMode", "TorchDispatchMode", "changes_input"]


class EagerDispatchMode(TorchDispatchMode):
    """For code that is never compiled. Any other mode imports the compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def changes_input(operator: Any) -> bool:
    """Say whether an operator writes to an argument, which only its schema tells."""
    return operator._schema.is_mutable
