"""Looks at each optimizer's first step, for those that a split would lead astray."""

import warnings
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor, optim
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal.errors import ShoalError
from shoal.parallel.dtensors import placement_of

_RETIRED = "_shoal_retired"
# These treat each element by itself, so a part of a weight gets the update of the whole.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop, optim.SparseAdam),
)
_seen: "WeakSet[optim.Optimizer]" = WeakSet()


def retire(parameter: Tensor, name: str) -> None:
    """The model has a DTensor in its place, so it will never keep a gradient."""
    setattr(parameter, _RETIRED, name)


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: optim.Optimizer, *_: Any) -> None:
    if optimizer in _seen:
        return
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if retired := [getattr(p, _RETIRED) for p in parameters if hasattr(p, _RETIRED)]:
        raise ShoalError(
            f"the optimizer holds the {retired[0]} that distribute has replaced; make the "
            "optimizer after distribute."
        )
    _seen.add(optimizer)
    if isinstance(optimizer, _ELEMENTWISE) or getattr(optimizer, "_sees_whole_tensors", False):
        return
    plain = [placement_of(p) for p in parameters if not isinstance(p, DTensor)]
    if any(each.dims or (each.is_split and isinstance(optimizer, optim.LBFGS)) for each in plain):
        warnings.warn(
            f"{type(optimizer).__name__} sees only this rank's part of each weight, so unless it "
            "treats each element by itself, the result depends on the layout; use "
            "shoal.distribute, with shoal.optim.Whole.",
            stacklevel=3,
        )
