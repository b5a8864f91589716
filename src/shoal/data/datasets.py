"""What the `datasets` library holds: saved folders, Arrow files, and data sets on the hub.

Each is copied once into the data cache as a Parquet file, which every reader already takes.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from shoal.data.cache import cached, stamps
from shoal.errors import ShoalError, _one_of

log = logging.getLogger("shoal")

_ARROW_SUFFIXES = (".arrow", ".arrows", ".feather")
_ADDRESS = re.compile(
    r"hf://?(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<subset>[^:@\[\]]+))?"
    r":(?P<split>(?:[\w.+]|\[[^\]]*\])+)(?:@(?P<revision>\w[\w./-]*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_HUB_SECONDS = 30
_GROUP_BYTES = 1 << 25

_unreachable: dict[str, Path] = {}
"""The copies of data sets for which the hub was tried in vain. Each try would take as long."""


class _Address(NamedTuple):
    """hf://NAME[:SUBSET]:SPLIT[@REVISION]."""

    name: str
    subset: str | None
    split: str
    revision: str | None

    @classmethod
    def parse(cls, path: str | Path) -> "_Address":
        if match := _ADDRESS.fullmatch(str(path)):
            return cls(**match.groupdict())
        raise ShoalError(
            f"{re.sub('^hf:/+', 'hf://', str(path))} does not name a split of a data set; write "
            "hf://NAME:SPLIT, or in full hf://NAME:SUBSET:SPLIT@REVISION, such as "
            "hf://openai/gsm8k:main:train."
        )

    def __str__(self) -> str:
        parts = ":".join(filter(None, (self.name, self.subset, self.split)))
        return f"hf://{parts}" + (f"@{self.revision}" if self.revision else "")

    def commit(self) -> str | None:
        """Ask the hub for the revision's commit. Return None if it does not say."""
        from huggingface_hub import dataset_info

        try:
            return dataset_info(self.name, revision=self.revision, timeout=_HUB_SECONDS).sha
        except Exception:  # Its HTTP client's errors differ between releases. Loading says why.
            return None

    def pinned(self) -> "_Address":
        if _COMMIT.fullmatch(self.revision or "") or str(self) in _unreachable:
            return self
        return self._replace(revision=self.commit() or self.revision)


def is_on_hub(path: str | Path) -> bool:
    """Say whether it begins with hf://, of which `Path` keeps one slash."""
    return str(path).startswith("hf:/")


def pinned_dataset(address: str) -> str:
    """Return a hub address with its commit, so that it goes on meaning the same records."""
    return str(_Address.parse(address).pinned())


def is_dataset(path: Path) -> bool:
    """Say whether it is a hub address, an Arrow file, or a folder that `save_to_disk` wrote."""
    if not os.path.isdir(path):
        return is_on_hub(path) or path.suffix.lower() in _ARROW_SUFFIXES
    signs = (["dataset_dict.json"], ["dataset_info.json", "state.json"])
    return any(all(os.path.isfile(path / name) for name in names) for names in signs)


def beside_the_data(names: Sequence[str]) -> set[str]:
    """Return those of a folder's names that would repeat its records, or only describe them.

    These are an Arrow copy of another file, and what `datasets` leaves beside its Arrow files.
    """
    arrows = {name for name in names if name.lower().endswith(_ARROW_SUFFIXES)}
    copied = {name.rpartition(".")[0] for name in {*names} - arrows}
    spare = {n for n in arrows if n.startswith("cache-") or n.rpartition(".")[0] in copied}
    return spare | {"dataset_info.json"} if arrows else set()


def saved_splits(folder: Path) -> list[str]:
    """Return the splits of a saved DatasetDict, which are its subfolders; of others, none."""
    if not os.path.isfile(index := folder / "dataset_dict.json"):
        return []
    with _reading(index):
        splits = [Path(name).name for name in json.loads(index.read_bytes())["splits"]]
    if not splits:
        raise ShoalError(f"{folder} is a data set without splits; name another.")
    return splits


