"""A batch is (inputs, targets), each a tensor or a tuple or dict of them, with samples first."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shoal.devices import device_of
from shoal.distributed import map_tensors
from shoal.errors import ShoalError
from shoal.ops import IGNORED
from shoal.parallel.protocols import ReadsOnHost

LossFunction = Callable[[Any, Any], Tensor | Mapping[str, Tensor]]
Count = Callable[[Any], float | Tensor | Mapping[str, float]]


def to_device(batch: Any, device: torch.device) -> Any:
    def move(tensor: Tensor) -> Tensor:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if plain and tensor.is_cpu and tensor.device != device and not tensor.requires_grad:
            return device_of(device).upload(tensor, device)
        return tensor.to(device)

    return map_tensors(batch, move)


def inputs_for(model: nn.Module, inputs: Any, device: torch.device) -> Any:
    """On the device, but for those that the model reads on the host."""
    if isinstance(model, ReadsOnHost):
        return *inputs[: model._host_inputs], *to_device(inputs[model._host_inputs :], device)
    return to_device(inputs, device)


def samples_in(batch: Any) -> int:
    lengths: set[int] = set()
    map_tensors(batch, lambda tensor: lengths.update(tensor.shape[:1]))
    if len(lengths) != 1:
        raise ShoalError(
            f"the batch's tensors have {sorted(lengths)} samples; give all of them the same first "
            "dimension."
        )
    return lengths.pop()


def count_targets(targets: Any) -> int:
    """Class labels that are not ignored; for any other targets, samples."""
    if isinstance(targets, Tensor) and targets.dtype == torch.int64:
        return int((targets != IGNORED).sum())
    return samples_in(targets)


def named(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {"loss": value}


def call_model(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def micro_batches(batch: Any, passes: int) -> list[tuple[int, int, Any]]:
    """(start, stop, samples) for `passes` even runs of the batch, some of them perhaps empty."""
    samples = samples_in(batch)
    bounds = [-(-samples * done // passes) for done in range(passes + 1)]

    def cut(start: int, stop: int) -> Any:
        return map_tensors(batch, lambda t: t[start:stop] if t.dim() else t)

    return [(start, stop, cut(start, stop)) for start, stop in pairwise(bounds)]


def loss_sums(losses: Any, counts: Any) -> dict[str, Tensor]:
    """Named sums, from what a loss function and its count return."""
    if named(losses).keys() != named(counts).keys():
        raise ShoalError(
            f"the loss has terms {sorted(named(losses))} and the count {sorted(named(counts))}; "
            "give each named sum a count of the same name."
        )
    if isinstance(losses, Mapping):
        return dict(losses)
    number = float(named(counts)["loss"])
    # The mean of nothing is NaN, but this rank must still run backward with its peers.
    return {"loss": (losses if number else losses.nan_to_num()) * number}
