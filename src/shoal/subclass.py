"""Changes how a module runs by giving it a subclass, as torch's FSDP2 and parametrizations do."""

from functools import cache, wraps
from typing import Any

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
        module.__class__ = _subclass(mixin, type(module))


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

    # transformers finds a model's settings by the full name of its class, and reads its signature.
    @wraps(base.forward)
    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(module, *args, **kwargs)

    original = getattr(base, "_shoal_original", base)
    mixins = (*getattr(base, "_shoal_mixins", ()), mixin)
    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__reduce_ex__": reduce,
        "_shoal_original": original,
        "_shoal_mixins": mixins,
        **({"forward": forward} if "forward" in vars(mixin) else {}),
    }
    return type(base.__name__, (mixin, base), members)


def _new(mixins: tuple[type, ...], kind: type[nn.Module]) -> nn.Module:
    """Make an empty instance for `pickle` or `deepcopy`, which cannot name these classes."""
    for mixin in mixins:
        kind = _subclass(mixin, kind)
    return object.__new__(kind)
