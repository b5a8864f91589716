"""Saves the memory of activations: computes them again in backward, or keeps them on the host."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from shoal.compat import version_of
from shoal.devices import Transfer
from shoal.distributed import local
from shoal.parallel.protocols import AuxiliaryLoss, recomputing
from shoal.subclass import extend

Setting = Callable[[], AbstractContextManager[Any]]

_setting: ContextVar[Setting] = ContextVar("shoal_forward_setting", default=nullcontext)
# A smaller copy to the host costs more than its room is worth.
_LEAST_BYTES = 1 << 12


@contextmanager
def replayable(setting: Setting) -> Iterator[None]:
    """Enter `setting()` now, and again for whatever of this block is recomputed."""
    token = _setting.set(setting)
    try:
        with setting():
            yield
    finally:
        _setting.reset(token)


class _Again(ExitStack):
    """A setting that can be entered anew for each backward pass through one graph."""

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self._setting = setting

    def __enter__(self) -> Any:
        return self.enter_context(self._setting())


class Recomputed(nn.Module):
    """Mixed into a block whose activations are dropped, and computed again for backward."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward

        def run(*args: Any, **kwargs: Any) -> Any:
            # A compiled layer cannot tell a repeat, whose loss would keep its activations alive.
            layers = self.modules() if not torch.compiler.is_compiling() and recomputing() else ()
            losses = {layer: layer._loss for layer in layers if isinstance(layer, AuxiliaryLoss)}
            out = forward(*args, **kwargs)
            for layer, loss in losses.items():
                layer._loss = loss
            return out

        return recomputed(run, *args, **kwargs)


def recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` under activation checkpointing."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if torch.compiler.is_compiling():
        return checkpoint(function, *args, use_reentrant=False, **kwargs)
    contexts = nullcontext(), _Again(_setting.get())
    # Stopping early could leave one rank out of a collective that the others repeat.
    with set_checkpoint_early_stop(False):
        function = partial(function, **kwargs)
        return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: contexts)


class _Parked:
    """One storage, which several saved tensors may be views of."""

    def __init__(self, tensor: Tensor) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._device, self._is_back = tensor.device, False
        self.transfer = Transfer.to_host(tensor.detach().as_strided([count], [1], 0))

    def fetch(self) -> None:
        if not self._is_back:
            self.transfer = Transfer.to_device(self.transfer.result(), self._device)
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
        key = tensor.dtype, version_of(tensor)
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
            storage is not local(weight).untyped_storage() for weight in weights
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


class _Offloaded(nn.Module):
    _offload: "ActivationOffload"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or recomputing():
            return super().forward(*args, **kwargs)
        visit = _Visit(self, self._offload.latest)
        with saved_tensors_hooks(visit.pack, visit.unpack):
            out = super().forward(*args, **kwargs)
        self._offload.follow(visit)
        return out


class ActivationOffload:
    """Keeps what blocks save for backward in host memory, so that the device holds two blocks'.

    A block's tensors leave while the next block runs, and return during that one's backward pass.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self.latest: _Visit | None = None
        for block in blocks:
            extend(block, _Offloaded)
            vars(block)["_offload"] = self
        model.register_forward_hook(lambda *_: self.follow(None), always_call=True)

    def follow(self, visit: _Visit | None) -> None:
        """Free the block before, which has had this one's time for its copies."""
        for parked in self.latest.parked() if self.latest else ():
            parked.transfer.result()
        self.latest = visit
