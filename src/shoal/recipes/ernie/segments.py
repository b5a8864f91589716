"""Finds the sentences, words, phrases and names of Chinese and English text."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import rjieba

from shoal.data import read_text
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.recipes.ernie.documents import Span

# The strongest boundary before a character or a token. Each is also all the weaker ones.
INSIDE, WORD, UNIT, SENTENCE, TURN, DOCUMENT = range(6)

_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_CHINESE = re.compile(f"[{_HAN}]")
_LETTER = rf"[^\W{_HAN}]"
_CLOSERS = "\"'”’」』）》】)\\]"
_SENTENCE_END = re.compile(
    rf"[。！？｡][。！？…{_CLOSERS}]*+\s*"
    rf"|(?<=[{_HAN}])(?:[!?]++|…{{2,}}+)[{_CLOSERS}]*+\s*"
    rf"|(?<![.!?])[.!?]++[{_CLOSERS}]*+\s++(?=[\"'“‘(\[]?[^\Wa-z])"
    rf"|\n[ \t]*+\n\s*|(?<=[{_HAN}])[ \t]*+\n\s*"
)
_ABBREVIATION = re.compile(
    r"\b(?:[A-Za-z]|Mrs?|Ms|Messrs|Dr|Prof|St|Mt|Jr|Sr|Gen|Col|Capt|Lt|Sen|Rep|Gov|Hon|Rev|No|Vol"
    r"|Fig|Sec|vs|cf|Jan|Feb|Aug|Sept?|Oct|Nov|Dec)\.\s+$"
)
_COMPOUND = re.compile(rf"(?<!{_LETTER}){_LETTER}++(?:(?:['’-]|(?<=\d)[.,](?=\d)){_LETTER}++)+")
_CAPITALISED = re.compile(r"(?<!\w)[A-Z][a-z]++(?: (?:of )?[A-Z][a-z]++){1,3}")
_TITLE = re.compile(r"(?<=《)[^《》\n]{2,12}(?=》)")
# The segmenter's tags for people, places, organisations and other proper nouns, and for nouns.
_NAMES = {"nr", "nrt", "nrfg", "ns", "nt", "nz"}
_NOUNS = _NAMES | {"n", "ng", "j"}
_LONGEST_PHRASE = 3


_LONGEST_LEXICON = 1 << 28


class Lexicon:
    """Phrases and names, one on each line, matched without regard to case. A tab ends one."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        text = read_text(path, _LONGEST_LEXICON, encoding)
        entries = (_lowered(" ".join(line.split("\t")[0].split())) for line in text.splitlines())
        self._entries = set(filter(None, entries))
        if not self._entries:
            raise ShoalError(f"--mask.lexicon {path} is empty; put a phrase on each line.")
        lengths: dict[str, set[int]] = {}
        for entry in self._entries:
            lengths.setdefault(entry[:2], set()).add(len(entry))
        self._lengths = {start: sorted(sizes, reverse=True) for start, sizes in lengths.items()}

    def spans(self, text: str) -> Iterator[Span]:
        """Return the longest entry at each place, if it neither starts nor ends within a Latin
        word.
        """
        text = _lowered(text).replace("\n", " ")
        for start in range(len(text)):
            for length in self._lengths.get(text[start : start + 2], ()):
                stop = start + length
                found = text[start:stop] in self._entries
                if found and not (_splits_a_word(text, start) or _splits_a_word(text, stop)):
                    yield start, stop
                    break


def _lowered(text: str) -> str:
    return text.replace("İ", "i").lower()  # The one letter that would grow longer.


def _splits_a_word(text: str, place: int) -> bool:
    return place > 0 and bool(re.fullmatch(f"{_LETTER}{{2}}", text[place - 1 : place + 1]))


def _chinese(text: str) -> tuple[list[Span], list[Span]]:
    """Return the words, and the phrases: names, with the nouns that directly follow them."""
    words, phrases, start, run = [], list[Span](), 0, 0
    for word, tag in rjieba.tag(text):
        stop = start + len(word)
        if len(word) > 1 and _CHINESE.search(word):
            words.append((start, stop))
        if 0 < run < _LONGEST_PHRASE and tag in _NOUNS:
            phrases[-1], run = (phrases[-1][0], stop), run + 1
        elif run := int(tag in _NAMES):
            phrases.append((start, stop))
        start = stop
    return words, phrases


def boundaries(text: str, spans: Iterable[Span], phrases: bool, lexicon: Lexicon | None) -> Array:
    """Return the boundary before each character: INSIDE, WORD, UNIT or SENTENCE.

    A unit is what masking takes whole: a phrase, a name, or else one word. Where the tokenizer
    splits a Latin word, it is the one to know.
    """
    levels = np.full(len(text) + 1, UNIT, np.uint8)
    for match in _SENTENCE_END.finditer(text):
        before = text[max(0, match.start() - 8) : match.end()]
        if match[0].count("\n") > 1 or not _ABBREVIATION.search(before):
            levels[match.end()] = SENTENCE
    words, found = _chinese(text) if _CHINESE.search(text) else ([], [])
    units = [*spans, *(lexicon.spans(text) if lexicon else ())]
    if phrases:
        units += [*found, *(match.span() for match in _TITLE.finditer(text))]
        for match in _CAPITALISED.finditer(text):
            # A sentence's first word has a capital whatever it is.
            opens = match.start() == 0 or levels[match.start()] == SENTENCE
            units.append((match.start() + (match[0].index(" ") + 1) * int(opens), match.end()))
    for start, stop in units:
        levels[start + 1 : stop] = WORD
    for start, stop in (*words, *(match.span() for match in _COMPOUND.finditer(text))):
        levels[start + 1 : stop] = INSIDE
    return levels
