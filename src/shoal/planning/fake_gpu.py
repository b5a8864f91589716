"""A GPU that computes nothing, and counts what a real one would hold, send and wait for.

Its tensors are fake ones on "cpu:1", since fake CUDA tensors need a driver; the host's are real.
Floats have no values there, and read as 1. Integers keep theirs for as long as they follow from the
host's, or from routing, which is assumed to be even. Each peer sends what this rank does.
"""

import math
import traceback
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shoal.compat import map_leaves
from shoal.compat.dispatch import TorchDispatchMode
from shoal.compat.tracing import (
    FSDP_DEVICE,
    GROUPED_MM,
    INDEX_PUT,
    READ_SCALAR,
    TO_COPY,
    UNIQUE,
    FakeTensor,
    group_named,
    is_operator,
    is_torch_faking,
    without_modes,
)
from shoal.planning.fakes import FAKE_DEVICE, Fakes, tensors_of
from shoal.planning.values import Values, even_choices

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default
_BLOCK = 512  # CUDA's allocator rounds up to this.
_MOST_KNOWN = 1 << 26
_SHAPED_BY_VALUES = (aten.nonzero, aten.masked_select, UNIQUE, aten.bincount)
_CHECKS = (aten.ne, aten.isnan, aten.isinf)
_UNWRITTEN = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided)


