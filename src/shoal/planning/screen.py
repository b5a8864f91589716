"""Rough figures for any layout, from traces of one process. They only say what to trace next."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from shoal.distributed import AXES, TOKEN_AXES, Layout
from shoal.planning.estimate import Choice, Estimator
from shoal.planning.sizes import stages_of

# For each kind of recomputation, the share of a block's activations that stay, and its work.
_RECOMPUTED = {None: (1.0, 1.0), "experts": (0.6, 1.15), "blocks": (0.0, 4 / 3)}


class Guess(NamedTuple):
    state: float
    rest: float
    """The bytes that come on top of the weights, their gradients and the optimizer's state."""
    seconds: float


class Screen:
    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._hardware = estimator, estimator.hardware
        config = estimator.spec.config
        self._depth = max(1, len(estimator.blocks.names))
        # A batch norm may refuse a single sample.
        self._two, self._three = (estimator.counts(Choice(Layout(), n, None), 1) for n in (2, 3))
        self._whole = stages_of(estimator.spec.recipe, estimator.model, Layout())[0]
        self._offloads = "optimizer" in config.offload and not self._hardware.threads
        self._narrow = 0.5 if config.precision in ("bf16", "fp16") else 1.0
        self.takes = cache(lambda axis, size: estimator.takes(Layout(**{axis: size})))
        self._experts, self._wide = (self._split_by(axis) for axis in ("ep", "tp"))
        self.guess, self._link = cache(self._guess), cache(self._seconds_for_a_byte)

    def _split_by(self, axis: str) -> float:
        """Return the share of the weights that these axes split."""
        estimator = self._estimator
        if not (size := next((n for n in (2, 3, 5) if self.takes(axis, n)), 0)):
            return 0.0
        part = stages_of(estimator.spec.recipe, estimator.model, Layout(**{axis: size}))[0]
        return (1 - part.weights / self._whole.weights) / (1 - 1 / size)

    def unsharded(self, choice: Choice) -> float:
        """Return what a guess leaves out: weights that a layout cuts unevenly, or not at all."""
        stages = stages_of(self._estimator.spec.recipe, self._estimator.model, choice.layout)
        state = max(sum(stage.parts(self._offloads).values()) for stage in stages)
        return max(0, state - self.guess(choice).state)

    def _for(self, key: tuple[str, str], samples: float, weights: float) -> float:
        """Scale a count, which has a part for each sample and one that goes with the weights."""
        each = max(0, self._three[key] - self._two[key])
        return each * samples + max(0, self._two[key] - 2 * each) * weights

    def _seconds_for_a_byte(self, kind: str, layout: Layout, *axes: str) -> float:
        ranks, stride = [0], 1
        for axis in reversed(AXES):
            steps = range(layout.size(axis) if axis in axes else 1)
            ranks = [rank + step * stride for step in steps for rank in ranks]
            stride *= layout.size(axis)
        if len(ranks) == 1:
            return 0.0
        sent = (1 - 1 / len(ranks)) * (2 if kind == "allreduce" else 1)
        return self._hardware.link_seconds(kind, sent * 1e12, ranks) / 1e12

    def _guess(self, choice: Choice) -> Guess:
        (layout, micro_batch, recompute), whole, hardware = choice, self._whole, self._hardware
        passes = math.ceil(self._estimator.share(layout) / micro_batch)
        cut = (1 - self._wide + self._wide / layout.tp) / layout.pp
        experts, dense = cut * self._experts / layout.ep, cut * (1 - self._experts)
        used = held = experts + dense
        if layout.fsdp > 1:
            held = experts / layout.size("fsdp", "cp") + dense / layout.size("fsdp", "ep", "cp")
        state = held * sum(whole.parts(self._offloads).values())

        (stays, work), samples = _RECOMPUTED[recompute], micro_batch / layout.cp
        handed, depth = self._two["bytes", "handed"] * samples / 2, self._depth / layout.pp
        copies = 0 if layout.fsdp > 1 else used * layout.pp
        block = (
            self._for(("bytes", "kept"), samples * (0.4 + 0.6 / layout.tp), copies) / self._depth
        )
        rest = max(block * stays, handed) * depth * min(passes, layout.pp) + block
        rest += used * whole.weights / depth * (3 if layout.fsdp > 1 else 1)
        if layout.fsdp == 1:
            replicated = dense * (layout.size(*TOKEN_AXES) > 1)
            rest += whole.trained * (replicated + experts * (layout.size("dp", "cp") > 1))

        device = work * sum(
            self._for(("pass 1", kind), samples / layout.size("tp", "pp"), used)
            for kind in ("matmuls", "memory")
        )
        host = work * self._two["pass 1", "host"] / layout.pp * (1.5 if layout.ep > 1 else 1)
        rows = handed * self._narrow * depth * work
        exposed = rows * (
            4 * self._link("allreduce", layout, "tp")
            + 2 * min(layout.ep, 4) * self._link("alltoall", layout, "ep")
            + 6 / layout.tp * self._link("alltoall", layout, "cp")
        )
        hidden = self._for(("pass 1", "hidden"), samples / layout.pp, used) * max(stays, 0.1)
        if layout.fsdp > 1:
            hidden += (2 * self._narrow * whole.weights + whole.trained) * (
                experts * self._link("allgather", layout, "fsdp", "cp")
                + dense * self._link("allgather", layout, "fsdp", "ep", "cp")
            )
        replicas = replace(layout, fsdp=1, ep=1, cp=1) if layout.fsdp > 1 else layout
        reduced = held * whole.trained * self._link("allreduce", replicas, *TOKEN_AXES)
        if hardware.threads:
            one = device + host + exposed + hidden
        else:
            one = max(max(device, host) + exposed, hidden)
            reduced = max(0, reduced - one)
        update = self._two["update", "memory"] * held
        return Guess(state, rest, one * (passes + layout.pp - 1) + reduced + update)
