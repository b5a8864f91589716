"""How many targets a loss is the mean over, which is what weighs ranks and micro-batches."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal.errors import ShoalError
from shoal.ops import IGNORED
from shoal.parallel.batches import Count, count_targets

_CLASS_LOSSES = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}
_SIGNATURES = {function: inspect.signature(function) for function in _CLASS_LOSSES}


def _weighted(ignore_index: int, weight: Tensor | None, targets: Any) -> float:
    if not isinstance(targets, Tensor) or targets.is_floating_point():
        return count_targets(targets)
    kept = targets[targets != ignore_index]
    return len(kept) if weight is None else float(weight.cpu().double()[kept.cpu().long()].sum())


def count_for(loss_fn: Any) -> Count | None:
    """For one of torch's losses on class labels, its own denominator."""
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
    """For each pass on each rank, its count, and the denominators that its loss really had."""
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
