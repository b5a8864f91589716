"""The ways to cut the experts' matmuls into tiles, and a GPU's choice among them.

All take the depth in the same order, so they give the same bits. A GPU times them when it first
meets a shape, drops any whose bits differ there, and keeps its choice in the cache folder.
"""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.writing import cache_root, write_text

ROWS, DEPTH = 128, 64
# Of an adapter's rank, in each turn of its loop.
RANKS = 16
# A launch with fewer multiplications is too short to tell tilings apart.
WORTH_TIMING = 1 << 33
_ROUNDS = 3


class Tiling(NamedTuple):
    columns: int = 128
    stages: int = 4
    """The most turns of its loop whose blocks are in shared memory at once."""
    persistent: bool = False
    """Whether each multiprocessor has one program, which loops over the tiles."""
    described: bool = False
    """Whether blocks are loaded through tensor descriptors."""

    @property
    def needs_sm_90(self) -> bool:
        """Earlier GPUs have no descriptors, and too few registers for wide tiles."""
        return self.described or self.columns > 128

    @property
    def stage_bytes(self) -> int:
        return 2 * DEPTH * (ROWS + self.columns)


_USUAL = Tiling(), Tiling(256), Tiling(256, 4, True, True), Tiling(128, 3, False, True)
TILINGS = {
    "up_projection": _USUAL,
    "grouped_matmul": _USUAL,
    # Its width decides the order of the sum that is a route weight's gradient, and so is fixed.
    "down_projection_backward": (Tiling(), Tiling(128, 4, False, True), Tiling(128, 5, True, True)),
    "weight_gradient": (Tiling(128, 3), Tiling(256, 3), Tiling(256, 4, True)),
}


def candidates(kernel: str, columns: int, is_recent: bool, describable: bool) -> Sequence[Tiling]:
    """Return the tilings for a result that has so many columns. The first is the default."""
    if columns <= 64 and kernel in ("grouped_matmul", "weight_gradient"):  # An adapter, or a bias.
        return [Tiling(next(size for size in (16, 32, 64) if size >= columns))]
    found = [each for each in TILINGS[kernel] if describable or not each.described]
    return [each for each in found if is_recent or not each.needs_sm_90]


_chosen: dict[tuple[object, ...], Tiling] = {}


def choose(
    key: tuple[object, ...],
    tilings: Sequence[Tiling],
    run: Callable[[Tiling, list[Tensor]], None],
    writes: Sequence[Tensor],
) -> Tiling:
    """Return the fastest for the GPU and the shape that `key` names. `run` fills such `writes`."""
    if key not in _chosen:
        name = hashlib.sha256(repr([key, tilings]).encode()).hexdigest()[:32]
        path = cache_root() / "tilings" / f"{name}.json"
        try:
            _chosen[key] = tilings[json.loads(path.read_text())["fastest"]]
        except (OSError, ValueError, LookupError, TypeError):
            _chosen[key] = _fastest(tilings, run, [torch.empty_like(each) for each in writes])
            with suppress(OSError):  # Without a cache, the next run times them again.
                path.parent.mkdir(parents=True, exist_ok=True)
                found = {"version": 1, "for": repr(key), "fastest": tilings.index(_chosen[key])}
                write_text(path, json.dumps(found))
    return _chosen[key]


def _fastest(
    tilings: Sequence[Tiling], run: Callable[[Tiling, list[Tensor]], None], scratch: list[Tensor]
) -> Tiling:
    def checksums(tiling: Tiling) -> list[int]:
        run(tiling, [each.zero_() for each in scratch])
        words = (x.view(torch.int16 if x.itemsize == 2 else torch.int32) for x in scratch)
        return [int(each.sum(dtype=each.dtype)) for each in words]

    def seconds(tiling: Tiling) -> float:
        began = time.perf_counter()
        for _ in range(_ROUNDS):
            run(tiling, scratch)
        scratch[0][(0,) * scratch[0].dim()].item()
        return time.perf_counter() - began

    expected, sound = checksums(tilings[0]), [tilings[0]]
    for tiling in tilings[1:]:
        with suppress(Exception):  # This GPU may lack the memory, or its Triton a feature.
            sound += [tiling] * (checksums(tiling) == expected)
    rounds = [[seconds(tiling) for tiling in sound] for _ in range(_ROUNDS)]
    return min(zip(map(min, zip(*rounds, strict=True)), sound, strict=True))[1]
