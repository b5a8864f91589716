"""Finds the parameters that --train names."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from shoal.errors import ShoalError, _suggest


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
