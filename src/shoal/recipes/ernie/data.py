"""The samples of a store, masked afresh in each epoch."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shoal.data import Indices, cached, checksum_in
from shoal.ops import IGNORED
from shoal.random import key_of
from shoal.recipes.ernie.config import ErnieConfig
from shoal.recipes.ernie.documents import Documents
from shoal.recipes.ernie.masking import Batch, Rules, fill, sample_ends
from shoal.recipes.ernie.store import mapped, stored
from shoal.recipes.ernie.wordpiece import WordPieces


class MaskedSamples:
    def __init__(self, documents: Documents, tokenizer: WordPieces, config: ErnieConfig) -> None:
        self.store, folder = stored(documents, tokenizer, config.mask)
        self._config, self._pad_id, self._folder = config, tokenizer.pad_id, folder
        self.bounds = mapped(
            cached("samples", [folder.name, config.seq_len], self._index) / "bounds", "<i8"
        )
        shares = np.cumsum(config.mask.span_weights)
        special = tokenizer.start_id, tokenizer.end_id, tokenizer.mask_id
        self._rules = Rules(*special, tokenizer.ordinary, config.mask.rate, shares / shares[-1])

    def _index(self, folder: Path) -> None:
        ends = np.zeros(1, np.int64)
        with (folder / "bounds").open("wb") as file:
            file.write(ends.data)
            while ends[-1] < len(self.store.marks):
                ends = sample_ends(self.store.marks, int(ends[-1]), self._config.seq_len, 1 << 20)
                file.write(ends.data)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def batch(
        self, indices: Indices, epochs: Indices | None = None
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """Mask and pad these samples.

        Without `epochs`, as for validation, the masks are the same for every run and seed.
        """
        names = (
            [("validation",)] * len(indices)
            if epochs is None
            else [(self._config.seed, e) for e in epochs.tolist()]
        )
        keys = [
            key_of(*name, "mask", index)
            for name, index in zip(names, indices.tolist(), strict=True)
        ]
        shape = len(indices), self._config.seq_len
        out = Batch(
            *(np.full(shape, value, np.int64) for value in (self._pad_id, 0, IGNORED)),
            *(np.full(len(indices), value, np.int64) for value in (0, IGNORED, IGNORED)),
        )
        spans = np.stack([self.bounds[indices], self.bounds[indices + 1]], axis=1)
        fill(self.store, spans, np.array(keys, np.int64), self._rules, out)
        tokens, types, labels, lengths, swapped, faked = map(torch.from_numpy, out)
        return (tokens, types, lengths, labels), {
            "masked": labels,
            "order": swapped,
            "dialogue": faked,
        }

    def fingerprint(self) -> str:
        checksum = checksum_in([self._folder / "tokens"], [self.store.tokens, self.store.marks])
        return f"{len(self.store.tokens)}:{checksum}"
