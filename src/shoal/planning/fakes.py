"""Runs operators on fake tensors, and remembers their results' shapes.

Torch's own memory of them takes three times as long, and a plan meets each shape many times.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.compat import map_leaves
from shoal.compat.tracing import FakeTensor, FakeTensorMode

FAKE_DEVICE = torch.device("cpu", 1)

_CONSTANTS = (
    *(int, float, bool, str, type(None)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def tensors_of(nested: Any) -> list[Tensor]:
    """Return the tensors in an operator's arguments or results."""
    if isinstance(nested, Tensor):
        return [nested]
    items = nested.values() if isinstance(nested, dict) else nested
    is_nested = isinstance(nested, list | tuple | dict)
    return [tensor for item in items for tensor in tensors_of(item)] if is_nested else []


class _Unusual(Exception):
    """Of a call that is not remembered."""


class _Form(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: Any
    dtype: torch.dtype


def _form(tensor: Tensor) -> _Form:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise _Unusual
    return _Form(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _form(value)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if type(value) not in _CONSTANTS:
        raise _Unusual
    return type(value), value


class _Result(NamedTuple):
    form: _Form
    source: int | None
    """The input whose memory it has."""
    is_source: bool


_results: dict[Hashable, Any] = {}


class Fakes:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)

    @property
    def is_running(self) -> bool:
        """Then a tensor's device is the meta one."""
        return self._mode.in_kernel_invocation

    def owns(self, tensor: Tensor) -> bool:
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self._mode

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = tensors_of([args, kwargs])
        try:
            if getattr(func, "namespace", "") != "aten" or torch.Tag.inplace_view in func.tags:
                raise _Unusual
            # FSDP2 leaves tensors without memory, and a view made here would give them some.
            if not all(self.owns(x) and x.untyped_storage().nbytes() for x in inputs):
                raise _Unusual
            key = func, _key(args), _key(list(kwargs.items()))
        except _Unusual:
            return self._by_torch(func, args, kwargs)
        if key in _results:
            return self._made(_results[key], inputs)
        out = self._by_torch(func, args, kwargs)
        try:
            if "out" not in kwargs:
                _results[key] = _noted(out, inputs)
        except _Unusual:
            pass
        return out

    def _by_torch(self, func: Any, args: Any, kwargs: Any) -> Any:
        def moved(tensor: Tensor) -> Tensor:
            if self.owns(tensor):
                return tensor
            return FakeTensor(self._mode, torch.empty_like(tensor, device="meta"), FAKE_DEVICE)

        args, kwargs = map_leaves((args, kwargs), moved)
        with self._mode:
            out = func(*args, **kwargs)
        # `swap_tensors` refuses a tensor that this refers to.
        self._mode.fake_tensor_converter.tensor_memo.clear()
        for tensor in tensors_of(out):
            if isinstance(tensor, FakeTensor) and tensor.device.type == "cpu":
                tensor.fake_device = FAKE_DEVICE
        return out

    def _made(self, noted: Any, inputs: list[Tensor]) -> Any:
        if not isinstance(noted, _Result):
            return noted and type(noted)(self._made(each, inputs) for each in noted)
        (shape, stride, offset, dtype), source, is_source = noted
        if source is None:
            meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        elif is_source:
            return inputs[source]
        else:
            meta = torch.empty(0, dtype=dtype, device="meta")
            meta.set_(inputs[source].untyped_storage(), offset, shape, stride)
        return FakeTensor(self._mode, meta, FAKE_DEVICE)


def _noted(out: Any, inputs: list[Tensor]) -> Any:
    if type(out) in (list, tuple):
        return type(out)(_noted(each, inputs) for each in out)
    if out is None:
        return None
    if not isinstance(out, FakeTensor) or out.fake_device != FAKE_DEVICE:
        raise _Unusual
    sources = [n for n, x in enumerate(inputs) if x.untyped_storage() is out.untyped_storage()]
    if len(sources) > 1 or (not sources and out.storage_offset()):
        raise _Unusual
    source = sources[0] if sources else None
    return _Result(_form(out), source, source is not None and inputs[source] is out)
