"""Keeps an optimizer's state in host memory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.devices import Transfer, device_of
from shoal.distributed import local, placed_like
from shoal.errors import ShoalError
from shoal.optim.whole import Whole

Moves = dict[tuple[Tensor, str], Transfer]


class Offloaded(Optimizer):
    """Steps `inner`, which treats each tensor by itself, on a few parameters at a time.

    The GPU does the arithmetic, so no result changes. Meanwhile the next parameters' state
    arrives, and that of the last ones leaves.
    """

    def __init__(self, inner: Optimizer) -> None:
        if isinstance(inner, Whole):
            raise ShoalError("--offload optimizer cannot take shoal.optim.Whole; leave it out.")
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.state = inner, inner.state

    def _parts(self) -> Iterator[list[Tensor]]:
        """Yield groups no larger than the largest tensor, by full sizes, so all ranks cut alike."""
        learning = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        part, size, limit = list[Tensor](), 0, max((p.numel() for p in learning), default=0)
        for parameter in learning:
            if part and size + parameter.numel() > limit:
                yield part
                part, size = [], 0
            part.append(parameter)
            size += parameter.numel()
        yield part

    def _bulky(self, part: list[Tensor]) -> dict[tuple[Tensor, str], Tensor]:
        """Return the state to move. Counters stay where the optimizer keeps them."""
        return {
            (parameter, field): local(value)
            for parameter in part
            for field, value in self.state.get(parameter, {}).items()
            if isinstance(value, Tensor) and value.dim()
        }

    def _settle(self, moves: Moves) -> None:
        while moves:
            (parameter, field), move = moves.popitem()
            self.state[parameter][field] = placed_like(move.result(), self.state[parameter][field])

    def _fetch(self, part: list[Tensor]) -> Moves:
        homes = self._bulky(part)
        return {key: Transfer.to_device(home, local(key[0]).device) for key, home in homes.items()}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        parts, leaving = list(self._parts()), Moves()
        coming = self._fetch(parts[0])
        for part, following in zip(parts, [*parts[1:], []], strict=True):
            homes = self._bulky(part)
            self._settle(coming)
            coming = self._fetch(following)
            self._step_only(set(part))
            self._settle(leaving)
            leaving = {
                key: Transfer.to_host(value, homes.get(key))
                for key, value in self._bulky(part).items()
            }
        self._settle(leaving)
        for device in {local(part[0]).device for part in parts if part}:
            device_of(device).finish_copies()

    def _step_only(self, part: set[Tensor]) -> None:
        self.inner.param_groups = [
            {**group, "params": [p for p in group["params"] if p in part]}
            for group in self.param_groups
        ]
        # Without the hooks, which have their one call around this optimizer's own step.
        type(self.inner).step.__wrapped__(self.inner)  # type: ignore[attr-defined]

    def stored(self, value: Tensor, parameter: Tensor) -> Tensor:
        """Return state from a checkpoint, where and as it is kept."""
        if not value.dim():
            counts_on_device = self.defaults.get("fused") or self.defaults.get("capturable")
            return value.to(local(parameter).device) if counts_on_device else value
        room = device_of(local(parameter).device).on_host(local(value))
        return placed_like(room.copy_(local(value)), value)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load `stored` values. Torch's own method would put them all on the GPU."""
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, name in zip(group["params"], saved["params"], strict=True):
                if name in state_dict["state"]:
                    self.state[parameter] = state_dict["state"][name]
            group.update({name: value for name, value in saved.items() if name != "params"})
