"""Writes data that a program holds to files, which the recipes then read as they do any other."""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shoal.api.values import plain
from shoal.errors import ShoalError
from shoal.writing import flush, writing

_KINDS = "paths, a list of dicts or texts, a pandas frame, an Arrow table or a datasets.Dataset"
_LONGEST_PATH = 4096
_WORD = re.compile(r"[\w-]*", re.ASCII)
_PATH = re.compile(
    r"hf://.*|[\w.~/@=+-]*(/|\.[a-z])[\w/@=+-]*|.*\.(txt|jsonl?|[ct]sv|parquet|npz|gz|zst)", re.A
)


def _is_instance(value: Any, library: str, *classes: str) -> bool:
    """Check for an optional library's class. Whoever holds such a value has imported it."""
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(message, Mapping) and "role" in message for message in value or [None]
    )


def _are_paths(strings: Sequence[str], option: str) -> bool:
    """Tell paths from texts, such that a mistyped path is never trained on as a text."""
    found = sum(
        bool(os.path.exists(each) or os.path.exists(f"{each}.idx") or _PATH.fullmatch(each))
        for each in strings
        if len(each) < _LONGEST_PATH
    )
    if 2 * found < len(strings) and all(map(_WORD.fullmatch, strings)):
        raise ShoalError(
            f"{option} has single words such as {strings[0]!r}, which name no files; check the "
            'paths, or write texts as records, like {"text": "..."}.'
        )
    return 2 * found >= len(strings)


