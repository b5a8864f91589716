"""Parses a command line into the options of a dataclass."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from shoal.errors import ShoalError, _one_of
from shoal.usage import Option, help_of, options_of, refuse_unknown, sections_of, summary_of

Options = TypeVar("Options")

_NAME = re.compile(r"--\w[\w.-]*")
_TRUTHS = {"true": True, "false": False}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub("argument (.*): expected one argument", r"\1 needs a value", message)
        raise ShoalError(f"{message}; see {self.prog} --help.")


def parse(kind: type[Options], arguments: Sequence[str], command: str) -> Options:
    """Return the options of `shoal COMMAND`, for a dataclass that has no groups in it."""
    return kind(**given_options(kind, arguments, command))


def given_options(
    kind: type,
    arguments: Sequence[str],
    command: str,
    defaults: Callable[[dict[str, Any]], Any] | None = None,
    also: type | None = None,
    summary: str = "",
) -> dict[str, Any]:
    """Return only the options that were typed, as a table like a config file's.

    They are those of `kind` and of `also`. A mistake is a ShoalError. --help ends the process, and
    shows as defaults the values of what `defaults` makes of the table. Its `summary` is by default
    the dataclass's docstring.
    """
    kinds = (kind,) if also is None else (also, kind)
    options = [option for each in kinds for option in options_of(each)]
    words, unknown = _normalized(arguments, options)
    refuse_unknown(unknown, kinds, "flag", f"shoal {command} has no option")
    found = vars(_parser(options, command).parse_intermixed_args(words))
    wants_help, table = found.pop("--help", False), dict[str, Any]()
    for key, value in found.items():
        *groups, name = key.split(".")
        inner = table
        for group in groups:
            inner = inner.setdefault(group, {})
        inner[name] = tuple(value) if isinstance(value, list) else value
    if wants_help:
        shown = (*kinds[:-1], defaults(table) if defaults else kind)
        sections = [section for each in shown for section in sections_of(each)]
        print(help_of(command, summary or summary_of(kinds[0]), sections))
        sys.exit(0)
    needed = [each.flag for each in options if each.is_required and each.key not in found]
    if needed:
        raise ShoalError(f"shoal {command} needs {' and '.join(needed)}; see its --help.")
    return table


def _normalized(arguments: Sequence[str], options: list[Option]) -> tuple[list[str], list[str]]:
    """Return the arguments as argparse needs them, and the names among them that are unknown."""
    known = {each.flag: each for each in options}
    known |= {each.off_flag: each for each in options if each.is_switch}
    words, unknown, left = list[str](), list[str](), list(arguments)
    while left and left[0] != "--":
        name, equals, value = (word := left.pop(0)).partition("=")
        if not _NAME.fullmatch(name) or word == "--help":
            words.append(word)
            continue
        following = "--" if equals or not left else left[0]
        if (option := known.get(name := name.replace("_", "-"))) is None:
            unknown.append(name[2:])
        elif option.is_switch and (equals or following.lower() in _TRUTHS):
            is_on = _value_of(option, value if equals else left.pop(0)) == (name == option.flag)
            name, equals, value = option.flag if is_on else option.off_flag, "", ""
        elif option.alone is None and not option.is_list and re.match("-[^-]|---", following):
            equals, value = "=", left.pop(0)  # Such as -1e-3, which argparse takes for an option.
        words.append(name + equals + value)
    return words + left, unknown


def _parser(options: list[Option], command: str) -> _Parser:
    parser = _Parser(
        f"shoal {command}", "", add_help=False, allow_abbrev=False, conflict_handler="resolve"
    )
    add = partial(parser.add_argument, default=argparse.SUPPRESS)
    add("-h", "--help", dest="--help", action="store_true")
    for option in options:
        read = partial(_value_of, option)
        if option.is_positional and option.is_list:
            add(option.key, nargs="*", type=read, default=())
        elif option.is_positional:
            add(option.key, nargs="?", type=read)
        elif option.is_switch:
            add(option.flag, dest=option.key, action="store_true")
            add(option.off_flag, dest=option.key, action="store_false")
        elif option.is_list:
            action = "extend" if "repeated" in option.marks else "store"
            add(option.flag, dest=option.key, type=read, nargs="*", action=action)
        elif option.alone is not None:
            add(option.flag, dest=option.key, type=read, nargs="?", const=option.alone)
        else:
            add(option.flag, dest=option.key, type=read)
    return parser


def _value_of(option: Option, word: str) -> Any:
    if word == "None" and option.is_optional and not option.is_list:
        return None
    choices = _TRUTHS if option.item is bool else {str(each): each for each in option.choices}
    try:
        if choices:
            return choices[word.lower() if option.item is bool else word]
        return option.item(word)
    except (KeyError, ValueError):
        numbers = {int: "a whole number", float: "a number"}
        wanted = _one_of(option.choices) if choices else numbers.get(option.item, "another value")
        raise ShoalError(f"{option.flag} is {word!r}; use {wanted}.") from None
