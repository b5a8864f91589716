"""Adds up what a traced step holds, and the time that a GPU's rates give its operators."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shoal.compat import flash_operators
from shoal.compat.tracing import GROUPED_MM, UNSAFE_VIEW, argument_names
from shoal.ops import pairs_seen
from shoal.planning.fake_gpu import FakeGPU
from shoal.planning.fakes import tensors_of
from shoal.planning.hardware import Hardware

Counts = dict[tuple[str, str], float]
"""By ("peak", phase), ("bytes", what), or a period with `sent` or `pinned` bytes or a kind of
seconds: `matmuls`, `memory`, `host`, `exposed` traffic, and `hidden` traffic beside the rest."""

aten = torch.ops.aten
_FREE = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, UNSAFE_VIEW)
_PICKING = (aten.index, aten.index_select, aten.embedding, aten.gather)
_FLASH, _FLASH_TILE = flash_operators(), 128
_FILLING = (aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones)


def _size(tensors: list[Tensor]) -> int:
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)


def _multiplications(func: Any, args: Any, kwargs: Any, out: Any) -> float:
    if (name := func.overloadpacket) is GROUPED_MM:
        return args[0].numel() * args[1].shape[-1]
    if func.name() == "shoal::launch":
        return args[-2]
    if "scaled_dot_product" in name.__name__:
        is_backward = "backward" in name.__name__
        query, key = args[is_backward:][:2]
        given = dict(zip(argument_names(func), args, strict=False))
        share = 0.5 if (given | kwargs).get("is_causal") else 1.0
        return (5 if is_backward else 2) * share * query.numel() * key.shape[-2]
    return flop_registry[name](*args, **kwargs, out_val=out) / 2 if name in flop_registry else 0


class Meter(FakeGPU):
    """An operator takes the time of its matmuls or of its memory traffic, whichever is longer."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self._hardware, self._phase, self.period = hardware, "setting up", "setting up"
        self.counts: Counts = defaultdict(float)
        self.exposed: dict[Any, float] = {}
        """For a process group, the share of its traffic that the arithmetic waits for."""
        self.operators = 0

    def enter(self, phase: str) -> None:
        key = "peak", self._phase
        self.counts[key] = max(self.counts[key], self.peak)
        self._phase, self.peak = phase, self.held

    def ran(self, func: Any, args: Any, kwargs: Any, out: Any) -> None:
        self.operators += 1
        if func.is_view or (name := func.overloadpacket) in _FREE:
            return
        inputs, outputs = tensors_of([args, kwargs]), tensors_of(out)
        read = 0 if name in _FILLING else _size(outputs if name in _PICKING else inputs)
        if name in (aten.copy_, aten.zero_, aten.fill_) or "out" in kwargs:
            outputs = []  # They are among the inputs, and are not read.
        elif name.__name__.startswith(("_fused_", "_foreach_")) and not outputs:
            outputs = inputs
        dtype = inputs[0].dtype if inputs else torch.float32
        if name in _FLASH:
            multiplications = self._flash_multiplications(func, args, kwargs)
        else:
            multiplications = _multiplications(func, args, kwargs, out)
        if func.name() == "shoal::launch":
            dtype = torch.bfloat16
        matmuls = self._hardware.matmul_seconds(multiplications, dtype)
        memory = self._hardware.seconds_at(self._hardware.memory_gbs, read + _size(outputs))
        self._add("matmuls" if matmuls > memory else "memory", max(matmuls, memory))
        self.called(1)

    def _flash_multiplications(self, func: Any, args: Any, kwargs: Any) -> float:
        """Count the kernel's work, which includes half a tile of masked keys at each edge."""
        names = argument_names(func)
        given = dict(zip(names, args, strict=False)) | kwargs
        asked, seen = (self._as_known(given[f"cum_seq_{side}"]).diff().tolist() for side in "qk")
        causal, reach = given["is_causal"], given.get("window_size_left")
        pairs = sum(
            min(
                q * k,
                pairs_seen(q, k, causal, reach and reach + _FLASH_TILE) + q * _FLASH_TILE // 2,
            )
            for q, k in zip(asked, seen, strict=True)
        )
        return (5 if "grad_out" in given else 2) * pairs * given["query"].shape[1:].numel()

    def called(self, operators: int) -> None:
        self._add("host", operators * self._hardware.operator_seconds)

    def multiplied(self, multiplications: int, dtype: torch.dtype) -> None:
        self._add("matmuls", self._hardware.matmul_seconds(multiplications, dtype))
        self.called(1)

    def looped_over(self, tensor: Tensor) -> Any:
        """Return an array in the place of one that a loop on the CPU is given."""
        self._add("memory", self._hardware.seconds_at(self._hardware.memory_gbs, tensor.nbytes))
        self.called(1)
        return np.empty(tensor.shape, np.int8) if tensor.is_floating_point() else tensor.numpy()

    def pinned(self, size: int) -> None:
        self._add("pinned", size)

    def copied(self, size: int) -> None:
        self._add("hidden", self._hardware.seconds_at(self._hardware.host_gbs, size))

    def exchanged(self, kind: str, sent: int, group: dist.ProcessGroup) -> None:
        if group.size() > 1:
            seconds = self._hardware.link_seconds(kind, sent, dist.get_process_group_ranks(group))
            share = self.exposed.get(group.group_name, 0.0)
            self._add("exposed", seconds * share)
            self._add("hidden", seconds * (1 - share))
            self._add("sent", sent)
            self.called(1)

    def _wait(self) -> None:
        """Count nothing, as finding the line would take longer than the operator."""

    def _add(self, kind: str, amount: float) -> None:
        self.counts[self.period, kind] += amount
        if (self.period, self._phase) == ("pass 1", "head"):
            self.counts["head", kind] += amount
