"""What classifying and tagging share: their labels, their samples and their loss."""

import json
import logging
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shoal.batches import inputs_for
from shoal.data import cached, stamps
from shoal.data.tabular import column_name, tabular_files, write_table
from shoal.errors import ShoalError, _require_version, _suggest
from shoal.ops import IGNORED, places_of
from shoal.ops.numba import Array
from shoal.recipes.ernie.config import ErnieConfig
from shoal.recipes.ernie.conll import about_headless
from shoal.recipes.ernie.examples import Example, cell, examples_in
from shoal.recipes.ernie.exports import tag_names
from shoal.recipes.ernie.labelled import LabelledSamples, Store, write_store
from shoal.recipes.ernie.model import Labeller
from shoal.recipes.ernie.task import Task
from shoal.recipes.ernie.windows import Answer, Pieces, Tokenized, Window, padded, tokenized
from shoal.recipes.ernie.wordpiece import WordPieces
from shoal.writing import write_text

log = logging.getLogger("shoal")

_NAME, _VERSION = "task-labels.json", 1
_CONFUSED, MISTAKES, SHOWN_CHARACTERS = 12, 10, 240


def saved_labels(folder: Path) -> list[str]:
    try:
        fields = json.loads((folder / _NAME).read_bytes())
        _require_version(folder / _NAME, fields["version"], _VERSION)
        return [*map(str, fields["labels"])]
    except (OSError, ValueError, KeyError, TypeError):
        raise ShoalError(f"{folder / _NAME} is missing or damaged; restore it.") from None


def are_numbers(labels: Iterable[str]) -> bool:
    return all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in labels)


def confusions(pairs: Counter[tuple[str, str]], order: Sequence[str]) -> dict[str, Any]:
    """Tabulate the labels that are most often confused, for the report.

    A pair has the truth first.
    """
    wrong = Counter[str]()
    for pair, count in pairs.items():
        wrong.update(dict.fromkeys(pair, count * (pair[0] != pair[1])))
    shown = sorted((name for name, _ in wrong.most_common(_CONFUSED)), key=order.index)
    return {"labels": shown, "counts": [[pairs[a, b] for b in shown] for a in shown]}


