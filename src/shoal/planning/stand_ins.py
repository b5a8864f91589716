"""Devices that make a real one's choices, and ask nothing of a driver."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shoal.devices import CPU, CUDA, Device, looped_matmul, matmul_dtype, pinned_size
from shoal.planning.fakes import FAKE_DEVICE
from shoal.planning.meter import Meter


class StandIn(CUDA):
    """An H100's code path, on the CPU or on the fake GPU."""

    name, backend = "cpu", "gloo"
    why_unusable, precisions, memory = CPU.why_unusable, CPU.precisions, CPU.memory
    _total_memory = CPU._total_memory
    start_copy, finish_copies = Device.start_copy, Device.finish_copies

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def bind(self, local_rank: int) -> torch.device:
        return self._device

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device, non_blocking=True)

    def on_host(self, like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")

    def shared_memory(self) -> int:
        return 227 << 10

    def multiprocessors(self) -> int:
        return 3  # So that in the interpreter a persistent program has several tiles.

    def is_recent(self) -> bool:
        return True

    def title(self) -> str:
        return "stand-in"


class _Loop(torch.autograd.Function):
    """The memory and the work of `looped_matmul`, whose operators would take long to trace."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, meter: Meter) -> Tensor:
        ctx.meter, ctx.shapes = meter, (rows.shape, weight.shape)
        for_rows, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(rows if for_weight else None, weight if for_rows else None)
        return _Loop.joined(ctx, rows, (len(rows), weight.shape[1]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # They may have to be fetched or recomputed.
        wanted = zip(ctx.shapes, ctx.needs_input_grad, strict=False)
        return *(_Loop.joined(ctx, grad, shape) if due else None for shape, due in wanted), None

    @staticmethod
    def joined(ctx: Any, like: Tensor, shape: Any) -> Tensor:
        rows, weight = ctx.shapes
        ctx.meter.multiplied(rows.numel() * weight[1], like.dtype)
        ctx.meter.called(weight[0])
        return like.new_empty(shape).clone()


class MeteredGPU(StandIn):
    def __init__(self, meter: Meter) -> None:
        super().__init__(FAKE_DEVICE)
        self._meter = meter

    def on_host(self, like: Tensor) -> Tensor:
        self._meter.pinned(pinned_size(like.nbytes))
        return super().on_host(like)

    def start_copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        self._meter.copied(source.nbytes)
        return lambda: None

    def grouped_matmul(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        if (dtype := matmul_dtype(rows)) == torch.bfloat16 and self._back_end == "triton":
            return super().grouped_matmul(rows, weight, counts)
        if not len(rows):
            return looped_matmul(rows, weight, counts)
        return _Loop.apply(rows.to(dtype), weight.to(dtype), self._meter)


class MeteredCPU(MeteredGPU):
    fused_attention, _back_end = CPU.fused_attention, CPU._back_end
