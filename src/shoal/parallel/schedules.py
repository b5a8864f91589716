"""Runs a pipeline's micro-batches in the order of one of torch's schedules.

Torch's stages fix one shape for all activations, or pickle it. These send as many bytes as the
largest activation of earlier steps had, so that a receive can be posted before its shape is known.
The shape follows between the hosts, and so do the bytes of an activation that is larger still.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from shoal.distributed import (
    all_reduce,
    gather_json,
    local,
    local_grad,
    placed_like,
    transport,
    waited,
    working,
)
from shoal.errors import PeerError, ShoalError
from shoal.parallel.hooks import Hooks, no_sync
from shoal.parallel.pipeline import Pipeline, StagePass
from shoal.parallel.placement import placements

Forward = Callable[[int], Tensor]
Scope = Callable[[int], AbstractContextManager[Any]]

_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
_HEADER = 32


def run_schedule(
    pipeline: Pipeline, hooks: Hooks, count: int, forward: Forward, scope: Scope
) -> None:
    """Run `forward(n)`, which returns a stage's part of the loss, and its backward pass.

    Both run inside `scope(n)`, for each of `count` micro-batches.
    """
    if not pipeline.schedules:
        _open_links(pipeline)
    schedule, stages = pipeline.schedules.pop(count, None) or _schedule(pipeline, count)
    where, mesh, numbers = placements(hooks.model), pipeline.mesh, torch.zeros(count)
    shared = [p for p, place in where.items() if place.stage is None and "fsdp" in place.dims]
    for parameter in shared if pipeline.group.rank else ():
        parameter.grad = None  # The sum below would count it once for each stage.

    def set_sync(is_last: bool, reduces: bool = hooks.reduces) -> None:
        """Say when to reduce. Stage 2 gathers and reduces once for all micro-batches."""
        hooks.sharding.set_sync(is_last or hooks.sharding.stage == 3, is_last and reduces)

    for stage in stages:
        stage.forward, stage.scope, stage.set_sync = forward, scope, set_sync
    # A stage that waited for an all-reduce would hold up the gradient that the others need first.
    with no_sync(hooks.model), pipeline.sharing_buffers():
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
    hooks.sharding.reshard()
    if hooks.reduces:
        hooks.reduce()
    parameters = list(hooks.model.parameters())
    own = [n for n, p in enumerate(parameters) if where[p].here and p.grad is not None]
    reports, pipeline.problem = gather_json([own, pipeline.problem], pipeline.group), None
    if problems := [problem for _, problem in reports if problem]:
        raise ShoalError(problems[0])
    for parameter in map(parameters.__getitem__, sorted({n for own, _ in reports for n in own})):
        # A sharded weight on every stage, like a tied embedding, has some of its gradient on each.
        # Another stage's gets an empty one, so that all ranks' optimizers take the same steps.
        if not (place := where[parameter]).here or (place.stage is None and "fsdp" in place.dims):
            grad = local_grad(parameter)
            grad = torch.zeros_like(local(parameter)) if grad is None else grad
            grad = all_reduce(grad, group=pipeline.group, check=False) if place.here else grad
            parameter.grad = placed_like(grad, parameter)


def _open_links(pipeline: Pipeline) -> None:
    """Use all links now, in one order: each way and singly, then in a batch, which has others.

    NCCL makes a link at its first use, and holds the host until the peer uses it too. In a
    schedule that peer may be waiting for this rank.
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
    }[pipeline.schedule]
    if len(stages) > 1 and few:
        kind = pipelining.ScheduleLoopedBFS
    own = stages if len(stages) > 1 else stages[0]
    return kind(own, count, loss_fn=lambda loss, _: loss, scale_grads=False), stages


class _Failure(BaseException):
    """Carries an error past torch's handlers, which would bury it under a dump of the schedule."""


