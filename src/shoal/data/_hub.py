"""A Hugging Face model, from a folder or the hub: its settings, and its weights in parts."""

import json
import pickle
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from shoal.data._stored import Stored, WeightFiles
from shoal.errors import ShoalError

_SIGNS = ("config.json", "tokenizer.json", "vocab.json", "vocab.txt")
WHOLE = "model.safetensors"
_WEIGHTS = (WHOLE, "pytorch_model.bin")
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
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name).exists()


def hub_file(name: str, file: str, option: str) -> Path | None:
    """The hub's cached copy of a model's file, or None if the model has no such file.

    Without the hub, a model is those of its files that are in the cache.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(name, file, local_files_only=name in _unreachable))
    except LocalEntryNotFoundError:
        if any(isinstance(try_to_load_from_cache(name, known), str) for known in _SIGNS):
            _unreachable.add(name)
            return None
        reason = "the hub cannot be reached, or has no such model"
    except EntryNotFoundError:
        return None
    except Exception as error:  # Its HTTP client's errors differ between releases.
        reason = str(error).strip().splitlines()[0].rstrip(".")
    raise ShoalError(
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


class PretrainedModel:
    """`option` is the one that named it."""

    def __init__(self, source: str, option: str = "--init-from") -> None:
        self.source, self._option, self._files = source, option, WeightFiles()

    def file(self, name: str) -> Path | None:
        if is_hub_name(self.source):
            return hub_file(self.source, name, self._option)
        return path if (path := Path(self.source, name)).is_file() else None

    def has_any(self, *files: str) -> bool:
        return any(map(self.file, files))

    def refusal(self, problem: str) -> ShoalError:
        return ShoalError(f"{self._option} {self.source} {problem}")

    def _lacking(self, problem: str) -> ShoalError:
        if self.source in _unreachable:
            problem = "is not whole in the cache, and the hub cannot be reached; try again later."
        return self.refusal(problem)

    def settings_in(self, name: str) -> dict[str, Any]:
        """Nothing, if it has no such file."""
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
    def weights(self) -> dict[str, Stored]:
        for name in _WEIGHTS:
            if whole := self.file(name):
                return self.open(whole)
            if index := self.file(f"{name}.index.json"):
                parts = sorted(set(self._json(index).get("weight_map", {}).values()))
                paths = [self.file(part) if Path(part).name == part else None for part in parts]
                if None in paths:
                    raise self._lacking(f"lacks {parts[paths.index(None)]}; copy it again.")
                return {k: v for path in paths if path for k, v in self.open(path).items()}
        raise self._lacking(f"has no {' or '.join(_WEIGHTS)}; give a model with weights.")

    def open(self, path: Path) -> dict[str, Stored]:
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
        """A function from an index to that part of a weight, once it is seen to have `shape`."""
        weight = self.weights[name]
        if (found := weight.shape) != shape:
            raise self.refusal(
                f"has {name} of shape {list(found)}, and its config.json implies {list(shape)}; "
                "copy both from one model."
            )
        if not weight.dtype.is_floating_point:
            raise self.refusal(f"has {name} as integers; give a model that is not quantized.")
        return weight.read
