"""The kinds of device that are built in."""

import importlib
import resource
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.ascend import installation_problem
from shoal.devices.device import Device
from shoal.devices.host import usable_memory
from shoal.devices.pinned import PinnedPool
from shoal.devices.precision import matmul_dtype

_copying_stream, _offloading_stream = cache(torch.cuda.Stream), cache(torch.cuda.Stream)
_properties: Any = cache(torch.cuda.get_device_properties)


def _pin(address: int, size: int) -> None:
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, 0))


_pinned = PinnedPool(_pin)


class _FusedAdamW(Device):
    def adamw(self, groups: Iterable[dict[str, Any]], **settings: Any) -> torch.optim.Optimizer:
        groups = list(groups)
        real = not any(p.is_complex() for group in groups for p in group["params"])
        return super().adamw(groups, fused=real or None, **settings)


class CPU(_FusedAdamW):
    name = "cpu"
    backend = "gloo"

    def why_unusable(self, processes: int) -> str | None:
        return None

    def bind(self, local_rank: int) -> torch.device:
        return torch.device("cpu")

    def precisions(self) -> tuple[str, ...]:
        return ("fp32", "bf16", "fp16", "fp64")

    def memory(self) -> tuple[int, int]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak * (1 if sys.platform == "darwin" else 1024), usable_memory()

    def _has_fast_bf16(self) -> bool:
        return False

    def _total_memory(self) -> int:
        return usable_memory()


class CUDA(_FusedAdamW):
    name = "cuda"
    backend = "cpu:gloo,cuda:nccl"
    fused_attention = True
    _back_end = "triton"

    def why_unusable(self, processes: int) -> str | None:
        if not torch.cuda.is_available():
            return "torch finds no CUDA device; install a CUDA build of torch, or use --device cpu."
        return super().why_unusable(processes)

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        # On a stream of its own the copy need not queue behind the work that is under way.
        work, copying = torch.cuda.current_stream(device), _copying_stream(device)
        with torch.cuda.stream(copying):
            copy = tensor.contiguous().pin_memory().to(device, non_blocking=True)
        work.wait_stream(copying)
        copy.record_stream(work)
        return copy

    def on_host(self, like: Tensor) -> Tensor:
        return _pinned.empty_like(like) if like.numel() else torch.empty_like(like, device="cpu")

    def start_copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        device = source.device if target.is_cpu else target.device
        copying = _offloading_stream(device)
        copying.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(copying):
            target.copy_(source, non_blocking=True)
        done = copying.record_event()
        return lambda: torch.cuda.current_stream(device).wait_event(done)

    def finish_copies(self) -> None:
        torch.cuda.synchronize()

    def shared_memory(self) -> int:
        """Return the bytes that one program of a kernel may have."""
        return _properties(torch.cuda.current_device()).shared_memory_per_block_optin

    def multiprocessors(self) -> int:
        return _properties(torch.cuda.current_device()).multi_processor_count

    def is_recent(self) -> bool:
        """Say whether it is of sm_90 or later."""
        return _properties(torch.cuda.current_device()).major >= 9

    def title(self) -> str:
        return _properties(torch.cuda.current_device()).name

    def precisions(self) -> tuple[str, ...]:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return ("fp32", *["bf16"] * native, "fp16", "fp64")

    def grouped_matmul(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        dtype = matmul_dtype(rows)
        # The grouped kernel takes bf16 whose rows are a multiple of 16 bytes long.
        if dtype != torch.bfloat16 or len(rows) == 0 or any(n % 8 for n in weight.shape[1:]):
            return super().grouped_matmul(rows, weight, counts)
        ends = counts.cumsum(0, dtype=torch.int32)
        return F.grouped_mm(rows.to(dtype), weight.to(dtype).mT, offs=ends)


class NPU(Device):
    """Ascend, through torch_npu. It has only ever run against the simulation in the tests."""

    name = "npu"
    backend = "cpu:gloo,npu:hccl"
    allowed_ops = frozenset({"dropout", "softmax", "layer_norm", "gelu"})

    def why_unusable(self, processes: int) -> str | None:
        if problem := installation_problem():
            return problem
        try:
            importlib.import_module("torch_npu")
        except Exception as error:  # Its loader raises whatever the missing library does.
            return (
                f"torch_npu does not load ({error!s:.200}); source the CANN toolkit's set_env.sh."
            )
        if not self._module().is_available():
            return "torch_npu finds no NPU; check npu-smi info and ASCEND_RT_VISIBLE_DEVICES."
        return super().why_unusable(processes)

    def precisions(self) -> tuple[str, ...]:
        # It would take fp64 without a word, and compute in fp32.
        return ("fp32", *["bf16"] * self._module().is_bf16_supported(), "fp16")

    def loss_scaler(self, scale: float) -> torch.amp.GradScaler:
        # Some chips signal an overflow by a flag and not by infinities, and only this reads it.
        return self._module().amp.GradScaler(init_scale=scale)

    def clear_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        # The NpuFused optimizers keep all gradients in one buffer, and refuse to free them.
        optimizer.zero_grad(set_to_none=not type(optimizer).__name__.startswith("NpuFused"))
