"""Reads a command's options off its dataclass."""

import dataclasses
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

T = TypeVar("T")

Positional = Annotated[T, "positional"]
"""Given without a name."""
Repeated = Annotated[T, "repeated"]
"""A tuple to which each use of the option adds. Otherwise the last use counts."""

# What the help calls a text, by the last word of the option's name.
_VALUE_NAMES = {
    word: name
    for name, words in {
        "PATH": "data out lexicon since deltas",
        "FILE": "config file cert key",
        "RUN|MODEL": "from teacher",
        "FIELD": "field",
        "COLUMN": "label weight by time user item keep leak embeddings",
        "NAME": "preset device encoding card tokenizer template architecture ops slots names host",
        "LAYOUT": "layout",
        "PATTERN": "train",
        "FILE.py:NAME": "reward",
        "FILE.py:CLASS": "recipe",
        "FILE:COLUMN": "join",
        "NAME=KIND": "columns",
        "HOST:PORT,...": "status",
    }.items()
    for word in words.split()
} | {"branch_from": "CHECKPOINT", "history": "USER:ITEM", "servers": "N|HOST:PORT,..."}


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


@dataclass(frozen=True)
class Option:
    key: str
    """Its name in a config file, such as optim.weight_decay."""
    owner: type
    """The dataclass of which it is a field."""
    item: Any
    """The type of its value, or of each of its values."""
    is_list: bool
    is_optional: bool
    """Whether None is one of its values."""
    marks: tuple[object, ...]
    value: Any
    """Its default, or dataclasses.MISSING if it must be given."""
    text: str = ""
    """What it does. Only `sections_of` fills it in, since it is read from the source."""

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def is_positional(self) -> bool:
        return "positional" in self.marks

    @property
    def is_required(self) -> bool:
        return self.value is dataclasses.MISSING

    @property
    def is_switch(self) -> bool:
        return self.item is bool and not (self.is_list or self.is_optional)

    @property
    def flag(self) -> str:
        return self.name.upper() if self.is_positional else flag_of(self.key)

    @property
    def off_flag(self) -> str:
        """What turns a switch off, such as --mask.no-phrases."""
        return flag_of(f"{self.key.removesuffix(self.name)}no_{self.name}")

    @property
    def choices(self) -> tuple[Any, ...]:
        if self.item is bool:
            return True, False
        return typing.get_args(self.item) if typing.get_origin(self.item) is Literal else ()

    @property
    def alone(self) -> Any:
        """What it means without a value, or None if it needs one."""
        may_be_alone = (self.item is bool and not self.is_list) or self.key == "recompute"
        return self.choices[0] if may_be_alone and self.choices else None

    @property
    def values(self) -> str:
        """What follows its name, such as N, PATH... or nf4|fp8."""
        if self.is_switch or self.is_positional:
            return "..." * self.is_list
        word = _VALUE_NAMES.get(self.name) or _VALUE_NAMES.get(self.name.rpartition("_")[2], "TEXT")
        one = "|".join(map(str, self.choices)) or {int: "N", float: "X"}.get(self.item, word)
        return f"[{one}]" if self.alone is not None else one + "..." * self.is_list

    @property
    def default(self) -> str:
        """Its default as one would type it, or "" if it is unset."""
        if self.is_switch and not self.is_required:
            return "on" if self.value else "off"
        if self.is_required or self.value is None:
            return ""
        items = self.value if isinstance(self.value, tuple | list) else [self.value]
        return " ".join(f"{each:.12g}" if isinstance(each, float) else str(each) for each in items)


def options_of(config: Any, prefix: str = "") -> list[Option]:
    """Return the options of a dataclass, or of an instance, whose values are then the defaults."""
    owner = config if isinstance(config, type) else type(config)
    hints, options = typing.get_type_hints(owner, include_extras=True), []
    for field in (field for field in dataclasses.fields(owner) if field.init):
        hint, marks, value = hints[field.name], [], getattr(config, field.name, field.default)
        if value is dataclasses.MISSING and field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        if typing.get_origin(hint) is Annotated:
            hint, *marks = typing.get_args(hint)
        if dataclasses.is_dataclass(hint):
            group = hint if value is dataclasses.MISSING else value
            options += options_of(group, f"{prefix}{field.name}.")
            continue
        is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
        kinds = typing.get_args(hint) if is_union else (hint,)
        kind = next(each for each in kinds if each is not types.NoneType)
        is_list = typing.get_origin(kind) in (tuple, list)
        item, key = typing.get_args(kind)[0] if is_list else kind, prefix + field.name
        options.append(
            Option(key, owner, item, is_list, types.NoneType in kinds, tuple(marks), value)
        )
    return options
