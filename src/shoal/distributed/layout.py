"""How many ways each axis of the mesh splits the work."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from shoal.errors import ShoalError, _suggest

# Outermost first: ranks that are neighbours, and so share a machine, differ along the last axes,
# which talk the most.
AXES = ("pp", "dp", "fsdp", "ep", "cp", "tp")
DATA_AXES = ("dp", "fsdp", "ep")
# Ranks along these see different tokens, so gradients are averaged over them.
TOKEN_AXES = (*DATA_AXES, "cp")
# The axes over which FSDP2 shards the experts, and all other weights.
EXPERT_AXES, DENSE_AXES = ("fsdp", "cp"), ("fsdp", "ep", "cp")


def check_axis(axis: str, where: str) -> None:
    if axis not in AXES:
        raise ShoalError(f"{where} has the unknown axis {axis!r}; {_suggest(axis, AXES)}")


def _factorings(size: int, axes: tuple[str, ...]) -> Iterator[dict[str, int]]:
    if len(axes) == 1:
        yield {axes[0]: size}
        return
    for part in (part for part in range(1, size + 1) if size % part == 0):
        yield from ({**rest, axes[-1]: part} for rest in _factorings(size // part, axes[:-1]))


@dataclass(frozen=True)
class Layout:
    pp: int = 1
    dp: int = 1
    fsdp: int = 1
    ep: int = 1
    tp: int = 1
    cp: int = 1

    @classmethod
    def parse(cls, text: str) -> "Layout":
        """Read a layout such as "dp=2,ep=2"."""
        sizes: dict[str, int] = {}
        for part in text.split(","):
            match = re.fullmatch(r"\s*(\w+)\s*=\s*0*([1-9][0-9]{0,8})\s*", part)
            if match is None:
                raise ShoalError(
                    f"--layout {text!r} is not a list of AXIS=SIZE with sizes from 1 up; "
                    "write it like dp=2,ep=2."
                )
            axis = match[1].lower()
            check_axis(axis, f"--layout {text}")
            if axis in sizes:
                raise ShoalError(f"--layout {text} names {axis} twice; give each axis once.")
            sizes[axis] = int(match[2])
        return cls(**sizes)

    @classmethod
    def every(cls, size: int) -> list["Layout"]:
        """Return all layouts of `size` processes, those with the fewest axes first."""
        found = (cls(**sizes) for sizes in _factorings(size, (*DATA_AXES, "tp", "pp", "cp")))
        return sorted(found, key=lambda layout: str(layout).count(","))

    def size(self, *axes: str) -> int:
        """Return the number of processes along `axes`, or along all of them if none is named."""
        return math.prod(getattr(self, axis) for axis in axes or AXES)

    def __str__(self) -> str:
        return ",".join(f"{a}={self.size(a)}" for a in AXES if self.size(a) > 1) or "dp=1"