@dataclass
class Records:
    """The files of one call. Each is named by its content, so the same data has the same path."""

    folder: Path
    text_field: str = "text"
    """The field of the record that a bare text becomes."""
    takes_arrays: bool = False
    """Whether the recipe reads .npz files in place of records."""
    _sources: dict[Path, str] = field(default_factory=dict)
    _made: list[Path] = field(default_factory=list)
    """The folders and files that were not there before, the outermost first."""

    def paths(self, data: Any, option: str) -> list[str]:
        """Return the paths to give for `data`, which is one source or a list of several."""
        if isinstance(data, str | os.PathLike):
            return [os.fspath(data)]
        if isinstance(data, Iterator):
            data = list(data)
        if not isinstance(data, list | tuple) or not data:
            return [self.write(data, option)]
        if all(isinstance(each, str) for each in data):
            return list(data) if _are_paths(data, option) else [self.write(data, option)]
        if not any(map(self._is_source, data)):
            return [self.write(data, option)]
        return [p for n, each in enumerate(data) for p in self.paths(each, f"{option}[{n}]")]

    @staticmethod
    def _is_source(item: Any) -> bool:
        if isinstance(item, list | tuple):
            return bool(item) and isinstance(item[0], str | Mapping) and not _is_chat(item)
        is_table = any(hasattr(item, name) for name in ("columns", "column_names"))
        return is_table or isinstance(item, os.PathLike)

    def write(self, data: Any, source: str) -> str:
        """Write one source, which messages will call `source`, and return its path."""
        with writing(f"the records of {source}", self.folder, "give them as files"):
            self._made += [p for p in (*self.folder.parents[::-1], self.folder) if not p.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".partial", ".", self.folder) as staging:
                new, digest = self._written(data, Path(staging, "new"), source), hashlib.sha256()
                for file in sorted(new.iterdir()) if new.is_dir() else [new]:
                    flush(file)
                    with file.open("rb") as content:
                        digest.update(hashlib.file_digest(content, "sha256").digest())
                    digest.update(file.name.encode())
                path = self.folder / f"{digest.hexdigest()[:16]}{new.suffix}"
                if not path.exists():
                    self._made.append(path)
                    new.rename(path)
                    flush(self.folder)
        self._sources[path] = source
        return str(path)

    def _written(self, data: Any, stem: Path, source: str) -> Path:
        if _is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict"):
            return self._written_splits(data, stem, source)
        if isinstance(data, bytes) or not (hasattr(data, "__iter__") or hasattr(data, "schema")):
            raise ShoalError(f"{source} is {data!r:.50}; give {_KINDS}.")
        if hasattr(data, "__len__") and not len(data):
            raise ShoalError(f"{source} has no records; give some, or leave it out.")
        if self.takes_arrays or _has_arrays(data):
            return _write_arrays(data, stem.with_suffix(".npz"), source)
        if _is_instance(data, "datasets", "Dataset"):
            from shoal.data import write_dataset

            write_dataset(data, stem.with_suffix(".parquet"), source)
            return stem.with_suffix(".parquet")
        if _is_instance(data, "pandas", "DataFrame"):
            data = _of_frame(data, source)
        if _is_instance(data, "pandas", "Series") or _is_instance(data, "numpy", "ndarray"):
            data = data.tolist()
        elif _is_instance(data, "pyarrow", "Array", "ChunkedArray"):
            data = data.to_pylist()
        elif hasattr(data, "__arrow_c_stream__"):
            return _write_table(data, stem.with_suffix(".parquet"))
        elif isinstance(data, Mapping):
            data = _rows_of(data, source)
        with stem.with_suffix(".jsonl").open("wb") as file:
            file.writelines(self._line(row, f"{source}[{n}]") for n, row in enumerate(data))
        return stem.with_suffix(".jsonl")

    def _written_splits(self, splits: Mapping[str, Any], folder: Path, source: str) -> Path:
        if len(splits) == 1:
            return self._written(next(iter(splits.values())), folder, source)
        if "train" not in splits or {*splits} - {"train", "validation", "test"}:
            raise ShoalError(
                f"{source} has the splits {', '.join(splits)}; choose one, as in "
                f"{source}={source}[{next(iter(splits), 'train')!r}]."
            )
        folder.mkdir()
        for name, split in splits.items():
            self._written(split, folder / name, f"{source}[{name!r}]")
        return folder

    def _line(self, record: Any, where: str) -> bytes:
        if isinstance(record, str) or _is_chat(record):
            record = {self.text_field if isinstance(record, str) else "messages": record}
        if not isinstance(record, Mapping):
            raise ShoalError(f"{where} is {record!r:.50}; give each record as a dict or a text.")
        try:
            return json.dumps(record, default=plain).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise ShoalError(f"{where} cannot be stored: {error}; convert or drop it.") from None

    def reworded(self, message: str) -> str:
        """Name records as the program does: line 3 of the file for `data` is data[2]."""
        for path, source in self._sources.items():

            def named(found: re.Match[str], source: str = source) -> str:
                split = f"[{found[1]!r}]" if found[1] else ""
                return source + split + (f"[{int(found[2]) - 1}]" if found[2] else "")

            place = r"(?:/(\w+)\.\w+)?(?:, (?:line|row) (\d+))?"
            message = re.sub(re.escape(str(path)) + place, named, message)
        return message

    def discard(self, unless_in: str = "") -> None:
        """Delete what this call has written, but for the files that a text names."""
        for path in reversed(self._made):
            with suppress(OSError):
                if path.parent != self.folder:
                    path.rmdir()
                elif path.name not in unless_in:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _rows_of(columns: Mapping[str, Any], source: str) -> Iterable[dict[str, Any]]:
    lengths = {
        len(column) if hasattr(column, "__len__") and not isinstance(column, str | Mapping) else 0
        for column in columns.values()
    }
    if len(lengths) > 1 or 0 in lengths:
        raise ShoalError(
            f"{source} is a dict whose values are not equally long columns; put a single record "
            "in a list."
        )
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _of_frame(frame: Any, source: str) -> Any:
    """Return an Arrow table, or records if a column has objects, which Arrow would make alike."""
    import pyarrow as pa

    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    if not frame.columns.is_unique:
        raise ShoalError(f"{source} has two columns of one name; rename or drop one.")
    infer = sys.modules["pandas"].api.types.infer_dtype
    objects = (column for _, column in frame.items() if column.dtype == object)
    if all(infer(column) == "string" for column in objects):
        with suppress(pa.ArrowException, UnicodeError):
            return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _write_table(table: Any, path: Path) -> Path:
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table(table), path)
    return path


def _has_arrays(data: Any) -> bool:
    return isinstance(data, Mapping) and all(getattr(v, "ndim", 0) > 1 for v in data.values())


def _write_arrays(data: Any, path: Path, source: str) -> Path:
    import numpy as np

    try:
        if hasattr(data, "ndim") and not hasattr(data, "columns"):
            data = {"x": data}
        elif not hasattr(data, "items"):
            rows = data.to_pylist() if hasattr(data, "to_pylist") else list(data)
            data = {name: [row[name] for row in rows] for name in rows[0]}
        lists = {k: v.detach().cpu() if hasattr(v, "detach") else list(v) for k, v in data.items()}
        arrays: dict[str, Any] = {name: np.asarray(values) for name, values in lists.items()}
        if any(array.dtype.kind not in "biufc" for array in arrays.values()):
            raise TypeError("they are not numbers")
    except (TypeError, ValueError, LookupError) as error:
        raise ShoalError(
            f"{source} is not arrays of one shape each ({error!s:.100}); give them as "
            '{"x": inputs, "y": outputs}.'
        ) from None
    np.savez(path, **arrays)
    return path
