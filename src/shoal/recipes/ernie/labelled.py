"""Labelled samples, which are tokenized once and then mapped from the cache."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.data import Indices, Pick, checksum_in
from shoal.errors import ShoalError
from shoal.ops import IGNORED
from shoal.ops.numba import Array
from shoal.recipes.ernie.conll import about_headless
from shoal.recipes.ernie.examples import Example
from shoal.recipes.ernie.store import mapped
from shoal.recipes.ernie.windows import START, TARGET, Answer, Pieces, Tokenized, Window, padded

# Each file's type and width. A window's line has its text, and the ends of its rows and entities.
_FILES = {
    "rows": ("<i4", 5),
    "entities": ("<i4", 3),
    "windows": ("<i8", 3),
    "texts": ("u1", 1),
    "ends": ("<i8", 1),
}
_MOST_LABELS = 10_000

Cutter = Callable[[Example, list[Pieces], list[Answer]], list[Window]]


def write_store(examples: Iterable[Tokenized], cut: Cutter, to: Path) -> None:
    """Write the store. Labels are numbered as they come, and the summary names each."""
    numbers, labels, flaws = dict[str, int](), list[tuple[str, str]](), 0
    counts, headless = dict.fromkeys(_FILES, 0), ("", 0)
    with ExitStack() as stack:
        files = {name: stack.enter_context((to / name).open("wb")) for name in _FILES}

        def write(name: str, values: Any) -> None:
            files[name].write((array := np.asarray(values, _FILES[name][0])).tobytes())
            counts[name] += len(array)

        write("windows", [[-1, 0, 0]])
        write("ends", [0])
        for example, pieces in (each for some in examples for each in some):
            answers = []
            for start, end, label, where, is_headless in example.answers():
                if is_headless:
                    headless = (headless[0] or where(), headless[1] + 1)
                if label.casefold() not in numbers:
                    numbers[label.casefold()] = len(labels)
                    labels.append((label, where()))
                answers.append((start, end, numbers[label.casefold()]))
            if len(labels) > _MOST_LABELS:
                raise ShoalError(f"{labels[-1][1]} has the {len(labels):,}st label; check --label.")
            for window in cut(example, pieces, answers):
                write("rows", window.rows)
                write("entities", window.entities)
                write("windows", [[counts["ends"] - 1, counts["rows"], counts["entities"]]])
                flaws += window.flaws
            write("texts", np.frombuffer(" ‖ ".join(example.texts).encode(), np.uint8))
            write("ends", [counts["texts"]])
    warning = headless[0] and about_headless(*headless)
    summary = {"labels": labels, "flaws": flaws, "warning": warning}
    (to / "summary.json").write_text(json.dumps(summary))


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, summary = folder, json.loads((folder / "summary.json").read_text())
        self.labels: dict[str, str] = dict(summary["labels"])
        """Where each first occurs."""
        self.flaws: int = summary["flaws"]
        self.warning: str = summary["warning"]
        self.rows, self.entities, self.windows, self._texts, self._ends = (
            mapped(folder / name, dtype).reshape(-1, width)
            for name, (dtype, width) in _FILES.items()
        )

    def text(self, number: int) -> str:
        return self._texts[self._ends[number, 0] : self._ends[number + 1, 0]].tobytes().decode()


@dataclass(frozen=True)
class LabelledSamples:
    store: Store
    kinds: Array
    """The run's number for each of the store's labels."""
    targets: Array
    """And for each of its targets."""
    seq_len: int
    chosen: Indices

    def __len__(self) -> int:
        return len(self.chosen)

    def batch(
        self, indices: Indices, epochs: Indices | None = None
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        store, chosen = self.store, self.chosen[indices]
        starts, ends = store.windows[chosen], store.windows[chosen + 1]
        bounds = np.stack([starts, ends], 2)
        inputs, columns = padded([store.rows[a:b] for a, b in bounds[:, 1]], self.seq_len)
        given = columns[..., TARGET]
        labels = torch.from_numpy(self.targets)[given.clamp(0)].masked_fill(given < 0, IGNORED)
        entities = np.full((len(chosen), (ends - starts)[:, 2].max(initial=1), 3), -1)
        for own, (a, b) in zip(entities, bounds[:, 2], strict=True):
            own[: b - a] = store.entities[a:b]
            own[: b - a, 2] = self.kinds[own[: b - a, 2]]
        return inputs, {
            "labels": labels,
            "places": columns[..., START:],
            "texts": torch.tensor(ends[:, 0]),
            "entities": torch.from_numpy(entities),
        }

    def _held_out(self, count: int, pick: Pick) -> tuple["LabelledSamples", "LabelledSamples"]:
        """Hold out whole texts, unless there is only one."""
        texts = np.unique(self.store.windows[self.chosen + 1, 0], return_inverse=True)[1]
        texts = texts if texts[-1] else np.arange(len(self))
        held = pick(texts[-1] + 1, max(1, count * (texts[-1] + 1) // len(self)))
        is_held = np.isin(texts, held)
        return replace(self, chosen=self.chosen[~is_held]), replace(
            self, chosen=self.chosen[is_held]
        )

    def fingerprint(self) -> str:
        store = self.store
        checksum = checksum_in([store.folder / "rows"], [store.rows, store.windows])
        return f"{len(self)}:{checksum}:{self.kinds.tolist()}"
