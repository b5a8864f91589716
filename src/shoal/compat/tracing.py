"""Torch's fake tensors, fake process group and dispatch modes, all of which it keeps private.

Only the planner imports this module.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401  (It registers their shapes.)
from torch.distributed.fsdp._fully_shard import _fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore as FakeStore
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
# Operators that a trace meets only under these names.
TO_COPY, READ_SCALAR, GROUPED_MM = aten._to_copy, aten._local_scalar_dense, aten._grouped_mm
UNIQUE, INDEX_PUT, UNSAFE_VIEW = aten._unique2, aten._index_put_impl_, aten._unsafe_view

without_modes = _disable_current_modes
FSDP_DEVICE = _fully_shard, "_get_device_from_mesh"
"""Where FSDP2 chooses its device, which for a mesh on the CPU has no index."""


def is_torch_faking() -> bool:
    """Say whether torch runs fake tensors of its own, as DTensor does to work out shapes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def fake_maker(mode: FakeTensorMode, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return what wraps a meta tensor as FakeTensor does, without its constructor's checks."""
    state = vars(FakeTensor(mode, torch.empty(0, device="meta"), device))

    def fake(meta: Tensor) -> Tensor:
        tensor = Tensor._make_subclass(
            FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device
        )
        vars(tensor).update(state)
        return tensor

    return fake


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def is_operator(function: Any) -> bool:
    """Tell one of torch's operators from a higher-order one in a compiled graph."""
    return isinstance(function, torch._ops.OpOverload)
