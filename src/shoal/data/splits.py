"""Finds the training, validation and test files in a data set's folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from shoal.data.datasets import is_dataset, saved_splits
from shoal.data.files import files_under, plain_suffix
from shoal.data.records import RECORD_SUFFIXES

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_TEXT = (".txt", ".text")
_TAGGED = (".conll", ".conllu", ".bio", ".iob", ".iob2")
_SUFFIXES = (*RECORD_SUFFIXES, *_TEXT, *_TAGGED, ".csv", ".tsv", ".idx")
_NOTES = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\.|_", re.IGNORECASE)


def _split_of(file: Path) -> str | None:
    """Name the split of a path within a data set, by the file's name or else by a folder's."""
    # A folder such as cohort=test holds one value of a column.
    folders = (name for name in file.parent.parts if "=" not in name.removeprefix("split="))
    for name in (file.name, *reversed([*folders])):
        words = re.findall(r"[^\W\d_]+", name.casefold())
        if name == file.name and plain_suffix(file) in _TEXT:  # Prose may be "the-last-train".
            stem = re.fullmatch(r"(?:\w+\.)?([a-z]+)[\d_-]*(?:of[\d_-]+)?\.te?xt.*", name.lower())
            words = [stem[1]] if stem else []
        if named := [_SPLITS[word] for word in words if word in _SPLITS]:
            return named[-1]
    return None


def _of_dataset_dict(folder: Path, saved: list[str]) -> dict[str, Sequence[str]]:
    """Return the folder of each split whose purpose is clear, if the one to train on is."""
    found: dict[str, Sequence[str]] = {}
    for split in dict.fromkeys(_SPLITS.values()):
        alike = [name for name in saved if _split_of(Path(name)) == split]
        if len(chosen := [split] if split in alike else alike) == 1:
            found[split] = [str(folder / chosen[0])]
    return found if "train" in found else {}


def split_files(path: str) -> dict[str, Sequence[str]]:
    """Return the files of each split, or nothing unless `path` is a folder that has splits.

    That takes a file for training, and one for another split. A file of the same kind that is
    named for no split is for training too.
    """
    if saved := saved_splits(folder := Path(path)):
        return _of_dataset_dict(folder, saved)
    inside = files_under(folder) if folder.is_dir() and not is_dataset(folder) else []
    readable = (file for file in inside if plain_suffix(file) in _SUFFIXES or is_dataset(file))
    files = [file for file in readable if not _NOTES.match(file.name)]
    names = {file: _split_of(file.relative_to(folder)) for file in files}
    if not {"train"} < (found := set(filter(None, names.values()))):
        return {}
    kinds = {plain_suffix(file) for file in files if names[file] == "train"}
    names |= {file: "train" for file in files if not names[file] and plain_suffix(file) in kinds}
    return {split: [str(file) for file in files if names[file] == split] for split in found}
