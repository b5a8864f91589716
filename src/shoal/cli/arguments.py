"""Parses a command's options into its dataclass."""

import dataclasses
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from typing import Any, TypeVar

import tyro

from shoal.errors import ShoalError, _suggest

Options = TypeVar("Options")


def _options(kind: Any, prefix: str = "--") -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(kind):
        name = prefix + field.name.replace("_", "-")
        if dataclasses.is_dataclass(field.type):
            yield from _options(field.type, f"{name}.")
        else:
            yield name, field.type
            if field.type is bool:
                yield f"{prefix}no-{name.removeprefix(prefix)}", bool


def with_values(arguments: Sequence[str], meanings: Mapping[str, str]) -> list[str]:
    """Spell out what each of these options means when it stands alone."""
    spelled = []
    for argument, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        meaning = meanings.get(argument.replace("_", "-"))
        spelled += [argument, meaning] if meaning and following.startswith("-") else [argument]
    return spelled


def taken_out(arguments: Sequence[str], names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split the arguments into these options, with one value each, and the others."""
    taken, rest, awaits = list[str](), list[str](), False
    for word in arguments:
        is_named = word.split("=")[0].replace("_", "-") in names
        (taken if is_named or (awaits and not word.startswith("--")) else rest).append(word)
        awaits = is_named and "=" not in word
    return taken, rest


def _require_known(arguments: Sequence[str], kind: Any, command: str) -> None:
    known = [*dict(_options(kind)), "--help"]
    for argument in arguments:
        name = argument.split("=")[0].replace("_", "-")
        if re.fullmatch(r"--[\w.-]+", name) and name not in known:
            nested = [option for option in known if option.endswith(f".{name[2:]}")]
            longer = [option for option in known if option.startswith(f"{name}-")]
            cure = _suggest([*nested, *longer, name][0], known)
            if not cure.endswith("?"):
                cure = f"shoal {command} --help lists them."
            raise ShoalError(f"shoal {command} has no option {name}; {cure}")


def parse(kind: type[Options], arguments: Sequence[str], command: str, **default: Any) -> Options:
    """Return the options of `shoal COMMAND`.

    Its help ends the process, and a mistake is a ShoalError.
    """
    _require_known(arguments, kind, command)
    truths = {name: "True" for name, hint in _options(kind) if hint == bool | None}
    arguments, complaint = with_values(arguments, truths), io.StringIO()
    try:
        with redirect_stderr(complaint):
            return tyro.cli(kind, args=arguments, prog=f"shoal {command}", **default)
    except SystemExit as leaving:
        if not leaving.code:
            raise
    raise ShoalError(f"{_unboxed(complaint.getvalue())}; see shoal {command} --help.")


def _unboxed(panel: str) -> str:
    """Return the text of tyro's panel on one line, less its title and its pointer to the help."""
    rows = re.sub(r"\x1b\[[0-9;]*m", "", panel).split("For full helptext")[0].splitlines()
    return " ".join(re.sub("[│─]", " ", " ".join(rows[1:])).split()).rstrip(".")
