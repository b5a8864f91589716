"""Collectives through torch's backends: gloo, NCCL and HCCL."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from shoal.distributed.group import Group

OPERATIONS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}
# These spare an accelerator a copy of every part. Torch 2.13 has renamed them.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Backend:
    """What is only moved comes as flat bytes, and what is reduced as flat real numbers."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def all_gather(self, out: Tensor, mine: Tensor) -> None:
        if mine.is_cpu:
            dist.all_gather(list(out.chunk(self._group.size)), mine, self._group._handle)
        else:
            _all_gather(out, mine, self._group._handle)

    def all_to_all(
        self, out: Tensor, mine: Tensor, send: Sequence[int], receive: Sequence[int]
    ) -> None:
        dist.all_to_all_single(out, mine, list(receive), list(send), self._group._handle)

    def all_reduce(self, values: Tensor, op: str) -> None:
        dist.all_reduce(values, OPERATIONS[op], self._group._handle)

    def reduce_scatter(self, out: Tensor, values: Tensor, op: str) -> None:
        size, handle = self._group.size, self._group._handle
        if values.is_cpu and op in ("sum", "mean"):
            # gloo would reduce everything everywhere, which is twice the traffic.
            dist.all_to_all_single(arrived := values.new_empty(len(values)), values, group=handle)
            out.copy_(arrived.view(size, -1).sum(0))
        elif values.is_cpu:
            dist.reduce_scatter(out, list(values.chunk(size)), OPERATIONS[op], handle)
        else:
            _reduce_scatter(out, values, OPERATIONS[op], handle)