class Labelling(Task):
    def __init__(
        self, config: ErnieConfig, tokenizer: WordPieces, earlier: list[str], may_differ: bool
    ) -> None:
        """Settle the labels.

        The `earlier` labels stay, unless they `may_differ` and the data has others.
        """
        super().__init__(config, tokenizer)
        self._earlier, self._may_differ = earlier, may_differ
        self._stores: dict[tuple[str, ...], Store] = {}

    @abstractmethod
    def cut(
        self, example: Example, pieces: list[Pieces], answers: list[Answer]
    ) -> list[Window]: ...

    @abstractmethod
    def _targets(self, kinds: Array) -> Array:
        """Return the head's output for each of a store's targets, given the number of
        each label.
        """

    @abstractmethod
    def _columns(self, first: Example) -> list[tuple[str, Any]]:
        """Return the columns that `predict` writes, with their types."""

    @abstractmethod
    def _answer(self, example: Example, windows: list[Window], chances: Array) -> dict[str, Any]:
        """Return those columns' values, from the probabilities of the tokens that were read."""

    def _tokenized(self, examples: Iterable[Example]) -> Iterator[Tokenized]:
        needed = self.config.seq_len if self.config.task == "classify" else None
        return tokenized(examples, self.tokenizer, needed)

    def _store(self, paths: Sequence[str]) -> Store:
        if tuple(paths) in self._stores:
            return self._stores[tuple(paths)]
        config, files = self.config, tabular_files(paths)
        options = [config.task, config.text_field, config.pair_field, config.label, config.seq_len]
        key = [stamps(files), options, config.encoding, self.tokenizer.digest]
        key += [config.tag_names, list(map(tag_names, files))]
        write = partial(write_store, self._tokenized(examples_in(files, config)), self.cut)
        if len((store := Store(cached("labelled", key, write))).windows) < 2:
            raise ShoalError(f"{files[0]} has no examples; give a file that has some.")
        if store.warning:
            log.warning(f"Warning: {store.warning}")
        return self._stores.setdefault(tuple(paths), store)

    @cached_property
    def labels(self) -> list[str]:
        """The classes, or the types of entities."""
        if not self._may_differ:
            return self._earlier
        found = self._store(self.config.data).labels
        if self._earlier and {*map(str.casefold, found)} <= {*map(str.casefold, self._earlier)}:
            return self._earlier
        return sorted(found, key=int) if are_numbers(found) else sorted(found, key=str.casefold)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {label.casefold(): number for number, label in enumerate(self.labels)}

    def _number(self, label: str, where: str) -> int:
        if label.casefold() not in self._numbers:
            cure = _suggest(label, self.labels[:50]) if self.labels else "check --label."
            if label == "-1":  # As in GLUE's test splits.
                cure = "that marks a split without labels, so give it only to shoal predict."
            raise ShoalError(
                f"{where} has the label {label!r:.50}, which training never saw; {cure}"
            )
        return self._numbers[label.casefold()]

    def save_assets(self, folder: Path) -> None:
        super().save_assets(folder)
        write_text(folder / _NAME, json.dumps({"version": _VERSION, "labels": self.labels}))

    def unused(self) -> set[str]:
        return set()

    def samples(self, paths: Sequence[str]) -> LabelledSamples:
        store = self._store(paths)
        kinds = np.array([self._number(*each) for each in store.labels.items()], np.int64)
        every = np.arange(len(store.windows) - 1)
        return LabelledSamples(store, kinds, self._targets(kinds), self.config.seq_len, every)

    def build_model(self, vocab_size: int) -> Labeller:
        if len(self.names) < 2:
            found = f"only the label {self.names[0]!r:.50}"
            raise ShoalError(f"{self.config.data[0]} has {found}; check --label, or add examples.")
        pools = self.config.task == "classify"
        return Labeller(self.config.model, vocab_size, len(self.names), pools)

    def loss(self, output: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        labels = targets["labels"].flatten()
        labels = labels[places_of(labels != IGNORED, len(output))]
        logits = output.to(torch.promote_types(output.dtype, torch.float32))
        return {"loss": F.cross_entropy(logits, labels, reduction="sum")}

    def counts(self, targets: Mapping[str, Tensor]) -> dict[str, float]:
        return {"loss": int((targets["labels"] != IGNORED).sum())}

    @torch.no_grad()
    def _chances(self, model: nn.Module, windows: list[Window]) -> Array:
        config, device = self.config, next(model.parameters()).device
        size, parts = config.micro_batch or config.batch, [np.empty((0, len(self.names)))]
        for some in (windows[start : start + size] for start in range(0, len(windows), size)):
            inputs = padded([window.rows for window in some], config.seq_len)[0]
            parts.append(
                model(*inputs_for(model, inputs, device)).cpu().double().softmax(1).numpy()
            )
        return np.concatenate(parts)

    def _checked(self, examples: Iterator[Example]) -> Iterator[Example]:
        """Check the labels. They are not needed here, so the first bad one is only a warning."""
        for example in examples:
            yield example
            try:
                for span in example.answers() if example.is_labelled else ():
                    if span.label.casefold() not in self._numbers:
                        self._number(span.label, span.where())
                    if span.is_headless:
                        raise ShoalError(about_headless(span.where(), 1))
            except ShoalError as error:
                log.warning(f"Warning: {error}")
                yield from examples

    def predict(self, model: Any, paths: Sequence[str], out: Path, keep: Sequence[str]) -> None:
        examples = examples_in(files := tabular_files(paths), self.config, labelled=False)
        if (first := next(examples, None)) is None:
            raise ShoalError(f"{files[0]} has no examples; give a file that has some.")
        columns = dict(self._columns(first))
        kept = [(f"given_{n}" if column_name(n) in columns else n, "string") for n in keep]

        def parts() -> Iterator[list[list[Any]]]:
            for some in self._tokenized(self._checked(chain([first], examples))):
                cuts = [self.cut(example, pieces, []) for example, pieces in some]
                chances, rows = self._chances(model, [*chain(*cuts)]), []
                for (example, _), windows in zip(some, cuts, strict=True):
                    own, chances = np.split(chances, [sum(w.read for w in windows)])
                    answer = self._answer(example, windows, own)
                    given = (_as_text(cell(example.row, name, "--keep")) for name in keep)
                    rows.append([*given, *map(answer.get, columns)])
                yield [*map(list, zip(*rows, strict=True))]

        write_table(out, [*kept, *columns.items()], parts())


def _as_text(value: Any) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)
