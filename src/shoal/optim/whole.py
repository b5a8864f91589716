"""Runs any optimizer on whole tensors."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.distributed import Placement, broadcast, local, local_grad, placement_of
from shoal.errors import ShoalError

_NOT_SETTINGS = ("params", "param_names")


class Whole(Optimizer):
    """`kind(params, **settings)`, for an optimizer that needs each tensor whole, such as Adafactor.

    One rank keeps a split tensor's state, updates it, and sends the others their parts. Every rank
    calls `step`. `shoal.save` stores the state as that of `kind` itself, so it loads on any layout.
    """

    def __init__(
        self, kind: Callable[..., Optimizer], params: Iterable[Any], **settings: Any
    ) -> None:
        if not callable(kind) or kind is torch.optim.LBFGS:
            raise ShoalError(
                "Whole takes the class of an optimizer that treats each tensor by itself, as in "
                "Whole(torch.optim.Adafactor, model.parameters(), lr=0.01)."
            )
        self._make = lambda group: kind([group], **settings)
        self._copies: dict[Tensor, Tensor] = {}
        self._owners: dict[Tensor, int] = {}
        self._loads: Counter[int] = Counter()
        super().__init__(params, {})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        self._copies |= {parameter: self._copy_of(parameter) for parameter in group["params"]}
        inner = {**_settings(group), "params": [self._copies[p] for p in group["params"]]}
        if len(self.param_groups) == 1:
            self.inner = self._make(inner)
            self.defaults = self.inner.defaults
        else:
            self.inner.add_param_group(inner)
        group.update(_settings(self.inner.param_groups[-1]))
        self._take_state(group["params"])

    def _copy_of(self, parameter: Tensor) -> Tensor:
        """Make the copy to update. A split tensor's goes to the rank with the fewest elements."""
        placement, part = placement_of(parameter), local(parameter).detach()
        if placement.mesh is None or not placement.is_split:
            return nn.Parameter(part, parameter.requires_grad)
        owner = min(range(placement.mesh.size), key=self._loads.__getitem__)
        self._owners[parameter] = owner
        self._loads[owner] += torch.Size(placement.shape).numel()
        shape = placement.shape if owner == placement.mesh.rank else [0] * len(placement.shape)
        return nn.Parameter(part.new_zeros(shape), parameter.requires_grad)

    def _state_placement(self, parameter: Tensor) -> Placement:
        placement = placement_of(parameter)
        return Placement(placement.shape, placement.mesh, owner=self._owners.get(parameter))

    def _take_state(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            state = self.inner.state.get(self._copies[parameter])
            if state and self._state_placement(parameter).here:
                self.state[parameter] = state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            inner.update(_settings(group))
        updated = [parameter for parameter in self._copies if self._gather(parameter)]
        self.inner.step()
        self.inner.zero_grad()
        for parameter in updated:
            self._scatter(parameter)
        for group, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            group.update(_settings(inner))
        self._take_state(updated)
        return loss

    def _gather(self, parameter: Tensor) -> bool:
        """Give its copy the whole value, gradient and state, if it has a gradient."""
        placement, copy = placement_of(parameter), self._copies[parameter]
        values, grad = local(parameter).detach(), local_grad(parameter)
        if placement.mesh is not None and placement.stage is not None:
            learns = torch.tensor(grad is not None, device=placement.mesh.group("pp")._device)
            learns = broadcast(learns, placement.stage, placement.mesh.group("pp"), check=False)
            grad = (values if grad is None else grad) if learns else None
        if grad is None:
            return False
        if parameter in self._owners:
            values, grad = placement.gathered(values), placement.gathered(grad)
        if self._state_placement(parameter).here:
            copy.data = values
            copy.grad = grad
            if parameter in self.state:
                self.inner.state[copy] = self.state[parameter]
        return True

    def _scatter(self, parameter: Tensor) -> None:
        placement, values = placement_of(parameter), self._copies[parameter].detach()
        if placement.mesh is not None and (owner := self._owners.get(parameter)) is not None:
            values = values if owner == placement.mesh.rank else values.new_empty(placement.shape)
            broadcast(values, owner, placement.mesh.group(), check=False)
            self._copies[parameter].data = values.new_empty([0] * values.dim())
        if placement.here:
            local(parameter).copy_(values[placement.index()])


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in _NOT_SETTINGS}
