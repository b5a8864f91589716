"""The loss of a model's own forward pass, without all its logits.

The pass runs with a stand-in for the head, which gives no rows. What the model then does to its
logits, such as scaling or capping them, is noted and done again where they are computed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.distributed import map_tensors, tensors_in
from shoal.nn.basic import TokenHead

Tail = Callable[[Tensor], Tensor]


class LazyLogits(Tensor):
    """Logits that are yet to be computed."""

    tail: Tail
    """What makes them from the head's output."""
    is_fixed: bool
    """Whether no other tensor has a part in that."""

    @classmethod
    def of(cls, empty: Tensor, tail: Tail, is_fixed: bool) -> "LazyLogits":
        if type(empty) not in (Tensor, cls):  # A trace's tensor can be of no other class.
            empty = torch.empty(empty.shape, dtype=empty.dtype, device="cpu")
        pending = empty.as_subclass(cls)
        pending.tail, pending.is_fixed = tail, is_fixed
        return pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            out = func(*args, **kwargs or {})
        if not isinstance(out, Tensor):
            return out

        def tail(logits: Tensor) -> Tensor:
            given = [args, kwargs or {}]
            some, named = map_tensors(given, lambda x: x.tail(logits) if isinstance(x, cls) else x)
            return func(*some, **named)

        is_fixed = all(isinstance(x, cls) and x.is_fixed for x in tensors_in([args, kwargs]))
        with torch._C.DisableTorchFunctionSubclass():
            return cls.of(out.detach(), tail, is_fixed)


class _StandIn(nn.Module):
    def __init__(self, head: Any, seen: list[Tensor]) -> None:
        super().__init__()
        vars(self).update(weight=head.weight, out_features=head.out_features, seen=seen)

    def forward(self, features: Tensor) -> Tensor:
        vars(self)["seen"].append(features)
        empty = features.new_empty(1, 0, vars(self)["out_features"])
        return LazyLogits.of(empty, torch.clone, True)


@contextmanager
def without_head(model: nn.Module, name: str) -> Iterator[list[Tensor]]:
    """Gives a list, to which the head's input is added."""
    home, _, slot = name.rpartition(".")
    slots, seen = model.get_submodule(home)._modules, list[Tensor]()
    head, slots[slot] = slots[slot], _StandIn(slots[slot], seen)
    try:
        yield seen
    finally:
        slots[slot] = head


def scale_of(logits: LazyLogits, head: Any) -> float | None:
    """The factor, if that is all that the model does, and the head can take its own loss."""
    if not (logits.is_fixed and isinstance(head, TokenHead)):
        return None
    probe = torch.linspace(-64, 64, head.out_features, dtype=torch.float64, device="cpu")
    found = logits.tail(probe[None, None]).double().flatten()
    scale = float(found[-1]) / 64
    is_linear = found.shape == probe.shape and torch.allclose(found, scale * probe, rtol=1e-6)
    return scale if is_linear and (scale == 1 or head.bias is None) else None
