"""A quick, high guess at a step's memory, so that only runs which may not fit wait for a plan."""

from typing import Any

import numpy as np

from shoal.data import Indices, training_order
from shoal.distributed import DATA_AXES, tensors_in
from shoal.training.model import weight_dtype
from shoal.training.run_spec import RunSpec

_SAMPLES_LOOKED_AT, _AT_ONCE = 1 << 16, 2048
# Of each matmul's input and output, which stand for what the layers around it keep too.
_COPIES = 2
_ROWS_OF_LOGITS = 4096


def sample_lengths(spec: RunSpec) -> tuple[Indices, Indices | None]:
    """Return the run's first samples, and their tokens if those differ, as chats' do."""
    count = min(_SAMPLES_LOOKED_AT, spec.steps * spec.config.batch)

    def first(count: int) -> Indices:
        return training_order(spec.training, 0, count, spec.config.seed)[0]

    def lengths(some: Indices) -> Any:
        return spec.recipe.sample_lengths(spec.training.batch(some, np.zeros_like(some))[0])

    if lengths(first(1)) is None:
        return first(min(count, _AT_ONCE)), None
    indices = first(count)
    parts = np.split(indices, range(_AT_ONCE, count, _AT_ONCE))
    return indices, np.concatenate([lengths(p).reshape(len(p), -1).sum(1).numpy() for p in parts])


def surely_fits(spec: RunSpec, room: float) -> bool:
    """Say whether a process's whole share of a step fits in `room` bytes, with nothing
    recomputed.
    """
    size, share = spec.size, -(-spec.config.batch // spec.layout.size(*DATA_AXES))
    spare = room - size.state / spec.layout.size("fsdp", "pp")
    numbers = spare / (_COPIES * weight_dtype(spec.config).itemsize)

    def fits(positions: int) -> bool:
        rows = share * positions
        return rows * size.widths + min(rows, _ROWS_OF_LOGITS) * size.classes <= numbers

    if size.has_tables:
        return fits(1)
    first = np.zeros(1, np.int64)
    inputs = tensors_in(spec.training.batch(first, first)[0])
    # Numbers have their features or channels in one dimension, and tokens have none.
    sizes = (x.numel() // (min(x.shape[1:] or [1]) if x.is_floating_point() else 1) for x in inputs)
    if fits(max(sizes, default=1)):
        return True
    lengths = sample_lengths(spec)[1]
    return lengths is not None and fits(int(lengths.max()))
