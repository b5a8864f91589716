"""A batch is (inputs, targets), each a tensor or a tuple or dict of them, with samples first."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.devices import device_of
from shoal.distributed import map_tensors
from shoal.errors import ShoalError
from shoal.ops import IGNORED

LossFunction = Callable[[Any, Any], Tensor | Mapping[str, Tensor]]
Count = Callable[[Any], float | Tensor | Mapping[str, float]]

_CLASS_LOSSES = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}
_SIGNATURES = {function: inspect.signature(function) for function in _CLASS_LOSSES}
_TRANSFORMS = {getattr(torch.fft, name) for name in torch.fft.__all__ if "fft" in name}


class ReadsOnHost(nn.Module):
    """A model whose first inputs are for tables, and so stay on the host."""

    _host_inputs: int


def to_device(batch: Any, device: torch.device) -> Any:
    def move(tensor: Tensor) -> Tensor:
        plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if plain and tensor.is_cpu and tensor.device != device and not tensor.requires_grad:
            return device_of(device).upload(tensor, device)
        return tensor.to(device)

    return map_tensors(batch, move)


def inputs_for(model: nn.Module, inputs: Any, device: torch.device) -> Any:
    """Move the inputs to the device, but for those that the model reads on the host."""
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
    """Count the class labels that are not ignored, or for other targets the samples."""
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
    """Cut the batch into even runs of (start, stop, samples), some of them perhaps empty."""
    samples = samples_in(batch)
    bounds = [-(-samples * done // passes) for done in range(passes + 1)]

    def cut(start: int, stop: int) -> Any:
        return map_tensors(batch, lambda t: t[start:stop] if t.dim() else t)

    return [(start, stop, cut(start, stop)) for start, stop in pairwise(bounds)]


def loss_sums(losses: Any, counts: Any) -> dict[str, Tensor]:
    """Return named sums, from what a loss function and its count return."""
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


def _weighted(ignore_index: int, weight: Tensor | None, targets: Any) -> float:
    if not isinstance(targets, Tensor) or targets.is_floating_point():
        return count_targets(targets)
    kept = targets[targets != ignore_index]
    return len(kept) if weight is None else float(weight.cpu().double()[kept.cpu().long()].sum())


def count_for(loss_fn: Any) -> Count | None:
    """Return the denominator of one of torch's losses on class labels, if this is one."""
    if type(loss_fn) in _CLASS_LOSSES.values():
        return partial(_weighted, loss_fn.ignore_index, loss_fn.weight)
    if isinstance(loss_fn, partial) and loss_fn.func in _CLASS_LOSSES:
        options = loss_fn.keywords
        return partial(_weighted, options.get("ignore_index", IGNORED), options.get("weight"))
    return None


class Denominators(TorchFunctionMode):
    """Notes what a loss function's means over class labels divide by, where that is unusual."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[float] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _SIGNATURES:
            given = _SIGNATURES[func].bind(*args, **kwargs or {}).arguments
            ignored, weight = given.get("ignore_index", IGNORED), given.get("weight")
            unusual = ignored != IGNORED or weight is not None
            if unusual and given.get("reduction", "mean") == "mean":
                with torch.no_grad():
                    self.found.append(_weighted(ignored, weight, given["target"]))
        return func(*args, **kwargs or {})


def require_proportional(passes: list[tuple[float, list[float]]]) -> None:
    """Refuse micro-batches whose counts are out of proportion to their losses' divisors."""
    counted = [(count, found) for count, found in passes if count and found]
    for count, found in counted:
        first_count, first_found = counted[0]
        for own, first in zip(found, first_found, strict=False):
            if abs(own / count - first / first_count) > 1e-9 * own / count:
                raise ShoalError(
                    "the loss has an ignore_index or class weights of its own, so ranks and "
                    "micro-batches were weighed wrongly; pass count=, or give a recipe counts(), "
                    "with what its mean divides by."
                )


class _EmptyTransforms(TorchFunctionMode):
    """torch's Fourier transforms refuse an empty batch, so they get one sample of zeros."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        x = args[0] if args else None
        if func in _TRANSFORMS and isinstance(x, Tensor) and not x.numel():
            dim = x.shape.index(0)
            return func(x.sum(dim, keepdim=True), *args[1:], **kwargs or {}).narrow(dim, 0, 0)
        return func(*args, **kwargs or {})


def pass_of(samples: int) -> AbstractContextManager[Any]:
    """Allow a micro-batch with no samples, which a rank runs to answer its peers' collectives."""
    return nullcontext() if samples else _EmptyTransforms()
