"""A Hugging Face model, from a folder or the hub: its settings, and its weights in parts."""

from __future__ import annotations

import json
import os
import pickle
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from shoal.data.digests import json_digest, known_digest
from shoal.data.stored import Stored, WeightFiles
from shoal.errors import ShoalError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ADAPTER = "adapter_config.json"
_SETTINGS = ("config.json", ADAPTER)
_SIGNS = (*_SETTINGS, "tokenizer.json", "vocab.json", "vocab.txt")
WHOLE = "model.safetensors"
_WEIGHTS = (WHOLE, "pytorch_model.bin")
_OF_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|distcp|h5|keras|msgpack|onnx|ot|gguf|ggml|tflite|pb|np[yz]|pkl"
    r"|nemo|mlmodel|mlpackage|pdparams|engine)($|[./_-])"
)
_HASHED_AT_ONCE = 8
_UNREADABLE = (
    OSError,
    SafetensorError,
    RuntimeError,
    EOFError,
    AttributeError,
    pickle.UnpicklingError,
)
_unreachable: set[str] = set()
"""Models for which the hub has been tried in vain. Each further try would take as long."""


def is_hub_name(name: str) -> bool:
    """Say whether it is NAME or NAME@REVISION, and no path that exists."""
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", name)
    return bool(is_name) and not Path(name).exists()


def _on_hub(name: str) -> dict[str, Any]:
    repository, _, revision = name.partition("@")
    return {"repo_id": repository, "revision": revision or None}


def _is_unreachable(name: str) -> bool:
    return _on_hub(name)["repo_id"] in _unreachable


def hub_file(name: str, file: str, option: str) -> Path | None:
    """Return the hub's cached copy of a model's file, or None if the model has no such file.

    Without the hub, a model is those of its files that are in the cache.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    model = _on_hub(name)
    try:
        return Path(hf_hub_download(**model, filename=file, local_files_only=_is_unreachable(name)))
    except LocalEntryNotFoundError as error:
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None  # A mirror may not say what it lacks, as the hub does.
        if any(isinstance(try_to_load_from_cache(**model, filename=sign), str) for sign in _SIGNS):
            _unreachable.add(model["repo_id"])
            return None
        reason = "the hub cannot be reached, or has no such model"
    except EntryNotFoundError:
        return None
    except Exception as error:  # Its HTTP client's errors differ between releases.
        reason = str(error).strip().splitlines()[0].rstrip(".")
    raise _not_on_hub(name, option, reason)


def _not_on_hub(name: str, option: str, reason: str) -> ShoalError:
    return ShoalError(
        f"{option} {name} is not a file or folder, and not to be had from the Hugging Face hub "
        f"({reason}); check the name, or give a local copy."
    )


def import_transformers(purpose: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ShoalError(
            f"{purpose} needs transformers; install it with pip install 'shoal[transformers]'."
        ) from None
    return transformers


def digest_of_files(paths: Iterable[Path], more: object = None) -> str:
    """Return a SHA-256 of all the bytes of some files, and of any `more` in JSON."""
    try:
        with ThreadPoolExecutor(_HASHED_AT_ONCE) as pool:
            digests = list(pool.map(known_digest, paths))
    except OSError as error:
        raise ShoalError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return json_digest([digests, more])


def _is_apart(names: Collection[str]) -> bool:
    """Say whether a folder that has these files is a run, or a model of its own."""
    has_settings = any(name in names for name in _SETTINGS)
    return "config.toml" in names or (has_settings and any(map(_OF_WEIGHTS.search, names)))


def _names_in(folder: Path, top: Path) -> Iterator[str]:
    """Yield the files below a model's folder, but for those of models and runs inside it."""
    paths = [path for path in sorted(folder.glob("*")) if not path.name.startswith(".")]
    if folder == top or not _is_apart([path.name for path in paths]):
        for path in paths:
            if path.is_file():
                yield path.relative_to(top).as_posix()
            elif not path.is_symlink():
                yield from _names_in(path, top)


