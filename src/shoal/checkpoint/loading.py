"""Reads a checkpoint into a model on any layout. Each rank reads only its own parts."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shoal.checkpoint.manifest import Damaged, Manifest, is_of_a_region
from shoal.checkpoint.state import (
    Placed,
    kind_of,
    live_value,
    model_tensors,
    named_groups,
    region_of,
    state_homes,
    state_placement,
)
from shoal.checkpoint.tables import misfit, read_tables
from shoal.data import file_digest
from shoal.distributed import Group, Placement, everyone, taking_time
from shoal.errors import ShoalError
from shoal.optim import Offloaded, Whole
from shoal.row_parameters import tables

# These say how an optimizer runs on this device, and not what it computes.
_LOCAL_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable")
# An open file keeps the pages that were read from it, and opening it again parses its whole header.
_MOST_MAPPED = 1 << 24


def load(
    folder: str | os.PathLike[str], *, model: nn.Module, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Restore what `shoal.save` wrote, on any layout, and return its `extra`.

    Every rank calls it. Nothing is changed unless the checkpoint is sound and fits the model.
    """
    return load_in(everyone(), Path(folder), model, optimizer)


def load_in(
    group: Group,
    folder: Path,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    verified: bool = False,
) -> dict[str, Any]:
    with taking_time(group):
        reader = _Reader(folder)
        if not verified:
            reader.manifest.verify(folder, group)
        tensors = model_tensors(model)
        reader.check_model(tensors)
        if problem := misfit(reader.manifest, tables(model)):
            raise reader._misfit(problem)
        if optimizer is not None:
            reader.check_optimizer(optimizer, named_groups(model, optimizer))
            reader.check_regions(model, optimizer)
    with taking_time(group):
        try:
            with torch.no_grad():
                for key, (tensor, placement) in tensors.items():
                    if placement.here:
                        tensor.copy_(reader.read(key, placement.index()))
            state = None if optimizer is None else _optimizer_state_dict(reader, model, optimizer)
        except (KeyError, SafetensorError) as error:
            raise Damaged(f"{folder} lacks a part ({error})") from None
    if optimizer is not None and state is not None:
        try:
            optimizer.load_state_dict(state)
        except KeyError as error:
            raise Damaged(f"{folder} lacks a part of the optimizer's state ({error})") from None
    read_tables(folder, reader.manifest, tables(model), group)
    return reader.manifest.extra


class _Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)
        self._open: dict[str, Any] = {}

    def _misfit(self, problem: str) -> ShoalError:
        return ShoalError(f"the checkpoint {self.folder} {problem}; build it as it was when saved.")

    def check_model(self, tensors: Mapping[str, Placed]) -> None:
        saved = self.manifest.tensors
        for key in saved:
            if key.startswith("model/") and key not in tensors:
                raise self._misfit(f"has {key.removeprefix('model/')}, which the model lacks")
        for key, (tensor, placement) in tensors.items():
            name, shape = key.removeprefix("model/"), list(placement.shape)
            if key not in saved:
                raise self._misfit(f"lacks {name}, which the model has")
            if saved[key].shape != shape:
                raise self._misfit(f"has {name} of shape {saved[key].shape}, and the model {shape}")
            if saved[key].dtype.startswith("complex") and not tensor.is_complex():
                raise self._misfit(f"has a complex {name}, and the model a real one")
            if tensor.is_meta:
                raise ShoalError(f"{name} is on the meta device; call distribute before load.")

    def check_optimizer(self, optimizer: Optimizer, groups: list[dict[str, Tensor]]) -> None:
        saved, kind = self.manifest.optimizer, kind_of(optimizer)
        if saved is None:
            raise ShoalError(
                f"the checkpoint {self.folder} has no optimizer; leave optimizer= out."
            )
        if saved["kind"] != kind:
            raise self._misfit(f"was saved from {saved['kind']}, and the optimizer is {kind}")
        if [set(group["params"]) for group in saved["groups"]] != [set(group) for group in groups]:
            raise self._misfit("groups its parameters differently from the optimizer")

    def check_regions(self, model: nn.Module, optimizer: Optimizer) -> None:
        homes, saved = state_homes(model, optimizer), self.manifest.tensors
        parameters = {n: p for group in named_groups(model, optimizer) for n, p in group.items()}
        for key in {key.rpartition("@")[0] for key in saved if is_of_a_region(key)}:
            parameter = parameters[key.removeprefix("optimizer/").rpartition("/")[0]]
            fits = key + region_of(homes[parameter]) in saved and not isinstance(parameter, DTensor)
            if homes[parameter].here and not fits:
                raise ShoalError(
                    f"the checkpoint {self.folder} has {kind_of(optimizer)}'s state for each "
                    "rank's part of a weight; split it as it was, and give the optimizer each "
                    "parameter's to_local(), or leave optimizer= out."
                )

    def read(self, key: str, wanted: tuple[slice, ...]) -> Tensor:
        """Return a part of a tensor, joined from the pieces that overlap it."""
        entry = self.manifest.tensors[key]
        sizes = [part.stop - part.start for part in wanted]
        result = torch.empty(sizes, dtype=getattr(torch, entry.dtype), device="cpu")
        out = torch.view_as_real(result) if result.is_complex() else result
        for piece in entry.pieces:
            source, target = [], []
            for part, offset, size in zip(wanted, piece.offsets, piece.shape, strict=True):
                start, stop = max(part.start, offset), min(part.stop, offset + size)
                if start >= stop:
                    break
                source.append(slice(start - offset, stop - offset))
                target.append(slice(start - part.start, stop - part.start))
            else:
                file = self._file(piece.file)
                values = file.get_slice(key)[tuple(source)] if source else file.get_tensor(key)
                out[tuple(target)] = values
        return result

    def _file(self, name: str) -> Any:
        if name not in self._open:
            self._open[name] = safe_open(self.folder / name, "pt")
        return self._open[name]


