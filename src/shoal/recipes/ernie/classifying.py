"""One label for each text, or pair of texts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from textwrap import shorten
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.ops.numba import Array
from shoal.recipes.ernie.examples import Example
from shoal.recipes.ernie.labelled import LabelledSamples
from shoal.recipes.ernie.labelling import (
    MISTAKES,
    SHOWN_CHARACTERS,
    Labelling,
    are_numbers,
    confusions,
)
from shoal.recipes.ernie.windows import Answer, Pieces, Window, to_classify


class Classifying(Labelling):
    architecture = "ErnieForSequenceClassification"

    @property
    def names(self) -> list[str]:
        return self.labels

    def cut(self, example: Example, pieces: list[Pieces], answers: list[Answer]) -> list[Window]:
        label = answers[0][2] if answers else 0
        return [to_classify(pieces, label, self.tokenizer, self.config.seq_len)]

    def _targets(self, kinds: Array) -> Array:
        return kinds

    def describe_data(self) -> Iterator[str]:
        yield f"{len(self.labels):,} labels: {shorten(', '.join(self.labels), SHOWN_CHARACTERS)}"
        if cut := self._store(self.config.data).flaws:
            yield f"{cut:,} example(s) are cut to the {self.config.seq_len} tokens of --seq-len"

    def observe(self, output: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        """Return each text's number, label and guess, and the probabilities of those two."""
        chances, truths = output.cpu().double().softmax(1), targets["labels"][:, 0].cpu()
        both = torch.stack([truths, chances.argmax(1)], 1)
        return torch.column_stack([targets["texts"].cpu().double(), both, chances.gather(1, both)])

    def scores(self, observations: Tensor) -> dict[str, float | None]:
        truths, guesses = observations[:, 1:3].long().numpy().T
        right, either = (
            np.bincount(each, minlength=len(self.labels))
            for each in (truths[truths == guesses], np.append(truths, guesses))
        )
        macro = (2 * right[either > 0] / either[either > 0]).mean()
        return {"accuracy": float(right.sum() / len(truths)), "macro_f1": float(macro)}

    def figures(self, samples: LabelledSamples, observations: Tensor) -> dict[str, Any]:
        names, rows = self.labels, sorted(observations.tolist(), key=lambda row: row[3])
        pairs = Counter((names[int(row[1])], names[int(row[2])]) for row in rows)
        mistakes = [
            [
                samples.store.text(int(text))[:SHOWN_CHARACTERS],
                names[int(truth)],
                f"{names[int(guess)]} ({chance:.0%})",
            ]
            for text, truth, guess, _, chance in [r for r in rows if r[1] != r[2]][:MISTAKES]
        ]
        return {"confusions": confusions(pairs, names), "mistakes": mistakes}

    @cached_property
    def _values(self) -> list[Any]:
        return [*map(int, self.labels)] if are_numbers(self.labels) else self.labels

    def _columns(self, first: Example) -> list[tuple[str, Any]]:
        return [("label", "int64" if are_numbers(self.labels) else "string"), ("score", "f8")]

    def _answer(self, example: Example, windows: list[Window], chances: Array) -> dict[str, Any]:
        return {"label": self._values[chances.argmax()], "score": float(chances.max())}