class FakeGPU(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._fakes = Fakes()
        self._is_ours = self._fakes.owns
        self._sizes: dict[int, int] = {}
        self.values = Values(self._is_ours)
        self.held = 0
        self.reset()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def launched(self, *arguments: Any) -> None:
        """Note a launch of one of Shoal's Triton kernels."""

    def ran(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        """Note an operator other than a collective."""

    def exchanged(self, kind: str, sent: int, group: dist.ProcessGroup) -> None:
        """Note a collective."""

    def reset(self) -> None:
        self.peak = self.held
        self.waits: Counter[str] = Counter()
        """By the line that waits."""
        self.moved: Counter[str] = Counter()
        """For each kind of collective, the bytes of its larger side."""
        self.sent = 0
        """The bytes that leave this rank, if reductions and gathers go round a ring."""
        self.routed: list[Tensor] = []
        """Each router's assumed choices."""

    @contextmanager
    def installed(self, is_host: bool = False) -> Iterator[None]:
        """Install it for the block. With `is_host`, its tensors take the CPU's paths."""
        resize, on_host = torch.UntypedStorage.resize_, Tensor.is_cpu.__get__  # type: ignore[attr-defined]
        apart = None if is_host else FAKE_DEVICE

        def resized(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            if id(storage) in self._sizes:
                self._weigh(storage)

        changes = [
            (torch.UntypedStorage, "resize_", resized),
            (FakeTensor, "is_cpu", property(lambda t: on_host(t) and t.device != apart)),
            (FakeTensor, "data_ptr", lambda t: id(t.untyped_storage()) + t.storage_offset()),
            (FakeTensor, "tolist", self._listed),
            (FakeTensor, "numpy", self._as_array),
            (*FSDP_DEVICE, lambda _: FAKE_DEVICE),
        ]
        with ExitStack() as stack:
            for owner, name, value in changes:
                stack.enter_context(mock.patch.object(owner, name, value))
            with self:
                yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and self._is_ours(args[0]) and not self._fakes.is_running:
            return args[0].fake_device
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        inputs = tensors_of([args, kwargs])
        ours = any(map(self._is_ours, inputs))
        # DTensor works out shapes on fake tensors of its own.
        foreign = is_torch_faking()
        if foreign or func.namespace == "prim" or not (ours or kwargs.get("device") == FAKE_DEVICE):
            return func(*args, **kwargs)
        if not is_operator(func):  # A launch, in a compiled graph.
            return self._faked(func, args, kwargs)
        if func.namespace in ("c10d", "_c10d_functional"):
            return self._collective(func, args, kwargs)
        name, target = func.overloadpacket, kwargs.get("device") or FAKE_DEVICE
        if name is READ_SCALAR:
            return self._read(args[0]).item()
        if name is aten.equal:
            return torch.equal(self._read(args[0]), self._as_known(args[1]))
        if name is TO_COPY and target.type == "cpu" and target != FAKE_DEVICE:
            return func(self._read(args[0]), **kwargs)
        if name is aten.copy_ and not self._is_ours(args[0]):
            return args[0].copy_(self._read(args[1]))
        if name in _SHAPED_BY_VALUES:
            self._wait()
            found = func(*map_leaves(args, self._as_known), **kwargs)
            return map_leaves(found, self._uploaded)
        if name in (aten.index, aten.index_put, aten.index_put_, INDEX_PUT):
            args = (args[0], self._without_masks(args[1]), *args[2:])
        if func.name() == "shoal::launch":
            self.launched(*args)
        if name is GROUPED_MM:
            self._wait()  # Before sm_90 it loops over the groups, on the host.
        if name in (TO_COPY, aten.copy_):
            source, *rest = args[name is aten.copy_ :]
            if not (self._is_ours(source) or kwargs.get("non_blocking") or any(rest)):
                self._wait()  # A blocking copy first lets the GPU finish all that it was given.
        out = self._faked(func, args, kwargs)
        self.ran(func, args, kwargs, out)
        self._follow(func, args, kwargs, out)
        return out

    def _faked(self, func: Any, args: Any, kwargs: Any) -> Any:
        out = self._fakes.run(func, args, kwargs)
        for tensor in tensors_of(out):
            if self._is_ours(tensor) and tensor.fake_device == FAKE_DEVICE:  # type: ignore[attr-defined]
                self._weigh(tensor.untyped_storage())
        return out

    def _weigh(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), _BLOCK * math.ceil(storage.nbytes() / _BLOCK)
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key)
        self.held += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak = size, max(self.peak, self.held)

    def _free(self, key: int) -> None:
        self.held -= self._sizes.pop(key)
        self.values.forget(key)

    def _wait(self) -> None:
        places = ((f, Path(f.filename).parts[-5:]) for f in traceback.extract_stack())
        frames = [f for f, parts in places if "shoal" in parts and "planning" not in parts]
        self.waits[f"{Path(frames[-1].filename).name}: {frames[-1].line}" if frames else ""] += 1

    def _as_known(self, tensor: Tensor) -> Tensor:
        return self.values.of(tensor)()

    def _read(self, tensor: Tensor) -> Tensor:
        self._wait()
        return self._as_known(tensor)

    @property
    def _listed(self) -> Any:
        def tolist(tensor: Tensor) -> Any:
            with without_modes():
                return self._read(tensor).tolist()

        return tolist

    @property
    def _as_array(self) -> Any:
        def numpy(tensor: Tensor) -> Any:
            with without_modes():
                return self._as_known(tensor).numpy()

        return numpy

    def _uploaded(self, values: Tensor) -> Tensor:
        out = self._faked(aten.empty_like.default, [values], {})
        self.values.write(out, lambda: values)
        return out

    def _without_masks(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """Turn masks into indices, for which a GPU counts their elements and tells the host."""
        places: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype == torch.bool:
                places += map(self._uploaded, self._read(index).nonzero(as_tuple=True))
            else:
                places.append(index)
        return places

    def _follow(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        """Give integer results their values, if the inputs have them."""
        if (name := func.overloadpacket) is aten.topk:
            chosen = even_choices(args[0].shape, args[1])
            self.routed.append(chosen)
            return self.values.write(out[1], lambda: chosen)
        if func.is_view or name in _UNWRITTEN or func.namespace != "aten":
            return None
        if name is aten.copy_:
            func, args = aten.clone.default, args[1:2]
        inputs, results = tensors_of([args, kwargs]), tensors_of(out)
        small = all(t.numel() <= _MOST_KNOWN for t in (*inputs, *results))
        whole = any(not (t.is_floating_point() or t.is_complex()) for t in (*inputs, *results))
        is_check = name in _CHECKS and inputs[0].is_floating_point()
        if small and whole and (is_check or all(map(self.values.knows, inputs))):
            return self.values.follow(func, args, kwargs, results)
        for result in results:
            self.values.write(result, None)
        return None

    def _collective(self, func: Any, args: Any, kwargs: Any) -> Any:
        out, name = self._faked(func, args, kwargs), func.overloadpacket.__name__.replace("_", "")
        kinds = ("allgather", "reducescatter", "allreduce", "alltoall")
        if (kind := next((kind for kind in kinds if kind in name), None)) is None:
            return out
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(args[1 if kind == "allreduce" else 2])
        else:
            group = group_named(args[-1])
        ranks = group.size()
        *given, mine = tensors_of(args)
        outputs = given or tensors_of([out])  # A compiled graph's collectives make their own.
        size = mine.nbytes * (ranks if kind == "allgather" else 1)
        self.moved[kind] += size
        self.sent += (sent := size * (ranks - 1) // ranks * (2 if kind == "allreduce" else 1))
        self.exchanged(kind, sent, group)
        if kind == "allgather" and self.values.knows(mine):
            own, copies = self.values.of(mine), ranks // len(outputs)
            for output in outputs:
                self.values.write(output, lambda: own().repeat(copies))
        return out
