"""Reads text, with the spans and the dialogue turns that records may have."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal.data.text import has_records, pieces_of, record_text, records, text_blocks, text_files
from shoal.errors import ShoalError

Span = tuple[int, int]

_TURN_FIELDS = ("turns", "messages", "conversations")


class Passage(NamedTuple):
    """A bounded part of a document, or of a turn."""

    text: str
    spans: list[Span]
    starts_document: bool
    starts_turn: bool
    role: int | None
    """0 for whoever spoke first, 1 for the others, and None outside a dialogue."""


class Documents:
    def __init__(
        self, paths: Sequence[str | Path], field: str, encoding: str | None = None
    ) -> None:
        self.paths, self.encoding = [Path(path) for path in paths], encoding
        self.files, self.field, self.empty = text_files(self.paths), field, 0

    def __iter__(self) -> Iterator[Passage]:
        self.empty, with_text = 0, set()
        for file in self.files:
            for parts in self._documents(file):
                first = True
                for blocks, spans, role in parts:
                    for passage in _passages(blocks, spans, role):
                        yield passage._replace(starts_document=first)
                        first = False
                        with_text.add(file)
                self.empty += first
            if file in self.paths and file not in with_text:
                raise ShoalError(f"{file} is empty; give a file that has text in it.")
        if not with_text:
            raise ShoalError(f"the files in {self.paths[0]} are all empty; give some with text.")

    def _documents(
        self, file: Path
    ) -> Iterator[list[tuple[Iterable[str], list[Span], int | None]]]:
        if not has_records(file):
            yield [(text_blocks(file, self.encoding), [], None)]
            return
        for record, where in records(file, [self.field, "spans", *_TURN_FIELDS], self.encoding):
            name = next((name for name in _TURN_FIELDS if record.get(name) is not None), None)
            if name is None:
                text = record_text(record, self.field, where)
                yield [([text], _spans(record, text, where), None)]
            else:
                yield [([text], spans, role) for text, spans, role in _turns(record[name], where)]


def _passages(blocks: Iterable[str], spans: list[Span], role: int | None) -> Iterator[Passage]:
    start = 0
    for text, _ in pieces_of(blocks):
        stop = start + len(text)
        inside = [(max(a - start, 0), b - start) for a, b in spans if a < stop and b > start]
        yield Passage(text, inside, False, role is not None and start == 0, role)
        start = stop


def _spans(record: dict[str, Any], text: str, where: str) -> list[Span]:
    spans, listed = [], record.get("spans") or []
    for span in listed if isinstance(listed, list) else [listed]:
        pair: Any = [span.get("start"), span.get("end")] if isinstance(span, dict) else span
        numbers = isinstance(pair, list) and [type(bound) for bound in pair[:2]] == [int, int]
        if not numbers or not 0 <= pair[0] < pair[1] <= len(text):
            raise ShoalError(
                f"{where} has the span {span!r:.60}; write [start, end] in characters from 0, "
                f"within the text's {len(text)}."
            )
        spans.append((pair[0], pair[1]))
    return spans


def _turns(turns: Any, where: str) -> Iterator[tuple[str, list[Span], int]]:
    if not isinstance(turns, list) or not all(isinstance(turn, str | dict) for turn in turns):
        raise ShoalError(f'{where} has turns that are not a list; write "turns": ["...", "..."].')
    speakers = []
    for number, turn in enumerate(turns):
        turn = {"text": turn} if isinstance(turn, str) else turn
        field = next((name for name in ("content", "value") if name in turn), "text")
        speaker = next(
            (turn[name] for name in ("role", "speaker", "from") if name in turn), number % 2
        )
        text = record_text(turn, field, f"{where}, turn {number + 1}")
        if speaker != "system":
            speakers.append(speaker)
        yield text, _spans(turn, text, where), int(speaker != [*speakers, None][0])
