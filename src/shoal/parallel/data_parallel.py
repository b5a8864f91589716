"""`dp`: averages the gradients that FSDP2 does not, while the backward pass goes on.

DistributedDataParallel knows one group for the whole model, and reorders its buckets after the
first step, so that a resumed run adds in another order. Here each placement has its own group,
and buckets and their order are fixed by the model alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.distributed import TOKEN_AXES, Group, Mesh, batches_by_kind, transport, waited
from shoal.errors import ShoalError
from shoal.parallel.placement import placements
from shoal.parallel.weights import Weight, hook

_BUCKET_BYTES = 8 << 20


class _Bucket:
    """Gradients that share one buffer and one all-reduce.

    The buffer ends in a flag for each parameter, which tells a rank that did not use it whether
    another did. A parameter that nobody used keeps no gradient, as in one process.
    """

    def __init__(self, leaves: list[Tensor], group: Group) -> None:
        self.group, sizes = group, [leaf.numel() for leaf in leaves]
        self.flat = leaves[0].new_zeros(sum(sizes) + len(sizes))
        wide = self.flat.dtype.to_real().itemsize >= 4  # Narrower ones are not reduced in place.
        self._shared = wide and transport.shared_channel(self.flat, group) is not None
        *parts, self.used = self.flat.split([*sizes, len(sizes)])
        # A gradient has its parameter's strides, which fused optimizers take for granted.
        self.views = {
            leaf: part.as_strided(leaf.shape, torch.empty_like(leaf, device="meta").stride())
            for leaf, part in zip(leaves, parts, strict=True)
        }
        self.reset()

    def reset(self) -> None:
        self.waiting = set(self.views)
        self.work: dist.Work | None = None

    def take(self, leaf: Tensor) -> None:
        assert leaf.grad is not None
        leaf.grad = torch.div(leaf.grad, self.group.size, out=self.views[leaf])
        self.waiting.remove(leaf)

    def start(self) -> None:
        self.used.fill_(1)
        for place, (leaf, view) in enumerate(self.views.items()):
            if leaf.grad is None:
                view.zero_()
                self.used[place] = 0
            elif leaf in self.waiting:  # From an earlier backward pass.
                self.take(leaf)
        # Through shared memory the cores do the work, so there is nothing to overlap it with.
        if not self._shared:
            self.work = dist.all_reduce(self.flat, group=self.group._handle, async_op=True)

    def finish(self) -> None:
        if self.work is None:
            transport.all_reduce(self.flat, "sum", self.group)
        else:
            waited(self.work.wait)
        for place, (leaf, view) in enumerate(self.views.items()):
            if leaf.grad is None and self.used[place] != 0:
                leaf.grad = view


class Replicas:
    """After a backward pass, each gradient is that of the mean of the data ranks' losses."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self.enabled, self.has_begun = mesh, True, False
        self._watched: list[object] = []
        self._hooks: list[Any] = []
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[Tensor, _Bucket] = {}
        self._under_way = 0

    def watch(self, model: nn.Module, pairs: Sequence[Weight], begin: Callable[..., None]) -> None:
        """Make the buckets, and again whenever a parameter is added, frozen or converted."""
        watched: list[object] = [
            (id(p), p.dtype, p.stride(), p.requires_grad) for p in model.parameters()
        ]
        if watched == self._watched or torch.is_inference_mode_enabled():
            return
        for handle in self._hooks:
            handle.remove()
        where, inner = placements(model), {weight.outer: weight.inner for weight in pairs}
        own = [p for p in model.parameters() if where[p].here and "fsdp" not in where[p].dims]
        leaves = {inner.get(p, p): p for p in own}
        self._watched, self._hooks = watched, hook(leaves, begin, self._ready)
        by_axes: dict[tuple[str, ...], list[Tensor]] = {}
        for leaf, outer in reversed(leaves.items()):
            axes = tuple(axis for axis in where[outer].replica_axes() if axis in TOKEN_AXES)
            if outer.requires_grad and self._mesh._layout.size(*axes) > 1:
                by_axes.setdefault(axes, []).append(leaf)
        self._buckets = [
            _Bucket(batch, self._mesh._group(axes, purpose="gradients"))
            for axes, some in by_axes.items()
            for batch in batches_by_kind(some, _BUCKET_BYTES)
        ]
        # Backward reaches parameters roughly last to first, and a bucket waits for its first.
        order = {leaf: place for place, leaf in enumerate(leaves)}
        self._buckets.sort(key=lambda bucket: -min(order[leaf] for leaf in bucket.views))
        self._bucket_of = {leaf: bucket for bucket in self._buckets for leaf in bucket.views}

    @torch.no_grad()
    def _ready(self, leaf: Tensor) -> None:
        self.has_begun = self.enabled
        if not self.enabled or leaf.grad is None or not (bucket := self._bucket_of.get(leaf)):
            return
        if leaf.grad.is_sparse:
            raise ShoalError("sparse gradients cannot be averaged; set sparse=False on the layer.")
        if leaf not in bucket.waiting:
            raise ShoalError(
                "a parameter got two gradients in one backward pass; if it is shared between "
                "recomputed blocks, pass use_reentrant=False to torch.utils.checkpoint."
            )
        bucket.take(leaf)
        # Strictly in order, because ranks may reach their parameters in different orders.
        while self._under_way < len(self._buckets) and not self._buckets[self._under_way].waiting:
            self._buckets[self._under_way].start()
            self._under_way += 1

    @torch.no_grad()
    def finish(self) -> None:
        """Reduce whatever has not been, and wait for all of it."""
        for bucket in self._buckets[self._under_way :]:
            bucket.start()
        for bucket in self._buckets:
            bucket.finish()
        self.reset()

    def reset(self) -> None:
        self._under_way, self.has_begun = 0, False
        for bucket in self._buckets:
            bucket.reset()
