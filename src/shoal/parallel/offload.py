"""Keeps what blocks save for backward in host memory.

A block's tensors leave while the next block runs, and return during that one's backward pass. So
the card holds those of two blocks.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shoal.devices import Transfer
from shoal.parallel.wrapping import Call, recomputing, wrap_forward

# A smaller copy costs more than its room is worth.
_LEAST_BYTES = 1 << 12


class _Parked:
    """One storage, which several saved tensors may be views of."""

    def __init__(self, tensor: Tensor) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._card, self._is_back = tensor.device, False
        self.transfer = Transfer.to_host(tensor.detach().as_strided([count], [1], 0))

    def fetch(self) -> None:
        if not self._is_back:
            self.transfer = Transfer.to_device(self.transfer.result(), self._card)
            self._is_back = True


class _Visit:
    """One call of a block. Autograd owns what it has parked, and frees each as it is used."""

    def __init__(self, block: nn.Module, before: "_Visit | None") -> None:
        self._block, self._before, self._is_fetched = block, before, False
        self._parked: list[weakref.ref[_Parked]] = []
        self._known: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def parked(self) -> list[_Parked]:
        return [each for reference in self._parked if (each := reference()) is not None]

    def pack(self, tensor: Tensor) -> Any:
        if not self._is_worth_moving(tensor):
            return tensor.detach()
        # `_version` is private, and the one sign of a change in place.
        key = tensor.dtype, tensor._version
        known = self._known.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())
        if (parked := known.get(key)) is None:
            parked = known[key] = _Parked(tensor)
            self._parked.append(weakref.ref(parked))
        return parked, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def _is_worth_moving(self, tensor: Tensor) -> bool:
        plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
        if not plain or hasattr(tensor, "__tensor_flatten__"):
            return False
        storage, weights = tensor.untyped_storage(), self._block.parameters()
        return storage.nbytes() >= _LEAST_BYTES and all(
            storage is not weight.untyped_storage() for weight in weights
        )

    def unpack(self, packed: Any) -> Tensor:
        if not self._is_fetched:
            self._is_fetched = True
            for visit in filter(None, (self, self._before)):
                for each in reversed(visit.parked()):
                    each.fetch()
        if isinstance(packed, Tensor):
            return packed
        parked, view = packed
        parked.fetch()
        return parked.transfer.result().as_strided(*view)


class ActivationOffload:
    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._latest: _Visit | None = None
        for block in blocks:
            wrap_forward(block, partial(self._run_block, block))
        wrap_forward(model, self._run_model)

    def _run_model(self, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        finally:
            self._follow(None)

    def _run_block(self, block: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or recomputing():
            return forward(*args, **kwargs)
        visit = _Visit(block, self._latest)
        with saved_tensors_hooks(visit.pack, visit.unpack):
            out = forward(*args, **kwargs)
        self._follow(visit)
        return out

    def _follow(self, visit: _Visit | None) -> None:
        """The block before has had this one's time for its copies, and now gives up its room."""
        for parked in self._latest.parked() if self._latest else ():
            parked.transfer.result()
        self._latest = visit
