"""Chooses the layers that get adapters, and those whose frozen weights stay in bfloat16."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import nn

from shoal.data import Stored
from shoal.errors import ShoalError, _one_of
from shoal.nn import Linear, TokenHead, adapt_linear, store_narrow
from shoal.nn.moe import Experts, RoutedExperts, Stacks
from shoal.parallel import SplitPlan, Stage, matches
from shoal.recipes.language._config import LoraConfig


def _kind_of(layer: nn.Module, parent: nn.Module) -> str | None:
    if isinstance(layer, Stacks):
        is_shared = isinstance(layer, Experts) and not isinstance(layer, RoutedExperts)
        return None if is_shared else "experts"
    if type(layer) is not Linear and type(layer).__name__ != "Conv1D":  # transformers'
        return None
    if any(word in type(parent).__name__ for word in ("Attention", "Attn", "MLA")):
        return "attention"
    return "mlp" if "MLP" in type(parent).__name__.upper() else None


def attach_adapters(model: nn.Module, config: LoraConfig, plan: SplitPlan) -> None:
    assert config.rank is not None
    styles = {layer: s for _, layer, s in matches(model, plan) if not isinstance(s, Stage)}
    kinds = {x: _kind_of(x, parent) for parent in model.modules() for x in parent.children()}
    if not set(config.targets) & set(kinds.values()):
        present = sorted(filter(None, set(kinds.values())))
        raise ShoalError(
            f"--lora.targets {' '.join(config.targets)} finds no layer in this model; "
            + (f"use {_one_of(present)}." if present else "train the whole of it.")
        )
    for layer in (layer for layer, kind in kinds.items() if kind in config.targets):
        if isinstance(layer, Stacks):
            layer.adapt(config.rank, config.scale)
        else:
            adapt_linear(layer, styles.get(layer), config.rank, config.scale)


@cache
def _reads_weights(kind: type) -> bool:
    """Whether another's code may use a layer's weight or its dtype, other than by calling it."""
    if not kind.__module__.startswith("transformers."):
        return False
    methods = (
        inspect.unwrap(method)
        for name, method in vars(kind).items()
        if isinstance(method, Callable) and "init" not in name  # type: ignore[arg-type]
    )
    return any("weight" in getattr(getattr(m, "__code__", None), "co_names", ()) for m in methods)


def keep_base_narrow(model: nn.Module, start: Mapping[str, Stored]) -> None:
    """Only where the weights came in bfloat16, so it changes no result."""
    names = {weight: name for name, weight in model.named_parameters()}

    def may(layer: nn.Module, parent: nn.Module) -> bool:
        own = [p for name, p in layer.named_parameters(recurse=False) if not name.endswith("bias")]
        widens = type(layer) in (Linear, TokenHead, nn.Embedding) or isinstance(layer, Stacks)
        came_narrow = all(
            names[p] in start and start[names[p]].dtype == torch.bfloat16 for p in own
        )
        return widens and came_narrow and not _reads_weights(type(parent))

    verdicts = {x: may(x, parent) for parent in model.modules() for x in parent.children()}
    wide = {p for x, may in verdicts.items() if not may for p in x.parameters(recurse=False)}
    layers = [x for x, may in verdicts.items() if may and wide.isdisjoint(x.parameters(False))]
    store_narrow(layers, torch.bfloat16)
