"""Notices layers that change their own weights or buffers in forward, where a split loses that."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal.devices import without_autocast
from shoal.distributed import Mesh, gather_json
from shoal.errors import ShoalError
from shoal.parallel.dtensors import local
from shoal.parallel.placement import placements
from shoal.parallel.weights import Weight


@torch.no_grad()
def _sums(tensors: Sequence[Tensor]) -> Tensor:
    """A change through `.data` leaves no trace but in the values."""
    sums = [torch.view_as_real(t).sum() if t.is_complex() else t.sum() for t in tensors]
    if not sums:
        return torch.zeros(0)
    with without_autocast(sums[0].device):  # It cannot stack one half precision under the other.
        return torch.stack(sums).nan_to_num()


def _identities(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]


class Changes:
    """A gathered weight is a copy, and a part of one cannot see the rest, so those are refused.

    A change to a replica is sound if all replicas make the same one.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, enabled: bool, allows_parts: bool) -> None:
        self._model, self._mesh = model, mesh
        self._enabled, self._allows_parts = enabled, allows_parts
        self._pending: list[tuple[Sequence[Weight], Tensor]] = []
        self._changed: set[Weight] = set()
        self._watches_buffers = True

    @contextmanager
    def watching(self, weights: Sequence[Weight], gathered: bool = False) -> Iterator[None]:
        """Around a call that uses the weights that FSDP2 has `gathered`, or else the others."""
        if not self._enabled:
            yield
            return
        weights, before = self._before(weights, gathered)
        yield
        self._after(weights, *before)

    @torch._disable_dynamo
    def _before(self, weights: Sequence[Weight], gathered: bool) -> tuple[list[Weight], Any]:
        own = [w for w in weights if w.placement.here and ("fsdp" in w.placement.dims) == gathered]
        tensors = [weight.current for weight in own]
        return own, (_identities(tensors), _sums(tensors))

    @torch._disable_dynamo
    def _after(self, weights: list[Weight], identities: list[Any], sums: Tensor) -> None:
        tensors = [weight.current for weight in weights]
        for weight, old, new in zip(weights, identities, _identities(tensors), strict=True):
            if old != new:
                self._changed.add(weight)
        self._pending.append((weights, _sums(tensors) != sums))

    @torch._disable_dynamo
    def check_own(self) -> None:
        """After a forward pass, so that the host waits for the device only once."""
        pending, self._pending = self._pending, []
        for weights, flags in pending:
            self._changed.update(w for w, flag in zip(weights, flags.tolist(), strict=True) if flag)
        for weight in sorted(self._changed, key=lambda weight: weight.name):
            dims = weight.placement.dims
            if "fsdp" in dims or (dims and not self._allows_parts):
                self._changed = set()
                raise ShoalError(
                    f"the forward pass changes {weight.name}, which {' and '.join(dims)} split; "
                    "make that change after the optimizer's step, or use dp."
                )

    def check_replicas(self) -> None:
        """At the end of a backward pass, which all data ranks reach together."""
        if not self._enabled or self._mesh.data_size == 1:
            return
        self.check_own()
        changed = {w.name: local(w.inner) for w in self._changed if not w.placement.dims}
        buffers = self._buffers() if self._watches_buffers else {}
        self._changed, tensors = set(), {**changed, **buffers}
        mine = dict(zip(tensors, _sums(list(tensors.values())).tolist(), strict=True))
        everyones = gather_json(mine, self._mesh._data)
        for name in sorted({name for sums in everyones for name in sums}):
            if all(sums.get(name) == everyones[0].get(name) for sums in everyones):
                continue
            problem = f"the forward pass changes {name} by each rank's own samples"
            if name not in buffers:
                raise ShoalError(f"{problem}; make that change after the optimizer's step.")
            self._watches_buffers = False
            warnings.warn(f"{problem}, so it depends on the layout.", stacklevel=1)

    def _buffers(self) -> dict[str, Tensor]:
        """Those that a checkpoint keeps. The others are caches."""
        where = placements(self._model)
        return {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, module in self._model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and not where[buffer].dims
        }
