"""Runs a pipeline's micro-batches by one of torch's schedules.

Torch's stages fix one real shape for all activations, or pickle it. These are declared with a
stand-in, and send a header before each activation. So they replace the receive buffers, which are
private, as is what tells whether a backward pass can be split.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.distributed import pipelining
from torch.distributed.pipelining._backward import construct_reverse_graph, get_param_groups

from shoal.distributed import all_reduce, gather_json, waited, working
from shoal.errors import PeerError, ShoalError
from shoal.parallel.dtensors import local, placed_like
from shoal.parallel.passes import Passes, no_sync
from shoal.parallel.pipeline import Pipeline, StagePass
from shoal.parallel.weights import Weight

Forward = Callable[[int], Tensor]
Scope = Callable[[int], AbstractContextManager[Any]]

_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
_HEADER = 32


def run_schedule(
    pipeline: Pipeline, passes: Passes, count: int, forward: Forward, scope: Scope
) -> None:
    """Run `forward(n)`, which returns a stage's part of the loss, and its backward pass.

    Both run inside `scope(n)`, for each of `count` micro-batches.
    """
    if not pipeline.schedules:
        _open_links(pipeline)
    schedule, stages = pipeline.schedules.pop(count, None) or _schedule(pipeline, count)
    for stage in stages:
        stage.forward, stage.scope = forward, scope
    weights, mesh, numbers = passes.every_weight(), pipeline.mesh, torch.zeros(count)
    for weight in weights if pipeline.group.rank else ():
        if weight.placement.stage is None:  # The sum below would count it once for each stage.
            weight.grad = None
    holds = passes.sharding.stage == 2 or pipeline.schedule == "zero-bubble"
    # A stage that waited for a reduction would hold up the gradient that the others need first.
    with no_sync(passes.model), passes.sharding.pinned(holds), pipeline.sharing_buffers():
        try:
            mesh._in_schedule = True
            waited(schedule.step, numbers, target=numbers, return_outputs=False)
        except _Failure as failure:
            raise failure.args[0] from None
        finally:
            mesh._in_schedule = False
    for stage in stages:
        stage.finish()
    pipeline.schedules[count] = schedule, stages
    if passes.reduces:
        passes.reduce()
    _share_gradients(weights, pipeline)


def _open_links(pipeline: Pipeline) -> None:
    """NCCL makes a link at its first use, and holds the host until the peer uses it too.

    In a schedule that peer may be waiting for this rank. So all links are used now, in one order:
    each way and singly, then in a batch, which has other links.
    """
    group, token = pipeline.group, torch.zeros(1, device=pipeline.mesh.device)
    ranks, batch = group.ranks, []
    ring = (*ranks, ranks[0]) if pipeline.count > group.size > 2 else ranks
    for pair in pairwise(ring):
        for source, target in (pair, pair[::-1]):
            if ranks[group.rank] in pair:
                sends = ranks[group.rank] == source
                call, peer = (dist.isend, target) if sends else (dist.irecv, source)
                batch.append(dist.P2POp(call, token.clone(), peer, group._handle))
                waited(waited(call, token, peer, group._handle).wait)  # type: ignore[union-attr]
    for work in waited(dist.batch_isend_irecv, batch):
        waited(work.wait)


def _schedule(pipeline: Pipeline, count: int) -> tuple[Any, list["_Stage"]]:
    group = pipeline.group
    stages = [_Stage(pipeline, n) for n in range(group.rank, pipeline.count, group.size)]
    few = count < group.size
    kind: Any = {
        "1f1b": pipelining.ScheduleGPipe if few else pipelining.Schedule1F1B,
        "interleaved": pipelining.ScheduleInterleaved1F1B,
        "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    }[pipeline.schedule]
    if len(stages) > 1 and few:
        kind = pipelining.ScheduleLoopedBFS
    own = stages if len(stages) > 1 else stages[0]
    return kind(own, count, loss_fn=lambda loss, _: loss, scale_grads=False), stages


def _share_gradients(weights: list[Weight], pipeline: Pipeline) -> None:
    """A weight on every stage, like a tied embedding, has some of its gradient on each.

    Another stage's DTensor gets an empty one, so that all ranks' optimizers take the same steps.
    """
    own = [n for n, w in enumerate(weights) if w.placement.here and w.grad is not None]
    reports, pipeline.problem = gather_json([own, pipeline.problem], pipeline.group), None
    if problems := [problem for _, problem in reports if problem]:
        raise ShoalError(problems[0])
    for number in sorted({n for numbers, _ in reports for n in numbers}):
        weight = weights[number]
        if weight.placement.stage is None:
            part = torch.zeros_like(local(weight.inner)) if weight.grad is None else weight.grad
            weight.grad = all_reduce(part, group=pipeline.group, check=False)
        elif not weight.placement.here and local(weight.outer) is not weight.outer:
            weight.outer.grad = placed_like(torch.zeros_like(local(weight.outer)), weight.outer)


class _Failure(BaseException):
    """Carries an error past torch's handlers, which would bury it under a dump of the schedule."""


class _WithLoss(torch.autograd.Function):
    """An activation as flat real numbers, whose backward pass also starts that of a loss."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return flat.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, ctx.one


def _flat(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.view_as_real(x.resolve_conj()).flatten()
    return x.flatten() if x.is_floating_point() else x.long().flatten().view(torch.float32)


def _unflat(flat: Tensor, dtype: torch.dtype, tracked: bool, shape: list[int]) -> Tensor:
    flat = flat if tracked else flat.detach()
    if dtype.is_complex:
        return torch.view_as_complex(flat.view(*shape, 2)).clone()
    flat = flat if dtype.is_floating_point else flat.view(torch.int64).to(dtype)
    return flat.view(shape).clone()  # A leaf could not be changed in place.


def _would_repeat_work(node: Any) -> bool:
    """Run again for its weight's gradient, one of torch's own nodes computes only that.

    One written in Python does everything again, and so does one whose inputs were dropped.
    """
    if isinstance(node, BackwardCFunction):
        return True
    saved = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
    return any(getattr(each, "unpack_hook", None) for each in saved)


class _Share(nn.Module):
    """What torch takes for a stage's module."""

    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward, self.leaves = forward, list[Any]()

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return iter(self.leaves)


