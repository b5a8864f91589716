"""CoNLL files, with a word and its tag on each line; and between such tags and spans."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from shoal.data import open_text, plain_suffix, require_text
from shoal.errors import ShoalError

# Besides BIO, it takes the letters that BIOES, BILOU and BMES add.
_TAG = re.compile(r"O|([BIESLUM])[-_](\S.*)", re.IGNORECASE)
_UNSPACED = re.compile(
    r"[\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]"
)
# Most lines decide, so that one damaged number is named and does not turn the others into words.
_NUMBER, _NUMBERED_SHARE = re.compile(r"\d+(\.0+)?"), 0.75
_CHUNK = re.compile(r"[BI]-(NP|VP|PP|ADVP|ADJP)")
# CoNLL-U has lines for contractions and for empty nodes, and keeps entities in its last column.
_PART_OF_WORD = re.compile(r"[0-9]+[-.][1-9][0-9]*")
_CONLLU_COLUMNS, _IN_MISC = 10, re.compile(r"(?:^|\|)(?:NER?|name)=([^|]+)", re.IGNORECASE)
_LONGEST_LINE, _OPENING_LINES = 1 << 26, 50


class Span(NamedTuple):
    start: int
    end: int
    label: str
    where: Callable[[], str]
    is_headless: bool = False
    """Whether it opens a sentence with an I, as when a corpus was cut inside an entity."""


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    lines: list[int]


def numbered_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            require_text(line, path, number)
            if len(line) == _LONGEST_LINE:
                raise ShoalError(
                    f"{path}, line {number} is over {_LONGEST_LINE:,} characters; cut it."
                )
            yield number, line.removesuffix("\n")


def _fields(line: str) -> list[str]:
    return re.findall(r"[^ \t]+", line)


def _is_comment(line: str) -> bool:
    return line.startswith(("# ", "#\t")) and not _TAG.fullmatch(_fields(line)[-1])


def _numbered_fields(line: str) -> list[str]:
    """Cut a numbered word's line. With tabs between the columns, a word may have a space."""
    fields = [each.strip() for each in line.strip().split("\t")]
    fields = fields if len(fields) > 2 else _fields(line)
    if len(fields) == _CONLLU_COLUMNS and not _TAG.fullmatch(fields[-1]):
        fields[-1] = match[1] if (match := _IN_MISC.search(fields[-1])) else fields[-1]
    return fields


def _tag_column(path: Path, encoding: str | None) -> int | None:
    """Return the column of the tags, if the first one numbers the words."""
    opening = (line for _, line in islice(numbered_lines(path, encoding), _OPENING_LINES))
    every = [_numbered_fields(line) for line in opening if line.strip() and not _is_comment(line)]
    every = [row for row in every if not _PART_OF_WORD.fullmatch(row[0])]
    rows = [row for row in every if _NUMBER.fullmatch(row[0])]
    has_words = any(len(row) > 2 or not _TAG.fullmatch(row[-1]) for row in rows if row[1:])
    if not has_words or len(rows) <= _NUMBERED_SHARE * len(every):
        return None
    columns = list(zip(*rows, strict=False))
    tagged = [n for n, tags in enumerate(columns) if n > 1 and all(map(_TAG.fullmatch, tags))]
    # GermEval has the outer entities, and then any that lie within those.
    is_nested = tagged == [2, 3] and not any(map(_CHUNK.fullmatch, columns[2]))
    return tagged[0 if is_nested else -1] if tagged else -1


def is_conll(path: Path, encoding: str | None) -> bool:
    if (suffix := plain_suffix(path)) in (".parquet", ".json", ".jsonl", ".ndjson", ".csv"):
        return False
    lines = (_fields(line) for _, line in islice(numbered_lines(path, encoding), _OPENING_LINES))
    tagged = [len(each) > 1 and bool(_TAG.fullmatch(each[-1])) for each in lines if each]
    is_named = suffix in (".conll", ".conllu", ".bio", ".iob", ".iob2")
    return is_named or 2 * sum(tagged) > len(tagged) or (_tag_column(path, encoding) or 0) > 0


def sentences(path: Path, encoding: str | None) -> Iterator[Sentence]:
    column = _tag_column(path, encoding)
    sentence = Sentence([], [], [])
    for number, line in numbered_lines(path, encoding):
        fields = _fields(line)
        if not fields or fields[0] == "-DOCSTART-":
            if sentence.words:
                yield sentence
            sentence = Sentence([], [], [])
            continue
        if _is_comment(line) and not sentence.words:
            continue
        if column is not None:
            if _PART_OF_WORD.fullmatch((fields := _numbered_fields(line))[0]):
                continue
            if len(fields) < 2 or not (fields[1] and _NUMBER.fullmatch(fields[0])):
                raise ShoalError(
                    f"{path}, line {number} is not a word after its number, as the first lines "
                    "are; mend it."
                )
            fields = [fields[1], *fields[2:][column - 2 if column > 0 else -1 :][:1]]
        is_tagged = bool(_TAG.fullmatch(fields[-1]))
        fields = [" ", *fields] if is_tagged and not fields[1:] and line[0].isspace() else fields
        sentence.words.append(fields[0])
        sentence.tags.append(fields[-1] if fields[1:] else "")
        sentence.lines.append(number)
    if sentence.words:
        yield sentence


def joined(words: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """Return the text, with no spaces in Chinese or Japanese, and each word's place in it."""
    is_spelled_out = all(len(word) == 1 for word in words) and any(map(_UNSPACED.match, words))
    parts, places, end = list[str](), [], 0
    for word in words:
        is_spaced = parts and not (is_spelled_out or _UNSPACED.search(parts[-1][-1:] + word[:1]))
        parts.append(f" {word}" if is_spaced else word)
        end += len(parts[-1])
        places.append((end - len(word), end))
    return "".join(parts), places


def spans_of(
    tags: Sequence[object], places: Sequence[tuple[int, int]], wheres: Sequence[Callable[[], str]]
) -> list[Span]:
    spans, unfinished = list[Span](), None
    for number, (tag, (start, end), where) in enumerate(zip(tags, places, wheres, strict=True)):
        if not isinstance(tag, str) or (match := _TAG.fullmatch(tag)) is None:
            problem = "no tag" if tag == "" else f"the tag {tag!r:.50}"
            raise ShoalError(f"{where()} has {problem}; write O, B-TYPE or I-TYPE after each word.")
        letter, label = tag[0].upper(), match[2]
        if letter in "BSU" or (letter != "O" and not number):
            spans.append(Span(start, end, label, where, letter not in "BSU"))
        elif letter != "O":
            if label.casefold() != unfinished:
                cure = f"begin each entity with B-{label}."
                raise ShoalError(f"{where()}: {tag} follows {tags[number - 1]}; {cure}")
            spans[-1] = spans[-1]._replace(end=end)
        unfinished = label.casefold() if letter in "BIM" else None
    return spans


def about_headless(where: str, count: int) -> str:
    others = f", and so do {count - 1:,} more" if count > 1 else ""
    return f"{where} opens a sentence with an I- tag{others}; that is read as B-"