class SavedWeights(Mapping[str, Tensor]):
    """A checkpoint's whole parameters and buffers, each read when it is asked for."""

    def __init__(self, folder: Path, digest: Callable[[Path], str] = file_digest) -> None:
        self.folder, self._reader, self._mapped = folder, _Reader(folder), 0
        self._reader.manifest.verify(folder, Group((0,), 0), digest)

    def __iter__(self) -> Iterator[str]:
        keys = self._reader.manifest.tensors
        return (key.removeprefix("model/") for key in keys if key.startswith("model/"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Tensor:
        shape = self._reader.manifest.tensors[f"model/{name}"].shape
        return self.part(name, Placement(shape).index())

    def entry(self, name: str) -> tuple[torch.Size, torch.dtype]:
        entry = self._reader.manifest.tensors[f"model/{name}"]
        return torch.Size(entry.shape), getattr(torch, entry.dtype)

    def part(self, name: str, index: tuple[slice, ...]) -> Tensor:
        tensor = self._reader.read(f"model/{name}", index)
        self._mapped += tensor.nbytes
        if self._mapped > _MOST_MAPPED:
            self._reader._open.clear()
            self._mapped = 0
        return tensor


def _optimizer_state_dict(
    reader: _Reader, model: nn.Module, optimizer: Optimizer
) -> dict[str, Any]:
    saved, homes = reader.manifest.optimizer, state_homes(model, optimizer)
    assert saved is not None
    groups, is_whole = named_groups(model, optimizer), isinstance(optimizer, Whole)
    # An optimizer steps another stage's DTensors too, which are empty here.
    parameters = {
        name: parameter
        for group in groups
        for name, parameter in group.items()
        if homes[parameter].here or (isinstance(parameter, DTensor) and not is_whole)
    }
    state = {name: dict(fields) for name, fields in saved["state"].items() if name in parameters}
    for key, entry in reader.manifest.tensors.items():
        name, _, field = key.removeprefix("optimizer/").rpartition("/")
        if not key.startswith("optimizer/") or name not in parameters:
            continue
        home, (field, at, region) = homes[parameters[name]], field.partition("@")
        if at and at + region != region_of(home):
            continue
        placement = state_placement(entry.shape, home.shape, home)
        index = (Placement(entry.shape) if at else placement).index()
        part = reader.read(key, index if home.here or not index else (slice(0, 0), *index[1:]))
        value = part if is_whole else live_value(field, part, parameters[name], placement)
        if isinstance(optimizer, Offloaded):
            value = optimizer.stored(value, parameters[name])
        state.setdefault(name, {})[field] = value
    settings = [
        {
            **current,
            **{k: _like(current.get(k), v) for k, v in old.items() if k not in _LOCAL_SETTINGS},
            "params": list(group),
        }
        for current, old, group in zip(optimizer.param_groups, saved["groups"], groups, strict=True)
    ]
    return {"state": state, "param_groups": settings}


def _like(current: Any, value: Any) -> Any:
    """Return a setting from JSON, in the type that the optimizer keeps it in."""
    if isinstance(current, Tensor):
        return current.new_tensor(value)
    return tuple(value) if isinstance(current, tuple) and isinstance(value, list) else value
