"""Reads texts with their labels or their entities."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from shoal.data import plain_suffix
from shoal.data.tabular import Row, column_name, lacking, rows_in
from shoal.errors import ShoalError
from shoal.recipes.ernie import conll
from shoal.recipes.ernie.config import ErnieConfig
from shoal.recipes.ernie.conll import Span
from shoal.recipes.ernie.exports import flattened, tag_names

_FIELDS_OF_SPANS = ("spans", "entities", "labels", "tags", "ner_tags")
_FIELDS_OF_WORDS = ("tokens", "words")
_KEYS = (
    ("start", "start_offset"),
    ("end", "end_offset"),
    ("label", "labels", "type", "entity_group"),
)
_EXAMPLE = 'write them like [{"start": 0, "end": 5, "label": "PER"}] or [[0, 5, "PER"]].'


class Example(NamedTuple):
    row: Row
    texts: tuple[str, ...]
    answers: Callable[[], list[Span]]
    """Its entities; or its class, as one empty span. It raises an error if it has no sound ones."""
    words: list[tuple[int, int]] | None = None
    """Their places, if the text came as words."""
    is_labelled: bool = True


def examples_in(
    files: Sequence[Path], config: ErnieConfig, labelled: bool = True
) -> Iterator[Example]:
    """Read the files' examples.

    Unless they must be `labelled`, empty rows count, and a .txt file has a text on each line.
    """
    field, encoding = column_name(config.text_field), config.encoding
    wanted = [column_name(n) for n in (config.text_field, config.pair_field, config.label) if n]
    for path in files:
        is_plain = plain_suffix(path) == ".txt" and not _has_header(path, field, encoding)
        if config.task == "tag" and ((is_plain and labelled) or conll.is_conll(path, encoding)):
            yield from (_of_sentence(path, each) for each in conll.sentences(path, encoding))
            continue
        rows, names = rows_in(path, wanted, encoding), tag_names(path)
        if is_plain and not labelled and not config.pair_field:
            lines = conll.numbered_lines(path, encoding)
            rows = (Row({field: line}, partial(_line, path, number)) for number, line in lines)
        for row in rows:
            if not (labelled and all(map(_is_empty, row.cells.values()))):
                yield _of_row(row, config, names)


def _has_header(path: Path, field: str, encoding: str | None) -> bool:
    first = next(conll.numbered_lines(path, encoding), (1, ""))[1].split("\t")
    return field in map(column_name, first) and not conll.is_conll(path, encoding)


def _line(path: Path, number: int) -> str:
    return f"{path}, line {number}"


def _is_empty(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _of_sentence(path: Path, sentence: conll.Sentence) -> Example:
    text, places = conll.joined(sentence.words)
    wheres = [partial(_line, path, number) for number in sentence.lines]
    answers = partial(conll.spans_of, sentence.tags, places, wheres)
    return Example(Row({}, wheres[0]), (text,), answers, places, any(sentence.tags))


def cell(row: Row, name: str, option: str) -> Any:
    if column_name(name) not in row.cells:
        raise lacking(row.where(), name, row.cells, f"name one of those with {option}.")
    return row.cells[column_name(name)]


def _text(value: Any, name: str, row: Row) -> str:
    if isinstance(value, list | dict | bytes):
        raise ShoalError(f"{row.where()}: {name} is {value!a:.50}; give text there.")
    text = value if isinstance(value, str) else "" if _is_empty(value) else str(value)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ShoalError(f"{row.where()} has half of a surrogate pair; mend its \\u escape.")
    return text


def _of_row(row: Row, config: ErnieConfig, names: Mapping[str, Sequence[str]]) -> Example:
    """Make an example of a table's row.

    `names` are those of the numbered tags in each column, as the file gives them.
    """
    field, label, words = config.text_field, column_name(config.label), None
    if config.task == "tag" and label == "label":
        label = next((name for name in (label, *_FIELDS_OF_SPANS) if name in row.cells), label)
    row = flattened(row, label, config.task == "tag")
    if config.task == "tag" and field == "text" and field not in row.cells:
        field = next((n for n in _FIELDS_OF_WORDS if isinstance(row.cells.get(n), list)), field)
    value = cell(row, field, "--text-field")
    if config.task == "tag" and isinstance(value, list):
        value, words = conll.joined([_text(word, field, row) for word in value])
    texts = [_text(value, field, row)]
    if config.pair_field:
        texts.append(_text(cell(row, config.pair_field, "--pair-field"), config.pair_field, row))

    def answers() -> list[Span]:
        given = cell(row, label, "--label")
        if config.task == "classify":
            return [Span(0, 0, _name(_only(given, row), row), row.where)]
        if words is None:
            return _spans(given, texts[0], row)
        if not isinstance(given, list) or len(given) != len(words):
            raise ShoalError(f"{row.where()} has {len(words)} words; give {label} a tag for each.")
        tags = [_tag(each, config.tag_names or names.get(label, ()), row) for each in given]
        return conll.spans_of(tags, words, [row.where] * len(words))

    return Example(row, tuple(texts), answers, words, not _is_empty(row.cells.get(label)))


def _tag(value: Any, names: Sequence[str], row: Row) -> Any:
    if type(value) is not int:
        return value
    if not 0 <= value < len(names):
        raise ShoalError(
            f"{row.where()} has the tag {value}, a number without a name; give all the names in "
            "order, as in --tag-names O B-PER I-PER."
        )
    return names[value]


def _only(labels: Any, row: Row) -> Any:
    """Take a label out of the list in which doccano and Label Studio write it."""
    if isinstance(labels, str) and labels.startswith('{"choices"'):  # As a table's cell has it.
        labels = _literal(labels) or labels
    labels = labels.get("choices", labels) if isinstance(labels, dict) else labels
    if not isinstance(labels, list):
        return labels
    if len(labels) > 1:
        raise ShoalError(f"{row.where()} has the labels {labels!a:.50}; keep one of them.")
    return labels[0] if labels else None


def _literal(text: str) -> Any:
    """Read JSON, or a list as Python prints it. Anything else gives None."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return read(text)
    return None


