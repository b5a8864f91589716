"""Writes a model's folder as transformers lays it out, in place of an earlier export."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shoal._writing import own_json, replacing_files, usual_mode
from shoal.data._hub import WHOLE

_INDEX, _SETTINGS = f"{WHOLE}.index.json", "config.json"
GENERATION = "generation_config.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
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
    """Those that Shoal has written in the folder."""
    paths = [folder / "tokenizer_config.json", folder / "tokenizer.json"]
    return paths if "tokenizer_class" in own_json(paths[0]) else []


def exported_files(folder: Path) -> list[Path]:
    """Those of an earlier export. Transformers always writes a config.json, in another layout."""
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


def replacing_model(folder: Path, adapter: bool = False) -> AbstractContextManager[Path]:
    return replacing_files(folder, exported_files(folder), last=ADAPTER if adapter else _SETTINGS)


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Into an empty folder, holding one file's worth at a time."""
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
