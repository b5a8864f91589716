"""Every private name of torch that Shoal uses, each with its reason.

None of these is looked up at import, so a rename in torch breaks only the feature that needs it.
The modules beside this one are imported by the features that they serve.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Return the module's own parameters by name. Only this dict takes any tensor for one."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """Return the module's own buffers by name, to be replaced without any hook or check."""
    return module._buffers


@contextmanager
def swap_parameters(module: nn.Module, **tensors: Tensor) -> Iterator[None]:
    """Give the module these tensors in the place of its parameters, within the block."""
    slots = parameter_slots(module)
    before = {name: slots[name] for name in tensors}
    slots.update(tensors)
    try:
        yield
    finally:
        slots.update(before)


def is_saved(module: nn.Module, buffer: str) -> bool:
    """Say whether a buffer is persistent. A state dict would tell, but runs its hooks."""
    return buffer not in module._non_persistent_buffers_set


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself. Torch has no other way."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """Return how often a tensor was changed in place, which nothing else tells."""
    return 0 if tensor.is_inference() else tensor._version


def hook_counts(tensor: Tensor) -> tuple[int, int]:
    """Return how many hooks run before and after a gradient is added. Torch lists them nowhere."""
    return len(tensor._backward_hooks or ()), len(tensor._post_accumulate_grad_hooks or ())


def keep_hooks(tensor: Tensor) -> None:
    """Register a tensor's hooks again after `swap_tensors`, which hides them from autograd."""
    for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, kind):
            setattr(tensor, kind, hooks)


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends. Torch's DDP and FSDP2 have no other hook."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def local_shard(dtensor: Any) -> Tensor:
    """Return a DTensor's own shard. `to_local()` costs an autograd node for each parameter."""
    return dtensor._local_tensor


def set_local_shard(dtensor: Any, shard: Tensor) -> None:
    """Give a DTensor other memory. It ignores an assignment to `.data`."""
    dtensor._local_tensor = shard


def dtensor_like(shard: Tensor, other: Any) -> Tensor:
    """Return `shard` placed as `other` is. `from_local` would drop the class, and be slower."""
    return type(other)(shard, other._spec, requires_grad=False)


def mesh_of_others(kind: str, ranks: Any, names: tuple[str, ...]) -> Any:
    """Return a DeviceMesh that this rank is not in. `from_group` is only for its members."""
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh(kind, ranks, mesh_dim_names=names, _init_backend=False)


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiply tensors in place by one kernel, which torch offers under no other name."""
    torch._foreach_mul_(tensors, factor)


def map_leaves(nested: Any, function: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """Map the tensors in an operator's arguments, as torch's own dispatch modes do."""
    from torch.utils._pytree import tree_map_only

    return tree_map_only(kind, function, nested)


def functional_collectives() -> Any:
    """Return the bare operators. Their wrappers give a subclass, which kernels cannot take."""
    return torch.ops._c10d_functional


def flash_operators() -> tuple[Any, Any]:
    """Return its forward and backward. `varlen_attn` has no dropout, nor what sinks need."""
    return torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward


def core_library() -> str:
    """Return the path of torch's compiled module, through which its OpenMP runtime is found."""
    return torch._C.__file__


def without_subclasses() -> AbstractContextManager[Any]:
    """Turn off `__torch_function__`, which is torch's own way for one to call what it overrides."""
    return torch._C.DisableTorchFunctionSubclass()


@cache
def allow_foreach(kind: Any) -> None:
    """Let optimizers and clipping batch a tensor subclass, by the lists that DTensor joins."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(kind)
    for_clipping.append(kind)


def never_compiled(function: Function) -> Function:
    """Keep a function out of graphs. `torch.compiler.disable` takes a second to import."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def constant_in_graphs(function: Function) -> Function:
    """Do as `torch.compiler.assume_constant_result`, which takes seconds to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def capturing_sizes(compiled: Function) -> Function:
    """Keep sizes that the host reads from a device, as `ep` does, inside a compiled graph."""
    return torch._dynamo.config.patch(capture_scalar_outputs=True)(compiled)
