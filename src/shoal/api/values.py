"""Turns Python's values into those of options: keywords, a recipe's class and rewards."""

import ast
import asyncio
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID

from shoal.errors import ShoalError
from shoal.launch import IN_CALLER
from shoal.usage import is_foreign


def plain(value: Any) -> Any:
    """Return what JSON can hold in place of a value that it cannot, or raise TypeError."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, date | time | Decimal | UUID):
        return None if value != value else str(value)  # pandas' missing time is a date too.
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | range):
        return sorted(value)
    if type(value).__name__ == "NAType":
        return None
    if getattr(getattr(value, "dtype", None), "kind", "") == "M":
        return value.astype("M8[us]").tolist()  # Nanoseconds would become a bare number.
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    raise TypeError(f"{value!r:.50} is not text, a number, a time, or a list or dict of those")


def as_table(keywords: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the options as a config file would have them. None is as good as left out."""
    table: dict[str, Any] = {}
    for key, value in keywords.items():
        name, dot, rest = str(key).replace("-", "_").partition(".")
        value = {rest: value} if dot else value if prefix else _respelled(name, value)
        if isinstance(value, Mapping) and isinstance(earlier := table.get(name, {}), dict):
            table[name] = as_table({**earlier, **value}, f"{prefix}{name}.")
        elif value is not None:
            table[name] = _as_value(value, prefix + name)
    return table


def _respelled(name: str, value: Any) -> Any:
    """Write as the command line does the options that pack a list or a table into words."""
    match name, value:
        case "layout", Mapping():
            return ",".join(f"{axis}={size}" for axis, size in value.items())
        case "columns", Mapping():
            return [f"{column}={kind}" for column, kind in value.items()]
        case "servers", int():
            return str(value)
        case "servers", list() | tuple():
            return ",".join(map(str, value))
        case "recompute", bool():
            return "blocks" if value else None
    return value


def _as_value(value: Any, name: str) -> Any:
    if isinstance(value, list | tuple):
        return [_as_value(each, name) for each in value]
    if isinstance(value, str | int | float | None):
        return value
    try:
        if not isinstance(value, Mapping):
            return _as_value(plain(value), name)
    except TypeError:
        pass
    if is_foreign(name):  # Such as peft_config. The job names the cure, as no option takes this.
        return [[type(value).__name__]]
    raise ShoalError(f"{name} is {value!r:.50}; give text, a number, a path or a list of those.")


def recipe_name(recipe: Any) -> str:
    """Return a recipe as the command names it. Each process of a run imports a class's file."""
    if isinstance(recipe, str | os.PathLike):
        return os.fspath(recipe)
    if not isinstance(recipe, type):
        raise ShoalError(
            f'{recipe!r:.50} is no recipe; give a name such as "gpt", or a subclass of '
            "shoal.Recipe."
        )
    name, module = recipe.__name__, sys.modules.get(recipe.__module__)
    if recipe.__module__.startswith("shoal.recipes.") and "recipe_name" in vars(recipe):
        return str(vars(recipe)["recipe_name"])
    file = getattr(module, "__file__", None) or ""
    if not file.endswith(".py") or getattr(module, name, None) is not recipe:
        raise ShoalError(
            f"the recipe {name} is defined in a notebook or a function, where a run's processes "
            f'cannot import it; put it in a file, as with %%writefile, and give "FILE.py:{name}".'
        )
    if recipe.__module__ == "__main__" and not _is_under_main_guard(file):
        raise ShoalError(
            f"the recipe {name} is defined in {file}, which a run's processes would run again; "
            'move it to a file of its own, or the calls under if __name__ == "__main__":.'
        )
    return f"{Path(file).absolute()}:{name}"


def _is_under_main_guard(file: str) -> bool:
    """Say whether the script's running statement is one that an import would skip."""
    lines = [f.lineno for f in inspect.stack(0) if (f.filename, f.function) == (file, "<module>")]
    return not lines or any(
        isinstance(node, ast.If)
        and "__name__" in ast.unparse(node.test)
        and node.lineno <= lines[-1] <= (node.end_lineno or 0)
        for node in ast.parse("".join(linecache.getlines(file))).body
    )


class RewardFunctions:
    """Rewards that are called in this process, so closures and a notebook's state work."""

    def __init__(self, given: Any) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        several = given if isinstance(given, list | tuple) else [] if given is None else [given]
        self.names = [self._add(each) if callable(each) else each for each in several]
        """All that were given, for the option."""

    def _add(self, function: Callable[..., Any]) -> str:
        own = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        name = own.strip("<>")
        name += f"_{len(self._functions) + 1}" * (name in self._functions)
        self._functions[name] = function
        return f"{IN_CALLER}:{name}"

    def __call__(self, request: tuple[str, dict[str, Any]]) -> Any:
        name, fields = request
        if (function := self._functions.get(name)) is None:
            raise ShoalError(f"the reward {name} is a Python function; give it again as reward=.")
        if "completion_ids" not in inspect.signature(function).parameters:
            del fields["completion_ids"]
        try:
            if not inspect.iscoroutine(scores := function(**fields)):
                return scores
            with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs a loop.
                return thread.submit(asyncio.run, scores).result()
        except Exception as error:
            raise ShoalError(
                f"the reward {name} raised {type(error).__name__}: {error!s:.300}; correct it, and "
                "call again."
            ) from error
