"""Names that a package imports on their first use, since their modules are slow to import."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def on_first_use(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return the package's `__getattr__`. A name whose home is "" is one of its modules."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name] or name}")
        value = vars(sys.modules[package])[name] = getattr(module, name) if homes[name] else module
        return value

    return load