class PretrainedModel:
    """A model's files, in a folder or on the hub. `option` is the one that named it."""

    def __init__(self, source: str, option: str = "--init-from") -> None:
        self.source, self._option, self._files = source, option, WeightFiles()

    @cached_property
    def address(self) -> str:
        """Where it can be found again: an absolute path, or NAME@COMMIT."""
        if not is_hub_name(self.source):
            return os.path.abspath(self.source)
        for path in filter(None, (hub_file(self.source, sign, self._option) for sign in _SIGNS)):
            return f"{_on_hub(self.source)['repo_id']}@{path.parent.name}"
        raise _not_on_hub(self.source, self._option, "it has no such model")

    def name_and_revision(self) -> tuple[str, str | None]:
        """Return its address as transformers and peft take it."""
        if not is_hub_name(self.address):
            return self.address, None
        return _on_hub(self.address)["repo_id"], _on_hub(self.address)["revision"]

    def file(self, name: str) -> Path | None:
        if is_hub_name(self.source):
            return hub_file(self.address, name, self._option)
        return path if (path := Path(self.source, name)).is_file() else None

    def has_any(self, *files: str) -> bool:
        return any(map(self.file, files))

    def refusal(self, problem: str) -> ShoalError:
        return ShoalError(f"{self._option} {self.source} {problem}")

    def _lacking(self, problem: str) -> ShoalError:
        if _is_unreachable(self.source):
            problem = "is not whole in the cache, and the hub cannot be reached; try again later."
        return self.refusal(problem)

    def settings_in(self, name: str) -> dict[str, Any]:
        """Read one of the model's JSON files. The result is empty if there is none."""
        return self._json(path) if (path := self.file(name)) else {}

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise self.refusal(f"has a damaged {path.name}; copy it again.") from None

    @cached_property
    def settings(self) -> dict[str, Any]:
        if (alone := Path(self.source)).is_file():
            return self._json(alone)
        if (path := self.file("config.json")) is None:
            raise self.refusal("is neither a run folder nor a model with a config.json; check it.")
        return self._json(path)

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files of its weights, after their index if they have one."""
        for name in _WEIGHTS:
            if whole := self.file(name):
                return [whole]
            if index := self.file(f"{name}.index.json"):
                parts = sorted(set(self._json(index).get("weight_map", {}).values()))
                paths = [self.file(part) if Path(part).name == part else None for part in parts]
                if None in paths:
                    raise self._lacking(f"lacks {parts[paths.index(None)]}; copy it again.")
                return [index, *filter(None, paths)]
        raise self._lacking(f"has no {' or '.join(_WEIGHTS)}; give a model with weights.")

    @cached_property
    def weights(self) -> dict[str, Stored]:
        parts = (path for path in self.weight_files if path.suffix != ".json")
        return {key: stored for path in parts for key, stored in self.open(path).items()}

    def digest(self) -> str:
        """Return a checksum of all of its weights."""
        return digest_of_files(self.weight_files)

    def other_files(self) -> dict[str, Path]:
        """Return all of its files that are neither weights nor hidden, by their relative names."""
        if (settings := next(filter(None, map(self.file, _SETTINGS)), None)) is None:
            return {}
        folder = settings.parent
        for name in self._listed() if is_hub_name(self.source) else ():
            if not (_OF_WEIGHTS.search(name) or any(p[0] == "." for p in PurePath(name).parts)):
                self.file(name)
        files = {n: folder / n for n in _names_in(folder, folder) if not _OF_WEIGHTS.search(n)}
        if not settings.resolve().is_relative_to(real := folder.resolve()):
            return files  # It is made of links, as in the hub's cache.
        # A stranger's link could lead to a private file, and an export is there to be shared.
        return {name: path for name, path in files.items() if path.resolve().is_relative_to(real)}

    def _listed(self) -> list[str]:
        """Return the names of its files on the hub, or none if that cannot be asked."""
        from huggingface_hub import list_repo_files

        with suppress(Exception):  # Its HTTP client's errors differ between releases.
            return [] if _is_unreachable(self.source) else list_repo_files(**_on_hub(self.address))
        return []

    def open(self, path: Path) -> dict[str, Stored]:
        import torch

        try:
            if path.suffix == ".bin":
                tensors = torch.load(path, "cpu", weights_only=True)
                return {name: Stored.of(tensor) for name, tensor in tensors.items()}
            return self._files.tensors(path)
        except _UNREADABLE:
            raise self.refusal(
                f"has a {path.name} that is damaged, or holds more than tensors; copy it again."
            ) from None

    def reader(self, name: str, shape: torch.Size) -> Callable[[tuple[slice, ...]], Tensor]:
        """Return a function from an index to that part of a weight, once it is seen to have
        `shape`.
        """
        weight = self.weights[name]
        if (found := weight.shape) != shape:
            raise self.refusal(
                f"has {name} of shape {list(found)}, and its config.json implies {list(shape)}; "
                "copy both from one model."
            )
        if not weight.dtype.is_floating_point:
            raise self.refusal(f"has {name} as integers; give a model that is not quantized.")
        return weight.read
