"""Runs operators on fake tensors, and remembers their results' shapes.

Torch's own memory of them takes three times as long, and a plan meets each shape many times.
"""

from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shoal.compat.tracing import FakeTensor, FakeTensorMode, fake_maker
from shoal.distributed import map_tensors

FAKE_DEVICE = torch.device("cpu", 1)

_CONSTANTS = {
    *(int, float, bool, str, type(None)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_META = torch.device("meta")
_NESTED = list, tuple, dict


def tensors_of(nested: Any) -> list[Tensor]:
    """Return the tensors in an operator's arguments or results."""
    if not isinstance(nested, _NESTED):
        return [nested] if isinstance(nested, Tensor) else []
    found = []
    for item in nested.values() if isinstance(nested, dict) else nested:
        if isinstance(item, _NESTED):
            found += tensors_of(item)
        elif type(item) not in _CONSTANTS and isinstance(item, Tensor):
            found.append(item)
    return found


class _Unusual(Exception):
    """Of a call that is not remembered."""


_Form = tuple[torch.Size, tuple[int, ...], Any, torch.dtype]


def _form(tensor: Tensor) -> _Form:
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        raise _Unusual
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _key(value: Any) -> Any:
    if (kind := type(value)) in _CONSTANTS:
        return kind, value
    if isinstance(value, _NESTED):
        return tuple(map(_key, value.items() if isinstance(value, dict) else value))
    if not isinstance(value, Tensor):
        raise _Unusual
    return _form(value)


@cache
def _is_plain(func: Any) -> bool:
    """Say whether all that an operator does is to give its results, and write to its inputs."""
    is_known = getattr(func, "namespace", "") in ("aten", "fsdp", "_c10d_functional")
    return is_known and torch.Tag.inplace_view not in func.tags


class _Result(NamedTuple):
    form: _Form
    source: int | None
    """The input whose memory it has."""
    is_source: bool


_results: dict[Hashable, Any] = {}


class Fakes:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._mode.cache_enabled = False  # It would see only what ours has missed.
        self._fake = fake_maker(self._mode, FAKE_DEVICE)

    @property
    def is_running(self) -> bool:
        """Then a tensor's device is the meta one."""
        return self._mode.in_kernel_invocation

    def owns(self, tensor: Tensor) -> bool:
        return getattr(tensor, "fake_mode", None) is self._mode

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.name() == "shoal::launch":  # It only writes to tensors that exist.
            return None
        inputs = tensors_of([args, kwargs])
        try:
            if not _is_plain(func):
                raise _Unusual
            # FSDP2 leaves tensors without memory, and a view made here would give them some.
            if not all(
                self.owns(x) and (x.untyped_storage().nbytes() or not x.numel()) for x in inputs
            ):
                raise _Unusual
            key = func, _key(args), _key(kwargs)
        except _Unusual:
            return self._by_torch(func, args, kwargs)
        if (noted := _results.get(key, _Unusual)) is not _Unusual:
            return self._made(noted, inputs)
        out = self._by_torch(func, args, kwargs)
        with suppress(_Unusual):
            if key == (func, _key(args), _key(kwargs)):  # It has resized no `out`.
                _results[key] = _noted(out, inputs)
        return out

    def _by_torch(self, func: Any, args: Any, kwargs: Any) -> Any:
        def moved(tensor: Tensor) -> Tensor:
            if self.owns(tensor):
                return tensor
            return self._fake(torch.empty_like(tensor, device="meta"))

        args, kwargs = map_tensors((args, kwargs), moved)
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
            meta = torch.empty_strided(shape, stride, dtype=dtype, device=_META)
        elif is_source:
            return inputs[source]
        else:
            meta = torch.empty(0, dtype=dtype, device=_META)
            meta.set_(inputs[source].untyped_storage(), offset, shape, stride)
        return self._fake(meta)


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
