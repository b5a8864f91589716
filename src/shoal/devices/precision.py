"""Mixed precision: torch's autocast, overruled for the operators on two lists."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from shoal.errors import ShoalError, _suggest

if TYPE_CHECKING:
    from shoal.devices.device import Device

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MATMULS = (F.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__)
_CAST = (torch.float32, *HALVES.values())


def _autocasts(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _autocasts(device) else nullcontext()


def matmul_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype of a linear layer's matmul on x, under autocast and the lists."""
    if not _autocasts(x.device):
        return x.dtype
    return F.linear(x.new_empty(0, 1), x.new_empty(0, 1)).dtype


def has_lists(x: Tensor) -> bool:
    """Say whether lists of operators overrule autocast. If so, their mode answers in its place."""
    return has_torch_function((x,)) and handle_torch_function(has_lists, (x,), x)


def check_operators(allowed: Collection[str], denied: Collection[str]) -> None:
    for option, names in (("--allow-ops", allowed), ("--deny-ops", denied)):
        for name in names:
            if not any(callable(getattr(home, name, None)) for home in (F, Tensor)):
                cure = _suggest(name, [*dir(F), *dir(Tensor)])
                cure = cure if cure.endswith("?") else "use a function's name, such as softmax."
                raise ShoalError(f"{option} {name} is not a torch operator; {cure}")
            if name.endswith("_"):
                raise ShoalError(
                    f"{option} {name} works in place, so cannot be cast; leave it out."
                )
            if name in allowed and name in denied:
                raise ShoalError(f"{name} is in both --allow-ops and --deny-ops; keep one.")


class _Lists(TorchFunctionMode):
    def __init__(self, kind: str, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__()
        self._kind, self._dtypes = kind, dtypes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is has_lists:
            return True
        dtype, kwargs = self._dtypes.get(getattr(func, "__name__", "")), kwargs or {}
        # Code that has turned autocast off, as the router does, has chosen its own precision.
        if dtype is None or not torch.is_autocast_enabled(self._kind):
            return func(*args, **kwargs)

        def cast(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(cast, value))
            ours = isinstance(value, Tensor) and value.device.type == self._kind
            return value.to(dtype) if ours and value.dtype in _CAST else value

        with torch.autocast(self._kind, enabled=False):
            return func(*cast(args), **{name: cast(value) for name, value in kwargs.items()})


class honouring_fp32(TorchFunctionMode):
    """Keeps a matmul in fp32 if its first operand is, under autocast too."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is has_lists:
            return True
        if func not in _MATMULS or not args or args[0].dtype != torch.float32:
            return func(*args, **kwargs or {})
        with without_autocast(args[0].device):
            return func(*(x if x is None else x.float() for x in args), **kwargs or {})


@contextmanager
def mixed_precision(
    device: "Device",
    half: torch.dtype | None,
    allowed: Collection[str] = (),
    denied: Collection[str] = (),
    caches: bool = True,
) -> Iterator[None]:
    """Enter autocast. `allowed` and `denied` extend the device's lists, and win over them."""
    if half is None:
        yield
        return
    lists = device.allowed_ops, device.denied_ops, allowed, denied
    dtypes = {
        name: dtype
        for names, dtype in zip(lists, (half, torch.float32) * 2, strict=True)
        for name in names
    }
    with (
        torch.autocast(device.name, half, cache_enabled=caches),
        _Lists(device.name, dtypes) if dtypes else nullcontext(),
    ):
        yield
