"""A model's repeated blocks, of which a trace runs only a few."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import Tensor, nn

from shoal.compat import buffer_slots, parameter_slots
from shoal.distributed import map_tensors
from shoal.parallel import recomputing
from shoal.subclass import extend


class NoChain(Exception):
    """A block that was left out does not just hand on a tensor of the shape that it was given."""


def _kind_of(block: nn.Module) -> object:
    return tuple(
        (
            type(module),
            tuple(parameter.shape for parameter in module.parameters(recurse=False)),
            str(vars(module).get("sliding_window")),
        )
        for module in block.modules()
    )


class Blocks:
    """By name. Traces of the `few`, without and with the `more`, show what a further one adds."""

    def __init__(self, model: nn.Module, blocks: Collection[nn.Module], thins: bool) -> None:
        named = {name: module for name, module in model.named_modules() if module in blocks}
        self.names, firsts = list(named), dict[object, str]()
        self._twins = {
            name: firsts.setdefault(_kind_of(block) if thins else name, name)
            for name, block in named.items()
        }
        self.sizes = {name: sum(p.numel() for p in m.parameters()) for name, m in named.items()}
        self.few = {*firsts.values(), *self.names[-1:]}
        left_out = [name for name in self.names if name not in self.few]
        counts = Counter(self._twins[name] for name in left_out)
        usual = [name for name in left_out if 2 * counts[self._twins[name]] > max(counts.values())]
        self.more = set({self._twins[name]: name for name in usual}.values())

    def leave_out(self, model: nn.Module, kept: Collection[str]) -> None:
        """Strip the other blocks of their weights, and have them pass their input on."""
        calls: dict[str, Any] = {}
        for name in self.names:
            block = model.get_submodule(name)
            if name in kept:
                block.register_forward_hook(partial(_note, calls, name))
                continue
            for child, _ in list(block.named_children()):
                delattr(block, child)
            for slots in (parameter_slots(block), buffer_slots(block)):
                slots.clear()
            extend(block, _LeftOut)
            vars(block)["_twin"] = calls, self._twins[name]


def _note(calls: dict[str, Any], name: str, _: nn.Module, args: Any, out: Any) -> None:
    first, *rest = out if isinstance(out, tuple) else [out]
    if args and all(isinstance(x, Tensor) for x in (args[0], first)) and not recomputing():
        shape = first.shape if first.shape == args[0].shape else None
        calls[name] = shape, map_tensors(rest, Tensor.detach) if isinstance(out, tuple) else None


class _LeftOut(nn.Module):
    _twin: tuple[dict[str, Any], str]

    def forward(self, *args: Any, **_: Any) -> Any:
        calls, twin = self._twin
        shape, rest = calls.get(twin, (None, None))
        if shape is None or not args or args[0].shape != shape:
            raise NoChain
        return args[0] if rest is None else (args[0], *rest)
