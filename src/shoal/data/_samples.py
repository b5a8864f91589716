"""What the trainer asks of a data set, and how a share of one is held out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from shoal.data._order import Indices


class Samples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Any]:
        """The (inputs, targets) of these samples, of which there may be none.

        In training each has an epoch, by which to draw its masks or other noise afresh.
        """

    def fingerprint(self) -> str:
        """Differs when the data does, so that a resumed run can tell."""


@dataclass(frozen=True)
class Subset:
    whole: Samples
    size: int
    to_whole: Callable[[Indices], Indices]

    def __len__(self) -> int:
        return self.size

    def batch(self, indices: Indices, epochs: Indices | None = None) -> tuple[Any, Any]:
        return self.whole.batch(self.to_whole(indices), epochs)

    def fingerprint(self) -> str:
        return self.whole.fingerprint()


def hold_out(samples: Samples, count: int) -> tuple[Samples, Samples]:
    """(the rest, `count` samples spread evenly), for a `count` of at most half of them.

    The end of a corpus is often unlike the rest of it, so the tail would be a poor measure.
    """
    if hasattr(samples, "_held_out"):  # Some of its samples belong together.
        return samples._held_out(count)
    stride = len(samples) // count
    return (
        Subset(samples, len(samples) - count, lambda i: i + (i // (stride - 1)).clip(max=count)),
        Subset(samples, count, lambda i: (i + 1) * stride - 1),
    )
