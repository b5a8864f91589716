"""The names that key a forward pass's draws. They travel with the micro-batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal.random._draws import key_of, random_words


@dataclass(frozen=True)
class DrawScope:
    """`key` stands for (seed, step); `first_sample` counts within the step's global batch."""

    key: int
    first_sample: int
    sites: Mapping[nn.Module, str]


# Not a context variable: an accelerator's backward pass recomputes on a thread of its own.
_current: DrawScope | None = None


@contextmanager
def drawing(scope: DrawScope) -> Iterator[None]:
    """Key the draws of the passes inside this block by `scope`."""
    global _current
    before, _current = _current, scope
    try:
        yield
    finally:
        _current = before


def current_scope() -> DrawScope | None:
    return _current


def key_from_torch() -> int:
    """A key from torch's CPU generator, for a loop that names no seed and step."""
    return int(torch.randint(2**62, (), device="cpu"))


def sample_keys(scope: DrawScope, site: nn.Module, samples: int, device: torch.device) -> Tensor:
    """(samples,) keys for the draws that `site` makes on this micro-batch."""
    numbers = torch.arange(scope.first_sample, scope.first_sample + samples, device=device)
    return random_words(key_of(scope.key, scope.sites.get(site, "")), numbers)
