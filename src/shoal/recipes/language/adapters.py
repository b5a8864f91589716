"""Chooses what learns, by adapters or --train, and how the frozen weights are stored."""

import inspect
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache

from torch import nn

from shoal.errors import ShoalError, _one_of, _suggest
from shoal.nn import Linear, TokenHead, adapt_linear, store_in_bf16
from shoal.nn.moe import Experts, GroupedExperts, RoutedExperts
from shoal.parallel import Columns, Rows, SplitPlan, Stage, matches
from shoal.recipes.language.config import LoraConfig
from shoal.subclass import original_class


def _kind_of(layer: nn.Module, parent: nn.Module, shared: bool) -> str | None:
    if isinstance(layer, GroupedExperts):
        is_shared = isinstance(layer, Experts) and not isinstance(layer, RoutedExperts)
        return ("mlp" if shared else None) if is_shared else "experts"
    if original_class(layer) is not Linear and type(layer).__name__ != "Conv1D":  # transformers'
        return None
    if any(word in type(parent).__name__ for word in ("Attention", "Attn", "MLA")):
        return "attention"
    return "mlp" if "MLP" in type(parent).__name__.upper() else None


def tp_styles(model: nn.Module, plan: SplitPlan) -> dict[nn.Module, Columns | Rows]:
    return {layer: s for _, layer, s in matches(model, plan) if not isinstance(s, Stage)}


def attach_adapters(model: nn.Module, config: LoraConfig, plan: SplitPlan, shared: bool) -> None:
    """Give adapters to the targeted layers. With `shared`, shared experts count as an MLP."""
    assert config.rank is not None
    styles = tp_styles(model, plan)
    kinds = {x: _kind_of(x, home, shared) for home in model.modules() for x in home.children()}
    if not set(config.targets) & set(kinds.values()):
        present = sorted(filter(None, set(kinds.values())))
        raise ShoalError(
            f"--lora.targets {' '.join(config.targets)} finds no layer in this model; "
            + (f"use {_one_of(present)}." if present else "train the whole of it.")
        )
    for layer in (layer for layer, kind in kinds.items() if kind in config.targets):
        if isinstance(layer, GroupedExperts):
            layer.adapt(config.rank, config.scale)
        else:
            adapt_linear(layer, styles.get(layer), config.rank, config.scale)


@cache
def _named_with_weights(kind: type) -> frozenset[str]:
    """Return the attributes that a class of transformers names, in methods that name a weight."""
    if not kind.__module__.startswith("transformers."):
        return frozenset()
    methods = (inspect.unwrap(m) for name, m in vars(kind).items() if "init" not in name)
    uses = (getattr(getattr(method, "__code__", None), "co_names", ()) for method in methods)
    return frozenset(name for names in uses if "weight" in names for name in names)


def decodes_its_weights(model: nn.Module, path: str) -> bool:
    """Return whether a layer can take frozen weights, and no other uses them or their dtype."""
    layer, (*homes, own) = model.get_submodule(path), path.split(".")
    outer: list[type] = [
        original_class(model.get_submodule(".".join(homes[:depth])))
        for depth in range(len(homes) + 1)
    ]
    takes_them = original_class(layer) in (Linear, TokenHead, nn.Embedding) or isinstance(
        layer, GroupedExperts
    )
    return takes_them and not any(own in _named_with_weights(kind) for kind in outer)


def keep_in_bf16(model: nn.Module, came_in_bf16: set[str]) -> None:
    """Store frozen weights in bfloat16 where they came so, which changes no result."""
    upcast = {weight for name, weight in model.named_parameters() if name not in came_in_bf16}
    layers = dict(model.named_modules())
    for path, layer in layers.items():
        if not (path and decodes_its_weights(model, path)):
            upcast.update(layer.parameters(recurse=False))
    own = {layer: list(layer.parameters(recurse=False)) for layer in layers.values()}
    store_in_bf16([layer for layer, its in own.items() if its and upcast.isdisjoint(its)])


def named_by(patterns: Sequence[str], model: nn.Module) -> set[str]:
    """Return the parameters in whose name a pattern matches one or more whole parts in a row.

    A weight that is tied is returned under all its names.
    """
    named = {n: p for n, p in model.named_parameters(remove_duplicate=False) if ".lora." not in n}
    chosen = set()
    for pattern in patterns:
        if not (found := [p for n, p in named.items() if fnmatchcase(f".{n}.", f"*.{pattern}.*")]):
            known = dict.fromkeys(re.sub(r"\b[0-9]+\b", "*", name) for name in named)
            cure = _suggest(pattern, list(known)[:60])
            raise ShoalError(f"--train {pattern} matches no parameter of this model; {cure}")
        chosen.update(found)
    return {name for name, parameter in named.items() if parameter in chosen}
