"""Parses a command's options into its dataclass."""

import dataclasses
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from typing import Any, TypeVar

import tyro

from shoal.errors import ShoalError, _suggest

Options = TypeVar("Options")


def _option_names(kind: Any, prefix: str = "--") -> Iterator[str]:
    for field in dataclasses.fields(kind):
        name = prefix + field.name.replace("_", "-")
        if dataclasses.is_dataclass(field.type):
            yield from _option_names(field.type, f"{name}.")
        else:
            yield name


def _require_known(arguments: Sequence[str], kind: Any, command: str) -> None:
    known = [*_option_names(kind), "--help"]
    for argument in arguments:
        name = argument.split("=")[0].replace("_", "-")
        if re.fullmatch(r"--[\w.-]+", name) and name not in known:
            nested = [option for option in known if option.endswith(f".{name[2:]}")]
            cure = _suggest(nested[0] if nested else name, known)
            if not cure.endswith("?"):
                cure = f"shoal {command} --help lists them."
            raise ShoalError(f"shoal {command} has no option {name}; {cure}")


def parse(kind: type[Options], arguments: Sequence[str], command: str, **default: Any) -> Options:
    """The options of `shoal COMMAND`. Its help ends the process, and a mistake is a ShoalError."""
    _require_known(arguments, kind, command)
    complaint = io.StringIO()
    try:
        with redirect_stderr(complaint):
            return tyro.cli(kind, args=arguments, prog=f"shoal {command}", **default)
    except SystemExit as leaving:
        if not leaving.code:
            raise
    raise ShoalError(f"{_unboxed(complaint.getvalue())}; see shoal {command} --help.")


def _unboxed(panel: str) -> str:
    """The text of tyro's panel on one line, less its title and its pointer to the help."""
    rows = re.sub(r"\x1b\[[0-9;]*m", "", panel).split("For full helptext")[0].splitlines()
    return " ".join(re.sub("[│─]", " ", " ".join(rows[1:])).split()).rstrip(".")
