"""Recognises a token store from any of its names, whichever tool wrote it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from shoal.data.cache import cached, stamps
from shoal.data.digests import checksum_in
from shoal.data.files import existing_files, files_under
from shoal.data.text import megatron, paddlenlp
from shoal.data.text.megatron import Tokens
from shoal.data.text.tokenizer import has_tokenizer
from shoal.errors import ShoalError

_CHUNK = 1 << 24


def tokenizer_folder(prefix: Path) -> Path:
    """Return where `shoal prepare` leaves the tokenizer of the store `prefix`."""
    return Path(f"{prefix}.tokenizer")


@dataclass(frozen=True)
class Store:
    prefix: Path
    files: tuple[Path, ...]
    read: Callable[[Path], Tokens]

    @cached_property
    def tokens(self) -> Tokens:
        try:
            tokens = self.read(self.prefix)
        except OSError as error:
            raise ShoalError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if not len(tokens):
            raise ShoalError(f"{self.files[0]} is empty; give a store that has tokens in it.")
        return tokens

    def checksum(self) -> str:
        return checksum_in(self.files, [self.tokens])

    def tokenizer_source(self) -> Path | None:
        """Return the store's own tokenizer, or else the one in its folder."""
        folders = tokenizer_folder(self.prefix), self.prefix.parent
        return next(filter(has_tokenizer, folders), None)

    @cached_property
    def extremes(self) -> tuple[int, int]:
        """The smallest and the largest token. A large store is scanned once, and not again."""

        def scan() -> tuple[int, int]:
            parts = (self.tokens[at : at + _CHUNK] for at in range(0, len(self.tokens), _CHUNK))
            lows, highs = zip(*((int(part.min()), int(part.max())) for part in parts), strict=True)
            return min(lows), max(highs)

        def keep(folder: Path) -> None:
            (folder / "range.json").write_text(json.dumps(scan()))

        if len(self.tokens) <= _CHUNK:
            return scan()
        low, high = json.loads(
            (cached("range", stamps(self.files), keep) / "range.json").read_text()
        )
        return low, high

    def require_within(self, vocab_size: int, cure: str) -> None:
        low, high = self.extremes
        if low >= 0 and high < vocab_size:
            return
        for start in range(0, len(self.tokens), _CHUNK):
            part = self.tokens[start : start + _CHUNK].astype(np.int64)
            if len(outside := np.flatnonzero((part < 0) | (part >= vocab_size))):
                raise ShoalError(
                    f"{self.files[0]} has token {part[outside[0]]} at position "
                    f"{start + outside[0]}, outside the vocabulary of {vocab_size} (its tokens run "
                    f"from {low} to {high}); {cure if low >= 0 else 'rebuild the store.'}"
                )


def _store_named(path: Path) -> Store | None:
    for kind, endings in ((megatron, (".bin", ".idx")), (paddlenlp, ("_ids.npy", "_idx.npz"))):
        stems = [str(path).removesuffix(end) for end in endings if path.name.endswith(end)]
        for prefix in map(Path, stems if path.exists() else [*stems, str(path)]):
            files = kind.store_files(prefix)
            missing = [file for file in files if not file.is_file()]
            if not missing:
                return Store(prefix, files, kind.read_store)
            if len(missing) == 1:
                raise ShoalError(
                    f"{missing[0]} does not exist; a token store needs both its files."
                )
    archive = path if path.exists() else Path(f"{path}.npz")
    if archive.suffix == ".npz" and archive.is_file():
        return Store(archive, (archive,), paddlenlp.read_archive)
    return None


def find_stores(path: Path) -> list[Store]:
    """Return the store that `path` is the prefix or a file of, or those in the folder `path`."""
    if not path.is_dir():
        return [store] if (store := _store_named(path)) else []
    indexes = [file for file in files_under(path) if file.suffix in (".idx", ".npz")]
    return [store for store in map(_store_named, existing_files(indexes)) if store]
