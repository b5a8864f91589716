"""Finds the parts of a model from transformers, by what they are and never by its family."""

import sys
from typing import Any

from torch import nn


def pretrained_parts(model: nn.Module) -> list[Any]:
    """Return the outermost modules that are models of transformers."""
    if "transformers.modeling_utils" not in sys.modules:
        return []
    if isinstance(model, sys.modules["transformers.modeling_utils"].PreTrainedModel):
        return [model]
    return [part for child in model.children() for part in pretrained_parts(child)]


def blocks_of(model: Any) -> dict[str, nn.Module]:
    """Return the decoder's layers by name: the members of its largest list that is in no other."""

    def lists(prefix: str, module: nn.Module) -> list[tuple[str, nn.ModuleList]]:
        if isinstance(module, nn.ModuleList):
            return [(prefix, module)]
        children = module.named_children()
        return [found for name, child in children for found in lists(f"{prefix}{name}.", child)]

    def size(found: tuple[str, nn.ModuleList]) -> int:
        return len(list(found[1].modules()))

    prefix, blocks = max(lists("", model.get_decoder()), key=size, default=("", nn.ModuleList()))
    home = next(name for name, module in model.named_modules() if module is model.get_decoder())
    return {f"{home}.{prefix}{n}".lstrip("."): block for n, block in enumerate(blocks)}
