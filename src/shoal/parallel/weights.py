"""Each parameter has two faces on the same memory: one for users, and one for passes."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shoal.errors import ShoalError
from shoal.parallel.dtensors import (
    as_dtensor,
    local,
    local_grad,
    mark,
    placed_like,
    placement_of,
    set_local,
)
from shoal.parallel.optimizers import retire
from shoal.parallel.placement import Placement

Slot = tuple[nn.Module, str]


class Weight:
    """Modules hold `outer` between passes, and `current` during one.

    `inner` collects the gradient. It is a plain tensor, which `current` then is too; or it is
    FSDP2's shard, and FSDP2 makes `current` the whole weight while a block runs.
    """

    def __init__(
        self,
        name: str,
        outer: Tensor,
        placement: Placement,
        slots: list[Slot],
        original: Tensor | None = None,
    ) -> None:
        """The `original` parameter serves as `inner`, as the model may hold it in other places."""
        self.name, self.outer, self.placement, self.slots = name, outer, placement, slots
        self.inner = self._current = outer
        self._in_pass = False
        if isinstance(outer, DTensor) and placement.here:
            plain = nn.Parameter(local(outer), outer.requires_grad)
            self.inner = self._current = plain if original is None else original
        elif placement.is_split:
            mark(outer, placement)

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy shares nothing with FSDP2's state, and starts its own."""
        return object.__new__, (Weight,), (self.name, self.outer, self.placement, self.slots)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Weight.__init__(self, *state)

    @property
    def current(self) -> Tensor:
        return self._current

    @current.setter
    def current(self, tensor: Tensor) -> None:
        self._current = tensor
        if self._in_pass:
            self.put(tensor)

    def put(self, tensor: Any) -> None:
        for module, name in self.slots:
            module._parameters[name] = tensor

    def has_moved(self) -> bool:
        """Whether `outer` has other memory than `inner`, as after `model.double()`."""
        if any(module._parameters.get(name) is not self.outer for module, name in self.slots):
            raise ShoalError(
                f"{self.name} was replaced after the model was split; change its values with "
                "copy_(), or replace it before the split."
            )
        return local(self.outer).data_ptr() != local(self.inner).data_ptr()

    def enter(self) -> None:
        if self.inner.requires_grad != self.outer.requires_grad:
            self.inner.requires_grad_(self.outer.requires_grad)
        self._in_pass = True
        self.put(self._current)

    def leave(self) -> None:
        self._in_pass = False
        self.put(self.outer)
        if local(self.outer).data_ptr() != local(self.inner).data_ptr():
            set_local(self.outer, local(self.inner))

    @property
    def grad(self) -> Tensor | None:
        """This rank's part of what `inner` has collected."""
        return None if self.inner.grad is None else local(self.inner.grad)

    @grad.setter
    def grad(self, part: Tensor | None) -> None:
        self.inner.grad = None if part is None else placed_like(part, self.inner)

    def take_gradient(self) -> None:
        """Before a backward pass, which adds to the gradient that the user has left."""
        if (part := local_grad(self.outer)) is not None and not self._is_hooked():
            self.grad, self.outer.grad = part, None

    def give_gradient(self, reduced: bool) -> None:
        if (part := self.grad) is None:
            return
        grad = placed_like(part, self.outer)
        if self._is_hooked():
            if not reduced:
                return
            torch.autograd.backward(self.outer, grad)
        elif (penalty := local_grad(self.outer)) is None:
            self.outer.grad = grad
        else:
            penalty.add_(part)
        self.grad = None

    def _is_hooked(self) -> bool:
        """A user's hooks run only if the gradient arrives through autograd."""
        return bool(self.outer._backward_hooks or self.outer._post_accumulate_grad_hooks)


def dtensor_for(name: str, parameter: Tensor, placement: Placement) -> Tensor:
    """A DTensor on the same memory, which takes over the parameter's attributes and hooks."""
    outer = nn.Parameter(as_dtensor(parameter, placement), parameter.requires_grad)
    vars(outer).update(vars(parameter))
    retire(parameter, name)
    before, after = parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}
    while before:
        hook([outer], before=partial(_on_whole, before.pop(next(iter(before)))))
    while after:
        hook([outer], after=after.pop(next(iter(after))))
    if "fsdp" in placement.dims:
        hook([parameter], partial(_refuse_stale, name))
    return outer


def _on_whole(function: Callable[[Tensor], Tensor | None], grad: Any) -> Tensor:
    """A hook from before the split was written for a plain, whole gradient.

    Only the weight's own stage gets here.
    """
    placement = replace(placement_of(grad), stage=None)
    changed = function(values := placement.gathered(local(grad)))
    part = (values if changed is None else changed)[placement.index()]
    return placed_like(part.contiguous(), grad)


def _refuse_stale(name: str, _: Tensor) -> None:
    raise ShoalError(
        f"the model uses {name} through a reference from before the split, and under fsdp that is "
        "only a shard; read it from its module each time."
    )


def keep_hooks(tensor: Tensor) -> None:
    """After `swap_tensors` autograd no longer knows them. Assigning them registers them again."""
    for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, kind):
            setattr(tensor, kind, hooks)


def hook(leaves: Iterable[Tensor], before: Any = None, after: Any = None) -> list[Any]:
    """Call these around each leaf's gradient, also for one that is frozen now and thawed later."""
    handles = []
    for leaf in leaves:
        if leaf.is_floating_point() or leaf.is_complex():
            trained = leaf.requires_grad
            leaf.requires_grad_()
            handles += [leaf.register_hook(before)] if before else []
            handles += [leaf.register_post_accumulate_grad_hook(after)] if after else []
            leaf.requires_grad_(trained)
    return handles
