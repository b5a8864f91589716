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


def is_conll(path: Path, encoding: str | None) -> bool:
    if (suffix := plain_suffix(path)) in (".parquet", ".json", ".jsonl", ".ndjson", ".csv"):
        return False
    lines = (_fields(line) for _, line in islice(numbered_lines(path, encoding), _OPENING_LINES))
    tagged = [len(each) > 1 and bool(_TAG.fullmatch(each[-1])) for each in lines if each]
    return suffix in (".conll", ".bio", ".iob") or 2 * sum(tagged) > len(tagged)


def sentences(path: Path, encoding: str | None) -> Iterator[Sentence]:
    sentence = Sentence([], [], [])
    for number, line in numbered_lines(path, encoding):
        fields = _fields(line)
        if not fields or fields[0] == "-DOCSTART-":
            if sentence.words:
                yield sentence
            sentence = Sentence([], [], [])
            continue
        is_tagged = bool(_TAG.fullmatch(fields[-1]))
        if line.startswith("# ") and not (is_tagged or sentence.words):
            continue
        fields = [" ", *fields] if is_tagged and not fields[1:] and line[0].isspace() else fields
        sentence.words.append(fields[0])
        sentence.tags.append(fields[-1] if fields[1:] else "")
        sentence.lines.append(number)
    if sentence.words:
        yield sentence


def joined(words: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """The text, with no spaces in Chinese or Japanese, and each word's place in it."""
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