class _Stage(pipelining.PipelineStage):
    forward: Forward
    scope: Scope

    def __init__(self, pipeline: Pipeline, index: int) -> None:
        group, device = pipeline.group, pipeline.mesh.device
        self._stand_in = x = torch.zeros(1, device=device, requires_grad=True)
        self._share = _Share(self._run)
        super().__init__(self._share, index, pipeline.count, device, x, x, group=group._handle)
        self._pipeline, self._headers = pipeline, pipeline.mesh._group(("pp",), "host")
        self._number, self._sending = 0, list[Any]()
        self._passes: dict[int, StagePass] = {}
        self._leaves: dict[int, list[Tensor]] = {}

    def _neighbour(self, step: int) -> tuple[int, Any]:
        group = self._headers
        return group.ranks[(group.rank + step) % group.size], group._handle

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        received = None
        if not self.is_first:
            waited(
                dist.recv, header := torch.empty(_HEADER, dtype=torch.int64), *self._neighbour(-1)
            )
            size, real, dtype, tracked, dims, *shape = header.tolist()
            flat = torch.empty(size, dtype=_DTYPES[real], device=self.device)
            self.args_recv_info[fwd_chunk_id][0].buffer = flat
            received = partial(_unflat, flat, _DTYPES[dtype], tracked, shape[:dims])
        self._passes[fwd_chunk_id] = StagePass(self.stage_index, received)
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self._number = fwd_chunk_id
        self._passes.setdefault(fwd_chunk_id, StagePass(self.stage_index, None))
        with self._working_on(fwd_chunk_id):
            return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def _run(self, flat: Tensor) -> Tensor:
        flat.requires_grad_(not self.is_first)
        try:
            loss, sent = self.forward(self._number), self._passes[self._number].sent
        except ShoalError as error:
            if isinstance(error, PeerError) or not self.is_last:
                raise
            self._pipeline.problem, loss, sent = str(error), flat.sum(), None
        return loss.clone() if sent is None else _WithLoss.apply(_flat(sent), loss)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if (x := self._passes[fwd_chunk_id].sent) is not None:
            (flat,), _ = self.fwd_cache[fwd_chunk_id]
            kinds = _DTYPES.index(flat.dtype), _DTYPES.index(x.dtype)
            fields = [len(flat), *kinds, x.requires_grad, x.dim(), *x.shape]
            header = torch.tensor(fields + [0] * (_HEADER - len(fields)), device="cpu")
            self._sending.append(dist.isend(header, *self._neighbour(1)))
        return super().get_fwd_send_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if not self.is_last:
            (flat,), _ = self.fwd_cache[bwd_chunk_id]
            self.grad_recv_info[bwd_chunk_id][0].buffer = torch.empty_like(flat)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        (out,), (flat,) = self.fwd_cache[bwd_chunk_id]
        if not full_backward and (leaves := self._separable_leaves(out, flat)) is not None:
            self._share.leaves = self._leaves[bwd_chunk_id] = leaves
        with self._working_on(bwd_chunk_id):
            super().backward_one_chunk(
                bwd_chunk_id, loss, bwd_chunk_id not in self._leaves, last_backward
            )
        if not self.is_first:
            (grad,) = self.bwd_cache[bwd_chunk_id]
            self.bwd_cache[bwd_chunk_id] = (
                torch.zeros_like(flat) if grad is None else grad.contiguous(),
            )
        for infos in (self.args_recv_info, self.grad_recv_info):
            for info in infos.get(bwd_chunk_id, ()):
                info.buffer = self._stand_in
        if bwd_chunk_id not in self._leaves:
            del self._passes[bwd_chunk_id]

    def _separable_leaves(self, out: Tensor, flat: Tensor) -> list[Tensor] | None:
        """The weights, if their gradients can be left for later at no cost."""
        if self.is_first:  # Its whole backward pass is left for later.
            return []
        nodes = construct_reverse_graph([out.grad_fn]) if out.grad_fn else {}
        leaves = [n for n in nodes if getattr(n, "variable", flat) is not flat]
        if (start := get_gradient_edge(flat).node) not in nodes:
            return None
        users = [group["intermediates"] for group in get_param_groups([start], leaves, nodes)]
        if any(len(some) != 1 or _would_repeat_work(*some) for some in users):
            return None
        return [leaf.variable for leaf in leaves]  # type: ignore[attr-defined]

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        if bwd_chunk_id in self._leaves:
            self._share.leaves = self._leaves.pop(bwd_chunk_id)
            with self._working_on(bwd_chunk_id):
                super().backward_weight_one_chunk(bwd_chunk_id, last_backward)
            del self._passes[bwd_chunk_id]

    def _validate_fwd_outputs(self, outputs: Any) -> None:
        """Torch 2.11 would compare them with the stand-in."""

    @contextmanager
    def _working_on(self, number: int) -> Iterator[None]:
        try:
            with working(), self.scope(number), self._pipeline.running(self._passes[number]):
                yield
        except Exception as error:
            wrapped = type(error) is RuntimeError and "ailed to run" in str(error)
            raise _Failure(error.__cause__ if wrapped else error) from None

    def finish(self) -> None:
        while self._sending:
            waited(self._sending.pop().wait)
        del self.forward, self.scope
        self._share.leaves = []
