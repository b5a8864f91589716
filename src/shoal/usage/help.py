"""Writes a command's --help.

An option's text is the docstring under its field. A dataclass may arrange its options:

- `COMMON`, the keys of those that come first;
- `SECTIONS`, for each heading the keys under it, which add to those of its base classes;
- `help_notes()`, for some keys a further sentence, such as the rule for a default;
- `settled_for_help()`, itself with the defaults filled in that follow from other options.
"""

import ast
import dataclasses
import inspect
import re
import shutil
import textwrap
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from shoal.usage.options import Option, flag_of, options_of

_MOST_COMMON, _INDENT, _WIDEST = 10, 32, 110


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    options: list[Option]


def summary_of(kind: type) -> str:
    """Return a class's docstring, unless it has only the signature that dataclasses writes."""
    text = inspect.cleandoc(kind.__doc__ or "")
    return "" if text.startswith(f"{kind.__name__}(") else text


@cache
def _field_texts(kind: type) -> dict[str, str]:
    """Return the docstring under each field that this class defines, or the comment beside it."""
    try:
        source = textwrap.dedent(inspect.getsource(kind))
        definition = ast.parse(source).body[0]
    except (OSError, TypeError, SyntaxError):  # As for a class from a notebook.
        return {}
    assert isinstance(definition, ast.ClassDef)
    texts, lines, body = {}, source.encode().splitlines(), definition.body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            beside = lines[(node.end_lineno or 1) - 1][node.end_col_offset :].decode()
            text = re.sub(r"# *(type:|noqa).*", "", beside).lstrip(" #")
            match following:
                case ast.Expr(ast.Constant(str(docstring))):
                    text = docstring
            texts[node.target.id] = " ".join(text.split())
    return texts


def _text_of(option: Option) -> str:
    """Return an option's text. A field that only changes a default keeps that of its base."""
    field = next(each for each in dataclasses.fields(option.owner) if each.name == option.name)
    bases = filter(dataclasses.is_dataclass, option.owner.__mro__)
    texts = (_field_texts(base).get(option.name) for base in bases)
    return field.metadata.get("help") or next(filter(None, texts), "")


def sections_of(config: Any) -> list[Section]:
    """Return the options of a dataclass or an instance, with their texts, under their headings."""
    kind, notes = config if isinstance(config, type) else type(config), {}
    if config is not kind and hasattr(config, "help_notes"):
        config, notes = config.settled_for_help(), config.help_notes()
    left = {
        each.key: replace(each, text=f"{_text_of(each)} {notes.get(each.key, '')}".strip())
        for each in options_of(config)
    }
    listed: dict[str, list[str]] = {}
    for base in reversed(kind.__mro__):
        for title, keys in vars(base).get("SECTIONS", {}).items():
            listed.setdefault(title, []).extend(keys)
    common = getattr(kind, "COMMON", ())
    placed = {*common, *(key for keys in listed.values() for key in keys)}
    own = [key for key in left if "." not in key and key not in placed]
    # A command's own options come before those that it shares with others.
    defined = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    own.sort(key=defined.index)
    arguments = [key for key in own if left[key].is_positional]
    first = [*own[: _MOST_COMMON // 2], *common][:_MOST_COMMON] if common else []
    titled = {"Arguments": arguments, "Common options": first}
    titled |= {"This recipe's other options" if common else "Options": own} | listed
    sections = [
        Section(title, "", [left.pop(key) for key in keys if key in left])
        for title, keys in titled.items()
    ]
    for group in dict.fromkeys(key.partition(".")[0] for key in left):
        options = [each for key, each in left.items() if key.partition(".")[0] == group]
        # The first sentence of a group's docstring is its heading.
        title, _, text = " ".join(summary_of(options[0].owner).split()).partition(". ")
        title = title.rstrip(".") or group.capitalize()
        if above := [flag_of(key) for key in first if key.startswith(f"{group}.")]:
            title += f", beside {' and '.join(above)} above"
        sections.append(Section(title, text, options))
    return [section for section in sections if section.options]


def _call_of(option: Option) -> str:
    if option.is_switch and option.value is True:
        return f"{option.flag}, {option.off_flag}"
    return f"{option.flag}{' ' * (not option.is_positional)}{option.values}".rstrip()


def _wrapped(text: str, width: int, first: str = "", indent: int = 0) -> str:
    return textwrap.fill(
        text,
        width,
        initial_indent=first.ljust(indent),
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
        break_long_words=False,
    ).replace("\N{NO-BREAK SPACE}", " ")


def _entry(option: Option, width: int) -> str:
    call, note = f"  {_call_of(option)}  ", ""
    if option.is_required and not option.is_positional:
        note = "(required)"
    elif option.default and not (option.is_switch and option.value is False):
        note = f"(default: {option.default})".replace(" ", "\N{NO-BREAK SPACE}")
    if not (text := f"{option.text} {note}".strip()):
        return call.rstrip()
    if len(call) > _INDENT:
        return f"{call.rstrip()}\n{_wrapped(text, width, '', _INDENT)}"
    return _wrapped(text, width, call, _INDENT)


def help_of(command: str, summary: str, sections: list[Section]) -> str:
    """Return the text of `shoal COMMAND --help`."""
    width = min(max(shutil.get_terminal_size((100, 0)).columns, 60), _WIDEST)
    options = [option for section in sections for option in section.options]
    needed = [_call_of(option) for option in options if option.is_required]
    parts = [" ".join(["usage: shoal", command, *needed, "[options]"])]
    # An indented paragraph is an example, whose lines stay as they are.
    parts += [
        paragraph if paragraph.startswith(" ") else _wrapped(paragraph, width)
        for paragraph in summary.split("\n\n")
    ]
    for section in sections:
        lines = [f"{section.title}:", _wrapped(section.text, width, "", 2)]
        lines += [_entry(option, width) for option in section.options]
        parts.append("\n".join(filter(None, lines)))
    return "\n\n".join(filter(None, parts))
