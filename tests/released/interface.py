"""Describes the public interface. Run at a release, it prints that release's interface.json."""

import contextlib
import importlib
import inspect
import io
import json
import os
import pkgutil
import re
from unittest import mock

import shoal
from shoal.cli.entry import run

RECIPES = ("gpt", "ernie", "ctr", "fno")
COMMANDS = (
    *(f"train {recipe}" for recipe in RECIPES),
    *("prepare", "eval", "generate", "predict", "export", "report", "serve", "doctor"),
)


def arguments(function):
    """Each as text, with its default if that is a plain value."""

    def text(parameter):
        plain = isinstance(parameter.default, int | float | str | None)
        default = f"={parameter.default!r}" if plain else "=..."
        named = "*" * (parameter.kind is parameter.KEYWORD_ONLY) + parameter.name
        return named + default * (parameter.default is not parameter.empty)

    return list(map(text, inspect.signature(function).parameters.values()))


def signatures(module):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        members = {name: value} if inspect.isfunction(value) else {}
        for kind in value.__mro__[::-1] if inspect.isclass(value) else ():
            for member, function in vars(kind).items() if "shoal" in kind.__module__ else ():
                if inspect.isfunction(function) and (member[0] != "_" or member == "__init__"):
                    members[f"{name}.{member}"] = function
        found |= {name: [], **{key: arguments(each) for key, each in members.items()}}
    return found


def options(command):
    with (
        mock.patch.dict(os.environ, COLUMNS="80"),  # Wider help comes in two columns.
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.suppress(SystemExit),
    ):
        run([*command.split(), "--help"])
    return sorted(set(re.findall(r"(?m)^\W{1,3}(--\w[\w.-]+)", out.getvalue())))


if __name__ == "__main__":
    names = [each.name for each in pkgutil.walk_packages(shoal.__path__, "shoal.")]
    public = ["shoal", *(name for name in names if "._" not in name)]
    modules = {name: signatures(importlib.import_module(name)) for name in public}
    print(json.dumps({"modules": modules, "commands": {c: options(c) for c in COMMANDS}}))