def parquet_copy(path: Path) -> Path:
    """Return the Parquet file with the records of a path for which `is_dataset` holds."""
    if is_on_hub(path):
        return _copy_from_hub(_Address.parse(path))
    if not path.exists():
        raise ShoalError(f"{path} does not exist; check the path.")
    if not path.is_dir():
        return _copy(path, path.stem, stamps([path]), lambda: _open_arrow(path))
    if splits := saved_splits(path):
        if splits[1:]:
            raise ShoalError(
                f"{path} has several splits; name one: {_one_of([str(path / s) for s in splits])}."
            )
        path /= splits[0]
    with _reading(path):  # `map` leaves its own results beside the data.
        key = stamps(f for f in sorted(path.iterdir()) if not f.name.startswith(("cache-", ".")))
    return _copy(path, path.name, key, lambda: _library(path).load_from_disk(str(path.resolve())))


def _library(source: object) -> Any:
    try:
        import datasets
    except ImportError:
        raise ShoalError(
            f"reading {source} needs the datasets library; install it with "
            "pip install 'shoal[datasets]'."
        ) from None
    return datasets


@contextmanager
def _reading(source: object) -> Iterator[None]:
    """Report whatever the library raises, which is of a dozen kinds, as a mistake in the input."""
    try:
        yield
    except (ShoalError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        cure = "save or copy it again"
        if isinstance(source, _Address):
            cure = "check hf://NAME:SPLIT or hf://NAME:SUBSET:SPLIT, your login and the network"
        raise ShoalError(f"{source} cannot be read ({reason:.400}); {cure}.") from None


def _open_arrow(path: Path) -> Any:
    """Map a file in either of Arrow's formats. `Dataset.from_file` takes only the stream."""
    import pyarrow as pa

    library, file = _library(path), pa.memory_map(str(path))
    reader = pa.ipc.open_file if file.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
    # Without a fingerprint, it would hash the whole table.
    return library.Dataset(reader(file).read_all(), fingerprint="unused")


def _copy_from_hub(given: _Address) -> Path:
    address, name = given.pinned(), f"{given.name}-{given.split}"

    def load() -> Any:
        # The library would take a folder of that name, or a format such as json, for the data set.
        is_shadowed = os.path.isdir(address.name)
        return _library(address).load_dataset(
            f"hf://datasets/{address.name}" if is_shadowed else address.name,
            address.subset,
            split=address.split,
            revision=address.revision,
        )

    def load_commit() -> Any:
        # Without the hub, the library would give whichever commit it has.
        if address is given and address.commit() is None:
            raise ShoalError(
                f"{address} is not in the data cache, and the hub cannot be reached or has no "
                "such commit; try again later, or give it without @ and the commit."
            )
        return load()

    if _COMMIT.fullmatch(address.revision or ""):
        return _copy(address, name, str(address), load_commit)
    if not (str(address) in _unreachable and _unreachable[str(address)].is_file()):
        with _reading(address):
            dataset = load()
            key = str(address), stamps(Path(file["filename"]) for file in dataset.cache_files)
        _unreachable[str(address)] = _copy(address, name, key, lambda: dataset)
    return _unreachable[str(address)]


def _copy(source: object, name: str, key: object, load: Callable[[], Any]) -> Path:
    """Return the cache's file for `key`. It is named after its source, as messages show it."""
    file = re.sub(r"[^\w-]+", "_", name)[:50] + ".parquet"

    def build(folder: Path) -> None:
        with _reading(source):
            dataset = load()
        if not len(dataset):
            raise ShoalError(f"{source} has no records; name another data set.")
        log.info(f"Copying the {len(dataset):,} record(s) of {source} to the data cache, as {file}")
        write_dataset(dataset, folder / file, source)

    return cached("dataset", [key, file], build) / file


def write_dataset(dataset: Any, path: Path, source: object) -> None:
    """Write a `datasets.Dataset` as Parquet, in bounded memory. `source` names it in messages."""
    from pyarrow import parquet

    def tables() -> Iterator[Any]:
        rows = _GROUP_BYTES * max(1, dataset.data.num_rows) // max(1, dataset.data.nbytes)
        with _reading(source):
            for table in dataset.with_format("arrow").iter(max(1, rows)):
                table.validate(full=True)
                yield table.cast(schema)

    schema = dataset.features.arrow_schema  # Its metadata has the names of numbered labels.
    with parquet.ParquetWriter(path, schema) as writer:
        for table in tables():
            writer.write_table(table)
