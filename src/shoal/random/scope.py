"""The names that key a forward pass's draws. They travel with the micro-batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal.opaque import opaque
from shoal.random.draws import key_of, random_words


class DrawsByName(nn.Module):
    """A layer whose draws follow its name in the model."""

    def __init__(self) -> None:
        super().__init__()
        # Its address tells the layer. A name would be a constant, and need a graph for each block.
        self._site = torch.empty(1, device="cpu")

    def sample_keys(self, samples: int, device: torch.device, first: int = 0) -> Tensor:
        """Return (samples,) keys for this micro-batch.

        Outside a scope, the first is sample `first`.
        """
        return _sample_keys(self._site, samples, device, first)


def sites_of(model: nn.Module) -> dict[int, str]:
    layers = model.named_modules()
    return {
        layer._site.data_ptr(): name for name, layer in layers if isinstance(layer, DrawsByName)
    }


@dataclass(frozen=True)
class DrawScope:
    """`key` stands for (seed, step); `first_sample` counts within the step's global batch."""

    key: int
    first_sample: int
    sites: Mapping[int, str]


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


def key_from_torch() -> int:
    """Return a key from torch's CPU generator, for a loop that names no seed and step."""
    return int(torch.randint(2**62, (), device="cpu"))


@opaque(
    lambda _, samples, device, __: torch.empty(samples, dtype=torch.int64, device=device),
    torch.Tag.nondeterministic_seeded,
)
def _sample_keys(site: Tensor, samples: int, device: torch.device, first: int) -> Tensor:
    scope = _current or DrawScope(key_from_torch(), first, {})
    numbers = torch.arange(scope.first_sample, scope.first_sample + samples, device=device)
    return random_words(key_of(scope.key, scope.sites.get(site.data_ptr(), "")), numbers)
