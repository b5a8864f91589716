"""A simulated Ascend NPU, imported in place of torch_npu by a process that has no other use.

Its tensors are host memory under another device's name, and its operators are the CPU's. Like a
real NPU, it refuses stray CPU tensors. It proves placement and control flow, and nothing about
Ascend's numerics or speed.
"""

import time
from collections import defaultdict
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

seen_dtypes = defaultdict(set)
"""For each operator that has run, the dtypes of its first argument."""


class GradScaler(torch.amp.GradScaler):
    """Like the older chips', it can learn of an overflow from a flag and not from the values."""

    flag = False

    def __init__(self, init_scale):
        super().__init__("npu", init_scale)

    def _maybe_opt_step(self, *arguments):
        flagged, GradScaler.flag = GradScaler.flag, False
        return None if flagged else super()._maybe_opt_step(*arguments)


class Event:
    """Its work runs at once, so the host's clock is the device's."""

    def __init__(self, enable_timing=False):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, other):
        return 1000 * (other.time - self.time)


npu = SimpleNamespace(
    Event=Event,
    is_initialized=lambda: True,
    is_available=lambda: True,
    is_bf16_supported=lambda: False,
    device_count=lambda: 2,
    current_device=lambda: 0,
    set_device=lambda index: setattr(npu, "bound", index),
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: None,
    get_amp_supported_dtype=lambda: [torch.float16],
    max_memory_allocated=lambda: 0,
    mem_get_info=lambda: (2**35, 2**35),
    amp=SimpleNamespace(GradScaler=GradScaler),
)
_setup_privateuseone_for_python_backend("npu", backend_module=npu)

_NPU = torch.device("npu", 0)
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten


def _on_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def _point(tensor, host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), _NPU, memory.nbytes()
    )
    storage.host = memory
    place = storage, host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, *place)
    return tensor


def _to_npu(value):
    if not isinstance(value, torch.Tensor):
        return value
    value = value.float() if value.dtype == torch.float64 else value  # As the real one does.
    return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def _to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _on_npu(value):
        return value
    place = value.untyped_storage().host, value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(*place)


def _rewrapped(value, declared):
    """A number that stood for a tensor reaches Python as a number."""
    if isinstance(value, int | float) and str(declared.type) == "Tensor":
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return value


def _run(op, *args, **kwargs):
    name = op._schema.name.split("::")[1]
    if op.is_view:
        return op.redispatch(_CPU, *args, **kwargs)
    args = tuple(map(_rewrapped, args, op._schema.arguments))
    tensors = [v for v in tree_leaves((args, kwargs)) if isinstance(v, torch.Tensor)]
    if name != "copy_" and any(t.is_cpu and t.dim() for t in tensors):
        raise RuntimeError(f"{op} got tensors on both the NPU and the CPU")
    seen_dtypes[name].update(tensor.dtype for tensor in tensors[:1])
    hosts = {id(tensor): _to_host(tensor) for tensor in tensors}
    host_args, host_kwargs = tree_map(lambda v: hosts.get(id(v), _to_host(v)), (args, kwargs))
    before = {key: (host.shape, host.data_ptr()) for key, host in hosts.items()}
    result = op(*host_args, **host_kwargs)
    if op.namespace == "c10d":
        work = result[-1] if isinstance(result, tuple) else result
        return (args[0], work) if isinstance(result, tuple) else work
    for tensor in filter(_on_npu, tensors):
        if before[id(tensor)] != ((host := hosts[id(tensor)]).shape, host.data_ptr()):
            _point(tensor, host)
    given = {id(hosts[id(tensor)]): tensor for tensor in tensors}
    return tree_map(lambda v: given[id(v)] if id(v) in given else _to_npu(v), result)


def _copy_to(tensor, **options):
    target = options.pop("device", None) or tensor.device
    copied = aten._to_copy(_to_host(tensor), **{**options, "pin_memory": False})
    return copied if target.type == "cpu" else _to_npu(copied)


def _cast(op, dtype):
    def cast(*args, **kwargs):
        args = [a.to(dtype) if _on_npu(a) and a.is_floating_point() else a for a in args]
        with torch.autocast("npu", enabled=False):
            return op(*args, **kwargs)

    return cast


_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_run, "PrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_aten.impl("_to_copy", _copy_to, "PrivateUse1")
for _op in (aten.copy_, aten.native_layer_norm, aten._softmax, aten.gelu):
    _aten.impl(_op.default, lambda *a, _op=_op.default, **k: _run(_op, *a, **k), "PrivateUse1")
_aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
# Autocast alone keeps the last three in fp32, so only Shoal's list can lower them.
for _op in (aten.linear.default, aten.matmul.default, aten.scaled_dot_product_attention.default):
    _aten.impl(_op, _cast(_op, torch.float16), "AutocastPrivateUse1")
for _op in (aten.softmax.int, aten.layer_norm.default, aten.gelu.default):
    _aten.impl(_op, _cast(_op, torch.float32), "AutocastPrivateUse1")

_c10d = torch.library.Library("c10d", "IMPL")
for _name in (
    *("broadcast_", "allreduce_", "alltoall_base_", "send", "recv_"),
    *("allgather_", "_allgather_base_", "reduce_scatter_", "_reduce_scatter_base_"),
):
    _op = getattr(torch.ops.c10d, _name).default
    _c10d.impl(_op, lambda *a, _op=_op, **k: _run(_op, *a, **k), "PrivateUse1", allow_override=True)
dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
