"""Writes a model's folder as transformers lays it out, in place of an earlier export."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from shoal.data.digests import file_digest
from shoal.data.hub import ADAPTER, WHOLE, PretrainedModel
from shoal.writing import own_json, replacing_files, usual_mode

if TYPE_CHECKING:
    from torch import Tensor

_INDEX, _SETTINGS = f"{WHOLE}.index.json", "config.json"
GENERATION = "generation_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_FURTHER = ".further-files.json"
# Of a source's files, these describe its own weights. An export writes them anew, or has none.
_NEVER_COPIED = (_SETTINGS, ADAPTER, "LOADING.md")
_METADATA = {"format": "pt"}
_FILE_BYTES = 1 << 30


def _weight_files(folder: Path) -> list[Path]:
    if homes := own_json(folder / _INDEX).get("weight_map"):
        parts = folder.glob("model-*-of-*.safetensors")
        return [folder / _INDEX, *(part for part in parts if part.name in homes.values())]
    with suppress(OSError, SafetensorError):
        if (folder / WHOLE).is_file() and safe_open(folder / WHOLE, "pt").metadata() == _METADATA:
            return [folder / WHOLE]
    return []


def tokenizer_files(folder: Path) -> list[Path]:
    """List the tokenizer's files that Shoal has written in the folder."""
    paths = [folder / "tokenizer_config.json", folder / "tokenizer.json"]
    return paths if "tokenizer_class" in own_json(paths[0]) else []


def _main_files(folder: Path) -> list[Path]:
    """List a model's main files. transformers writes a config.json in another layout."""
    if "peft_type" in own_json(folder / ADAPTER):
        files = [folder / ADAPTER, folder / ADAPTER_WEIGHTS]
    elif not (folder / _SETTINGS).exists():
        return _weight_files(folder)
    elif "model_type" in (settings := own_json(folder / _SETTINGS)):
        files = [folder / _SETTINGS, *_weight_files(folder)]
        if "version" in settings:  # A model that only Shoal loads.
            files.append(folder / "LOADING.md")
    else:
        return []
    if own_json(folder / GENERATION):
        files.append(folder / GENERATION)
    is_a_run = (folder / "config.toml").exists()
    return files if is_a_run else [*files, *tokenizer_files(folder)]


def exported_files(folder: Path) -> list[Path]:
    """Return the files of an earlier export, less any further one that has been changed since."""
    if not (listed := own_json(folder / _FURTHER).get("files")):
        return _main_files(folder)
    paths = {n: folder / n for n in listed if ".." not in Path(n).parts and not Path(n).anchor}
    same = [p for n, p in paths.items() if p.is_file() and file_digest(p) == listed[n]]
    return [*_main_files(folder), *same, folder / _FURTHER]


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def kept_files(folder: Path, run: Path) -> dict[str, Path]:
    """Return the files other than weights that a run keeps in `folder`. No link leads out."""
    files = PretrainedModel(str(folder.absolute())).other_files()
    return {name: p for name, p in files.items() if p.resolve().is_relative_to(run.resolve())}


@contextmanager
def replacing_model(
    folder: Path, adapter: bool = False, others: Mapping[str, Path] | None = None
) -> Iterator[Path]:
    """Return a folder to fill with an export, which then gets those of the `others`
    that it lacks.
    """
    ours = exported_files(folder)

    def is_wanted(name: str) -> bool:
        is_users_page = name.endswith(".md") and (folder / name).exists()
        if name in _NEVER_COPIED or (is_users_page and folder / name not in ours):
            return False
        return not (staging / name).exists()

    with replacing_files(folder, ours, last=ADAPTER if adapter else _SETTINGS) as staging:
        yield staging
        copy_files({name: p for name, p in (others or {}).items() if is_wanted(name)}, staging)
        further = {*filter(Path.is_file, staging.rglob("*"))} - {*_main_files(staging)}
        if files := {p.relative_to(staging).as_posix(): file_digest(p) for p in sorted(further)}:
            (staging / _FURTHER).write_text(json.dumps({"version": 1, "files": files}, indent=1))


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write weights into an empty folder, holding one file's worth at a time."""
    from safetensors.torch import save_file

    parts: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        with usual_mode(folder / f".part-{len(parts)}") as path:
            save_file(held, path, _METADATA)
        parts.append(list(held))
        held.clear()

    for name, tensor in weights:
        if held and sum(each.nbytes for each in held.values()) + tensor.nbytes > _FILE_BYTES:
            flush()
        held[name], total = tensor.detach().cpu().contiguous().clone(), total + tensor.nbytes
    flush()
    homes: dict[str, str] = {}
    for number, names in enumerate(parts):
        file = f"model-{number + 1:05}-of-{len(parts):05}.safetensors" if parts[1:] else WHOLE
        (folder / f".part-{number}").rename(folder / file)
        homes |= dict.fromkeys(names, file)
    if len(parts) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / _INDEX).write_text(json.dumps(index, indent=1))
