"""Averages gradients over the ranks that share the batch, while the backward pass goes on.

DistributedDataParallel knows one group for the whole model, and reorders its buckets after the
first step, so that a resumed run adds in another order. Here each placement has its own group,
and buckets and their order are fixed by the model alone.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shoal.distributed import DATA_AXES, Group, Mesh, batches_by_kind, transport, waited
from shoal.errors import ShoalError
from shoal.parallel._placement import placements

_BUCKET_BYTES = 8 << 20
_ATTRIBUTE = "_shoal_gradient_sync"


def _after_backward(callback: Any) -> None:
    """Torch has no public hook for the end of a backward pass; its own DDP and FSDP use this."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class _Bucket:
    """Gradients that share one buffer and one all-reduce.

    The buffer ends in a flag for each parameter, which tells a rank that did not use it whether
    another did. A parameter that nobody used keeps no gradient, as in one process.
    """

    def __init__(self, parameters: list[Tensor], group: Group, divisor: int) -> None:
        self.group, self._divisor = group, divisor
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + len(sizes))
        wide = self.flat.dtype.to_real().itemsize >= 4  # Narrower ones are not reduced in place.
        self._shared = wide and transport.shared_channel(self.flat, group) is not None
        *parts, self.used = self.flat.split([*sizes, len(sizes)])
        # A gradient has its parameter's strides, which fused optimizers take for granted.
        self.views = {
            parameter: part.as_strided(parameter.shape, _dense_strides(parameter))
            for parameter, part in zip(parameters, parts, strict=True)
        }
        self.reset()

    def reset(self) -> None:
        self.waiting = set(self.views)
        self.work: dist.Work | None = None

    def take(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        torch.div(parameter.grad, self._divisor, out=self.views[parameter])
        parameter.grad = self.views[parameter]
        self.waiting.remove(parameter)

    def start(self) -> None:
        self.used.fill_(1)
        for place, (parameter, view) in enumerate(self.views.items()):
            if parameter.grad is None:
                view.zero_()
                self.used[place] = 0
            elif parameter in self.waiting:  # From an earlier backward pass.
                self.take(parameter)
        flat = torch.view_as_real(self.flat) if self.flat.is_complex() else self.flat
        # Through shared memory the cores do the work, so there is nothing to overlap it with.
        if not self._shared:
            self.work = dist.all_reduce(flat, group=self.group._handle, async_op=True)

    def finish(self) -> None:
        if self.work is None:
            transport.all_reduce(self.flat, "sum", self.group)
        else:
            waited(self.work.wait)
        for place, (parameter, view) in enumerate(self.views.items()):
            if parameter.grad is None and self.used[place] != 0:
                parameter.grad = view
        self.reset()


def _divided(divisor: int, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad / divisor


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta").stride()


class GradientSync:
    """After a backward pass, each gradient is that of the mean of the data ranks' losses."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.enabled = mesh, True
        self._watched: list[object] = []
        self._hooks: list[RemovableHandle] = []
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[Tensor, _Bucket] = {}
        self._started: int | None = None  # Buckets under way; None outside a backward pass.

    def attach(self, model: nn.Module) -> None:
        setattr(model, _ATTRIBUTE, self)
        with torch.enable_grad():
            self._watch(model)
        model.register_forward_pre_hook(self._watch)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientSync":
        return GradientSync(self.mesh)

    def _watch(self, model: nn.Module, _: object = None) -> None:
        """Hook the trainable parameters, and again whenever one is frozen, thawed or converted."""
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        watched: list[object] = [(id(p), p.dtype, p.stride()) for p in trainable]
        if watched == self._watched:
            return
        for hook in self._hooks:
            hook.remove()
        self._watched, self._hooks = watched, []
        where = placements(model)
        by_axes: dict[tuple[str, ...], list[Tensor]] = {}
        for parameter in reversed(trainable):
            # A parameter on every stage, like a tied embedding, has some of its gradient on each.
            axes = tuple(axis for axis in where[parameter].replica_axes() if axis != "tp")
            by_axes.setdefault(axes, []).extend([parameter] * where[parameter].here)
        self._buckets = [b for axes, some in by_axes.items() for b in self._hook(some, axes)]
        # Backward reaches parameters roughly last to first, and a bucket waits for its first.
        order: dict[Tensor, int] = {parameter: place for place, parameter in enumerate(trainable)}
        self._buckets.sort(key=lambda bucket: -min(order[p] for p in bucket.views))
        self._bucket_of = {p: bucket for bucket in self._buckets for p in bucket.views}

    def _hook(self, parameters: list[Tensor], axes: tuple[str, ...]) -> list[_Bucket]:
        group = self.mesh._group(axes, purpose="gradients")
        # A shard serves the samples of all ranks along the axes that split it, so its gradient
        # arrives summed over them. Dividing on arrival stays right however passes accumulate.
        copies = math.prod(self.mesh.group(axis).size for axis in axes if axis in DATA_AXES)
        if (served := self.mesh.data_size // copies) > 1:
            self._hooks += [p.register_hook(partial(_divided, served)) for p in parameters]
        if group.size == 1:
            return []
        self._hooks += [p.register_post_accumulate_grad_hook(self._ready) for p in parameters]
        return [
            _Bucket(batch, group, copies) for batch in batches_by_kind(parameters, _BUCKET_BYTES)
        ]

    @torch.no_grad()
    def _ready(self, parameter: Tensor) -> None:
        if not self.enabled or parameter.grad is None:
            return
        bucket = self._bucket_of[parameter]
        if parameter.grad.is_sparse:
            raise ShoalError("sparse gradients cannot be averaged; set sparse=False on the layer.")
        if parameter not in bucket.waiting:
            raise ShoalError(
                "a parameter got two gradients in one backward pass; if it is shared between "
                "recomputed blocks, pass use_reentrant=False to torch.utils.checkpoint."
            )
        if self._started is None:
            self._started = 0
            _after_backward(self.finish)
        bucket.take(parameter)
        # Strictly in order, because ranks may reach their parameters in different orders.
        while self._started < len(self._buckets) and not self._buckets[self._started].waiting:
            self._buckets[self._started].start()
            self._started += 1

    @torch.no_grad()
    def finish(self) -> None:
        """Reduce whatever has not been, and wait for all of it."""
        started, self._started = self._started, None
        for bucket in self._buckets[started:]:
            bucket.start()
        for bucket in self._buckets:
            bucket.finish()


def syncs_of(model: nn.Module) -> list[GradientSync]:
    return [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients locally. The first backward pass after the block reduces them all."""
    syncs = syncs_of(model)
    before = [sync.enabled for sync in syncs]
    for sync in syncs:
        sync.enabled = False
    try:
        yield
    finally:
        for sync, enabled in zip(syncs, before, strict=True):
            sync.enabled = enabled
