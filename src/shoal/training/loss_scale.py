"""Dynamic loss scaling for fp16, with one decision for all ranks."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shoal.devices import Device
from shoal.distributed import Group, gather_json, local, local_grad
from shoal.errors import ShoalError
from shoal.row_parameters import tables

_GROWTH_STEPS = 2000
_LARGEST = 2.0**24


class LossScale:
    """Halves at an overflow, and doubles after a long run of steps without one.

    The device's scaler only multiplies, divides and notices. Left to decide, it would skip a step
    on the one rank whose experts overflowed.
    """

    def __init__(self, device: Device, scale: float, good_steps: int = 0) -> None:
        self.scale, self._good_steps = scale, good_steps
        self._scaler = device.loss_scaler(scale)

    def state(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps}

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def unscale(self, model: nn.Module) -> bool:
        """Divide the gradients by the scale. False if the scaler saw an overflow on this rank."""
        for table in tables(model).values():
            table._scale(1 / self.scale)
        held = [_as_real(p) for p in model.parameters() if p.grad is not None]
        # The scaler steps an optimizer only if all is well, and this one just says so.
        witness: Any = SimpleNamespace(param_groups=[{"params": held}], step=lambda: True)
        return not held or bool(self._scaler.step(witness))

    def settle(self, sound: bool, group: Group) -> bool:
        """Say whether the step was `sound` on every rank; the scale moves accordingly."""
        sound = all(gather_json(sound, group))
        self._good_steps = self._good_steps + 1 if sound else 0
        if not sound:
            self.scale /= 2
        elif self._good_steps == _GROWTH_STEPS:
            self.scale, self._good_steps = min(2 * self.scale, _LARGEST), 0
        if self.scale < 1:
            raise ShoalError(
                "fp16 overflows even without loss scaling, so the run stopped without saving; use "
                "bf16, a lower --optim.lr, or --deny-ops for the operator that overflows."
            )
        self._scaler.update(self.scale)
        return sound


def _as_real(parameter: Tensor) -> Tensor:
    """Return a plain, real view of a gradient's memory, as scalers refuse complex ones."""
    assert parameter.grad is not None
    parameter.grad = parameter.grad.resolve_conj()
    view, grad = local(parameter).detach(), local_grad(parameter)
    assert grad is not None
    if view.is_complex():
        view, grad = torch.view_as_real(view), torch.view_as_real(grad)
    view.grad = grad
    return view
