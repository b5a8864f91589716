"""Changes how a module runs by giving it a subclass, as torch's FSDP2 and parametrizations do."""

from functools import cache
from types import FunctionType
from typing import Any, cast

from torch import nn

from shoal.errors import ShoalError


def extend(module: nn.Module, mixin: type) -> None:
    """Make `module` an instance of `mixin` too, whose methods reach the old ones by `super()`.

    The module keeps its names, its hooks and its class's name. Keep the mixin's state in
    attributes of the module.
    """
    if "forward" in vars(mixin) and "forward" in vars(module):
        raise ShoalError(
            f"a {type(module).__name__} has had its forward replaced on the instance, which would "
            "bypass Shoal's; override forward in a subclass, or use a forward hook."
        )
    if not isinstance(module, mixin):
        module.__class__ = _subclass(mixin, cast(Any, type(module)))


def original_class(module: nn.Module) -> type[nn.Module]:
    """Return the class that the module had before `extend` or `fully_shard`."""
    return next(
        kind
        for kind in getattr(module, "_shoal_original", type(module)).__mro__
        if not kind.__module__.startswith("torch.distributed.fsdp")
    )


@cache
def _subclass(mixin: Any, base: Any) -> type[nn.Module]:
    def reduce(module: nn.Module, _: int) -> Any:
        return _new, (mixins, original), module.__getstate__()

    original = getattr(base, "_shoal_original", base)
    mixins = (*getattr(base, "_shoal_mixins", ()), mixin)
    # transformers finds a model's settings by the full name of its class.
    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__reduce_ex__": reduce,
        "_shoal_original": original,
        "_shoal_mixins": mixins,
        **(
            {"forward": _signed_as(mixin.forward, base.forward)} if "forward" in vars(mixin) else {}
        ),
    }
    return type(base.__name__, (mixin, base), members)


def _signed_as(method: Any, other: Any) -> Any:
    """Return a copy of `method` that shows the other's signature, which transformers reads."""
    parts = method.__code__, method.__globals__, method.__name__, method.__defaults__
    twin: Any = FunctionType(*parts, method.__closure__)
    twin.__kwdefaults__, twin.__wrapped__ = method.__kwdefaults__, other
    twin.__module__ = other.__module__
    return twin


def _new(mixins: tuple[type, ...], kind: Any) -> nn.Module:
    """Make an empty instance for `pickle` or `deepcopy`, which cannot name these classes."""
    for mixin in mixins:
        kind = _subclass(mixin, kind)
    return object.__new__(kind)