def _name(value: Any, row: Row) -> str:
    """Name a label. A whole number has one name, whatever its type."""
    if _is_empty(value):
        raise ShoalError(f"{row.where()} has no label; fill it in, or delete the row.")
    name = str(value).lower() if isinstance(value, bool) else _text(value, "its label", row).strip()
    return (
        match[1] if (match := re.fullmatch(r"(-?[0-9]+)[.,]0+", name)) else normalize("NFC", name)
    )


def _spans(given: Any, text: str, row: Row) -> list[Span]:
    if isinstance(given, str) and (read := _literal(given.strip() or "[]")) is not None:
        given = read
    if not isinstance(given, list | tuple | None):
        raise ShoalError(f"{row.where()} has the spans {given!r:.50}; {_EXAMPLE}")
    spans = sorted((_span(each, text, row) for each in given or ()), key=lambda span: span[:2])
    for first, second in pairwise(spans):
        if second.start < first.end:
            raise ShoalError(f"{row.where()}: {first[:3]} overlaps {second[:3]}; keep one of them.")
    return spans


def _is_place(value: Any) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,15}(\.0+)?", str(value).strip()))


def _span(given: Any, text: str, row: Row) -> Span:
    parts, quoted = given, None
    if isinstance(given, Mapping):
        parts = [next((given[key] for key in keys if key in given), None) for keys in _KEYS]
        quoted = given.get("text")
    match parts:
        case [left, right, label] if _is_place(left) and _is_place(right) and not _is_empty(label):
            inside = text[(start := int(float(left))) : (end := int(float(right)))]
        case _:
            raise ShoalError(f"{row.where()} has the span {given!r:.80}; {_EXAMPLE}")
    if not 0 <= start < end <= len(text) or not inside.strip() or quoted not in (None, inside):
        raise ShoalError(
            f"{row.where()}: the span {given!r:.80} covers {inside!r:.50} of {len(text)} "
            "characters; count characters from 0, and end one past the last."
        )
    start, end = end - len(inside.lstrip()), start + len(inside.rstrip())
    return Span(start, end, _name(_only(label, row), row), row.where)
