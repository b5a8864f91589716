"""Entities in a text. Every piece learns a tag, and a word is given that of its first."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from textwrap import shorten
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from shoal.ops import IGNORED
from shoal.ops.numba import Array
from shoal.recipes.ernie.examples import Example
from shoal.recipes.ernie.labelled import LabelledSamples
from shoal.recipes.ernie.labelling import MISTAKES, SHOWN_CHARACTERS, Labelling, confusions
from shoal.recipes.ernie.windows import START, TARGET, Answer, Pieces, Window, to_tag

Entities = dict[tuple[int, int, int], int]
"""The type for each text, start and end."""

_NONE = "(none)"
_SPAN = {"start": "int64", "end": "int64", "label": "string", "text": "string", "score": "f8"}


def _runs(texts: Array, tags: Array) -> Iterator[tuple[int, int, int]]:
    """Return each entity's first and last word, and its type.

    As in conlleval, an I may begin one.
    """
    kinds = (tags - 1) // 2
    goes_on = (tags[1:] % 2 == 0) & (kinds[1:] == kinds[:-1]) & (texts[1:] == texts[:-1])
    firsts = np.flatnonzero(np.append(True, ~goes_on)[: len(tags)] & (tags > 0))
    lasts = np.flatnonzero(np.append(~goes_on, True)[: len(tags)] & (tags > 0))
    return zip(firsts.tolist(), lasts.tolist(), kinds[firsts].tolist(), strict=True)


def _true_and_found(observations: Tensor) -> tuple[Entities, Entities]:
    rows = observations[:, :4].long().numpy()
    true = {(text, a, b): -1 - tag for text, a, b, tag in rows[rows[:, 3] < 0].tolist()}
    words = rows[rows[:, 3] >= 0]
    texts, starts, ends, tags = words[np.lexsort((words[:, 1], words[:, 0]))].T
    return true, {(texts[a], starts[a], ends[b]): kind for a, b, kind in _runs(texts, tags)}


class Tagging(Labelling):
    architecture = "ErnieForTokenClassification"

    @cached_property
    def names(self) -> list[str]:
        return ["O", *(f"{letter}-{label}" for label in self.labels for letter in "BI")]

    def cut(self, example: Example, pieces: list[Pieces], answers: list[Answer]) -> list[Window]:
        return to_tag(pieces[0], example.words, answers, self.tokenizer, self.config.seq_len)

    def _targets(self, kinds: Array) -> Array:
        return np.append(0, 2 * kinds[:, None] + [1, 2])

    def describe_data(self) -> Iterator[str]:
        store, kinds = (
            self._store(self.config.data),
            shorten(", ".join(self.labels), SHOWN_CHARACTERS),
        )
        yield f"{len(store.entities):,} entities, of the types {kinds}"
        if store.flaws:
            yield f"{store.flaws:,} of them start or end inside a word, so they will be missed"

    def observe(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """Return each word's text, start, end, guess and loss; and the true entities, with -1 -
        type.
        """
        labels, places, texts, entities = (
            targets[name].cpu() for name in ("labels", "places", "texts", "entities")
        )
        read, logs = labels != IGNORED, output.cpu().double().log_softmax(1)
        losses, owners = -logs.gather(1, labels[read][:, None]), texts[read.nonzero()[:, 0]]
        words = torch.column_stack([owners, places[read], logs.argmax(1), losses])
        given = entities[..., 2] >= 0
        spans, owners = entities[given].double(), texts[given.nonzero()[:, 0]]
        true = torch.column_stack([owners, spans[:, :2], -1 - spans[:, 2], 0 * owners])
        return torch.cat([words[words[:, 1] >= 0], true])

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        true, found = _true_and_found(observations)
        right = len(true.items() & found.items())
        return {
            "f1": 2 * right / (len(true) + len(found) or 1),
            "precision": right / (len(found) or 1),
            "recall": right / (len(true) or 1),
        }

    def figures(self, samples: LabelledSamples, observations: Tensor) -> dict[str, Any]:
        (true, found), names = _true_and_found(observations), [*self.labels, _NONE]
        pairs = {at: (names[true.get(at, -1)], names[found.get(at, -1)]) for at in true | found}
        wrong, mistakes = sorted(at for at, (a, b) in pairs.items() if a != b), dict[int, Any]()
        for number, start, _, _, _ in sorted(observations.tolist(), key=lambda row: -row[4]):
            if len(mistakes) == MISTAKES:
                break
            left = max(0, int(start) - SHOWN_CHARACTERS // 4)
            right = left + SHOWN_CHARACTERS // 2
            near = wrong[bisect_left(wrong, (number, left)) : bisect_left(wrong, (number, right))]
            if near and (owner := int(number)) not in mistakes:
                text = samples.store.text(owner)
                sides = (
                    "; ".join(f"{text[at[1] : at[2]]} ({names[s[at]]})" for at in near if at in s)
                    for s in (true, found)
                )
                mistakes[owner] = [text[left:right], *(side or _NONE for side in sides)]
        counts = Counter(pairs.values())
        return {"confusions": confusions(counts, names), "mistakes": [*mistakes.values()]}

    def _columns(self, first: Example) -> list[tuple[str, Any]]:
        of_words = [("text", "string"), ("tags", pa.list_(pa.string()))]
        return [("label", pa.list_(pa.struct(_SPAN))), *(() if first.words is None else of_words)]

    def _answer(self, example: Example, windows: list[Window], chances: Array) -> dict[str, Any]:
        read = (window.rows[window.rows[:, TARGET] != IGNORED, START:] for window in windows)
        places, text = np.concatenate([np.empty((0, 2), int), *read]), example.texts[0]
        chances, places = chances[places[:, 0] >= 0], places[places[:, 0] >= 0].tolist()
        spans, words = [], example.words or []
        tags = ["O"] * len(words)
        for first, last, kind in _runs(np.zeros(len(places)), chances.argmax(1)):
            start, end, label = places[first][0], places[last][1], self.labels[kind]
            score = float(chances[first : last + 1].max(1).mean())
            spans.append(dict(zip(_SPAN, (start, end, label, text[start:end], score), strict=True)))
            for word in range(bisect_left(words, (start, start + 1)), bisect_left(words, (end, 0))):
                tags[word] = f"{'B' if words[word][0] == start else 'I'}-{label}"
        return {"label": spans, "text": text, "tags": tags}
