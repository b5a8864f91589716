"""Configs as nested dictionaries and TOML files, and the differences between two of them."""

import dataclasses
import re
import tomllib
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from shoal.data import read_text
from shoal.errors import ShoalError, _one_of
from shoal.usage import options_of, refuse_unknown

Config = TypeVar("Config")

_LONGEST_FILE = 1 << 26
_WORDS = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}


def read_toml(path: Path) -> dict[str, Any]:
    """Return the file's tables, with keys spelled as fields: `Top-K` and `top_k` are the same."""
    try:
        return _as_fields(tomllib.loads(read_text(path, _LONGEST_FILE)), path)
    except (ValueError, RecursionError) as error:
        raise ShoalError(f"{path} is not valid TOML: {error}; correct that line.") from None


def _as_fields(table: Mapping[str, Any], path: Path) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in table.items():
        if (name := re.sub(r"[ -]", "_", key.strip().lower())) in fields:
            raise ShoalError(f"{path} sets {name} twice; keep one.")
        fields[name] = _as_fields(value, path) if isinstance(value, dict) else value
    return fields


def to_table(config: Any) -> dict[str, Any]:
    """Return the options that are set."""
    return dataclasses.asdict(config, dict_factory=lambda f: {k: v for k, v in f if v is not None})


def updated(config: Config, table: Mapping[str, Any], source: Path, prefix: str = "") -> Config:
    """Return `config` with the table's values, which came from `source`, checked against their
    types.
    """
    if not prefix:
        refuse_unknown([*_unknown(config, table)], config, "toml", f"{source} has the unknown key")
    hints, changes = typing.get_type_hints(type(config)), {}
    for key, value in table.items():
        if dataclasses.is_dataclass(hints[name := _field_names(config)[key]]):
            changes[name] = updated(getattr(config, name), value, source, f"{prefix}{name}.")
        else:
            changes[name] = _typed(value, hints[name], f"{source}: {prefix}{name}")
    try:
        return dataclasses.replace(config, **changes)  # type: ignore[type-var]
    except ShoalError as error:
        raise ShoalError(f"{source}: {error}") from None


def _field_names(config: Any) -> dict[str, str]:
    """Return each field's name by its keys. A file's arrive in lower case."""
    names = [field.name for field in dataclasses.fields(config)]
    return {name.lower(): name for name in names} | {name: name for name in names}


def _unknown(config: Any, table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys that are no option, such as a group's name with a single value."""
    names = _field_names(config)
    for key, value in table.items():
        if key not in names:
            yield prefix + key
        elif dataclasses.is_dataclass(group := getattr(config, names[key])):
            is_table = isinstance(value, dict)
            yield from _unknown(group, value, f"{prefix}{key}.") if is_table else [prefix + key]


def dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested table's values by names such as optim.lr."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        is_group = isinstance(value, dict)
        flat |= dotted(value, f"{prefix}{name}.") if is_group else {prefix + name: value}
    return flat


def checked(kind: type, table: Mapping[str, Any], function: str) -> dict[str, Any]:
    """Return a table of the keywords that `function` got, in the types of the dataclass `kind`."""
    known, given = {option.key: option for option in options_of(kind)}, dotted(table)
    refuse_unknown(
        [k for k in given if k not in known], kind, "python", f"{function} has no option"
    )
    result: dict[str, Any] = {}
    for key, value in given.items():
        option, group = known[key], result
        for name in key.split(".")[:-1]:
            group = group.setdefault(name, {})
        hint = types.GenericAlias(tuple, (option.item, ...)) if option.is_list else option.item
        group[option.name] = None if value is None else _typed(value, hint, key)
    return result


def overlaid(config: Config, table: Mapping[str, Any]) -> Config:
    """Return `config` with the values of a table that has been checked."""
    groups = {k: overlaid(getattr(config, k), v) for k, v in table.items() if isinstance(v, dict)}
    return dataclasses.replace(config, **{**table, **groups})  # type: ignore[type-var]


def _typed(value: Any, kind: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _typed(value, arguments[0], where)
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_typed(item, arguments[0], where) for item in items)
    if origin is Literal:
        if value not in arguments:
            raise ShoalError(f"{where} is {value!r}; use {_one_of(arguments)}.")
        return value
    if kind in _WORDS and type(value) is not kind and (kind, type(value)) != (float, int):
        raise ShoalError(f"{where} is {value!r}; use {_WORDS[kind]}.")
    return kind(value)


def leaves(config: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from ((f"{field.name}.{name}", leaf) for name, leaf in leaves(value))
        else:
            yield field.name, value


def differences(old: Any, new: Any) -> dict[str, str]:
    """Describe each dotted field that differs, as in "--batch was 8 and is now 4"."""
    return {
        name: f"--{name.replace('_', '-')} was {'not set' if was is None else was} and is now {now}"
        for (name, was), (_, now) in zip(leaves(old), leaves(new), strict=True)
        if was != now
    }