class _Stage(pipelining.PipelineStage):
    """Gives the schedule its sends and receives, and runs the model's own forward and backward."""

    forward: Forward
    scope: Scope
    set_sync: Callable[[bool], None]

    def __init__(self, pipeline: Pipeline, index: int) -> None:
        group, device = pipeline.group, pipeline.mesh.device
        x = torch.zeros(1, device=device, requires_grad=True)
        super().__init__(nn.Identity(), index, pipeline.count, device, x, x, group=group._handle)
        self._pipeline, self._hosts = pipeline, pipeline.mesh._group(("pp",), "host")
        self._sizes = {"in": 8, "out": 8}
        self._largest = dict(self._sizes)
        self._passes: dict[int, StagePass] = {}
        self._arriving: dict[int, Tensor] = {}
        self._inputs: dict[int, Tensor] = {}
        self._losses: dict[int, Tensor] = {}
        self._sending: list[Any] = []

    def _peer(self, step: int) -> int:
        return self._hosts.ranks[(self._hosts.rank + step) % self._hosts.size]

    def _moving(self, call: Any, x: Tensor, step: int) -> list[dist.P2POp]:
        return [dist.P2POp(call, transport.as_bytes(x), self._peer(step), self.group)]

    def _room(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if self.is_first:
            return []
        self._arriving[fwd_chunk_id] = self._room(self._sizes["in"])
        return self._moving(dist.irecv, self._arriving[fwd_chunk_id], -1)

    def _receive(self, number: int) -> Tensor:
        header, room = torch.empty(_HEADER, dtype=torch.int64), self._arriving.pop(number)
        waited(dist.recv, header, self._peer(-1), self._hosts._handle, 2 * self.stage_index)
        size, dtype, tracked, dims, *shape = header.tolist()
        self._largest["in"] = max(self._largest["in"], size)
        if size > len(room):
            room = torch.empty(size, dtype=torch.uint8)
            waited(dist.recv, room, self._peer(-1), self._hosts._handle, 2 * self.stage_index + 1)
        x = room[:size].to(self.device).view(_DTYPES[dtype]).view(shape[:dims])
        return x.requires_grad_(bool(tracked))

    def forward_one_chunk(self, fwd_chunk_id: int, *_: Any, **__: Any) -> Tensor:
        number, received = fwd_chunk_id, None
        if not self.is_first:
            self._inputs[number] = self._receive(number)
            received = self._inputs[number].clone  # A leaf could not be changed in place.
        self._passes[number] = StagePass(self.stage_index, received)
        with self._working_on(number):
            try:
                self._losses[number] = self.forward(number)
            except ShoalError as error:
                if isinstance(error, PeerError) or not self.is_last:
                    raise
                self._pipeline.problem, self._losses[number] = str(error), torch.zeros(())
        return self._losses[number].detach()

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        if (x := self._passes[fwd_chunk_id].sent) is None:
            return []
        data, room = transport.as_bytes(transport.dense(x)), self._sizes["out"]
        fields = [len(data), _DTYPES.index(x.dtype), x.requires_grad, x.dim(), *x.shape]
        messages = [torch.tensor(fields + [0] * (_HEADER - len(fields)), device="cpu")]
        self._largest["out"] = max(self._largest["out"], len(data))
        messages += [data.cpu()] if len(data) > room else []
        for tag, message in enumerate(messages, 2 * self.stage_index + 2):
            self._sending.append(dist.isend(message, self._peer(1), self._hosts._handle, tag))
        if len(data) != room:
            data = torch.cat([data[:room], self._room(max(0, room - len(data)))])
        return self._moving(dist.isend, data, 1)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if (x := self._passes[bwd_chunk_id].sent) is None:
            return []
        self._arriving[-1 - bwd_chunk_id] = self._room(x.nbytes * x.requires_grad or 1)
        return self._moving(dist.irecv, self._arriving[-1 - bwd_chunk_id], 1)

    def backward_one_chunk(self, bwd_chunk_id: int, *_: Any, **options: Any) -> None:
        number, x = bwd_chunk_id, self._passes[bwd_chunk_id].sent
        loss, grad = self._losses.pop(number), self._arriving.pop(-1 - number, None)
        ends: dict[Tensor, Tensor | None] = {loss: None} if loss.requires_grad else {}
        if x is not None and grad is not None and x.requires_grad:
            ends[x] = grad[: x.nbytes].view(x.dtype).view(x.shape)
        self.set_sync(options["last_backward"])
        with self._working_on(number):
            if ends:
                torch.autograd.backward(list(ends), list(ends.values()))
        del self._passes[number]

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        if (x := self._inputs.pop(bwd_chunk_id, None)) is None:
            return []
        if not (x.requires_grad and x.numel()):
            return self._moving(dist.isend, self._room(1), -1)
        grad = torch.zeros_like(x) if x.grad is None else x.grad
        return self._moving(dist.isend, transport.dense(grad), -1)

    @contextmanager
    def _working_on(self, number: int) -> Iterator[None]:
        try:
            with working(), self.scope(number), self._pipeline.running(self._passes[number]):
                yield
        except Exception as error:
            raise _Failure(error) from None

    def finish(self) -> None:
        while self._sending:
            waited(self._sending.pop().wait)
        self._sizes = dict(self._largest)
        del self.forward, self.scope, self.set_sync
