"""Batch norm over all ranks' samples, on any device. Torch's own refuses the CPU."""

from typing import Any

import torch
from torch import Tensor

from shoal.distributed.collectives import all_reduce
from shoal.distributed.group import Group


def batch_norm(norm: Any, group: Group, x: Tensor, tracks: bool) -> Tensor:
    """Normalize x (samples, features, ...), and if it `tracks`, update the running statistics."""
    values = x.to(torch.promote_types(x.dtype, torch.float32)).movedim(1, -1)
    rows = values.reshape(-1, x.shape[1])
    # The count goes in two halves, each of which is exact in fp32.
    halves = rows.new_tensor(divmod(len(rows), 4096))
    sums = all_reduce(torch.cat([rows.sum(0), halves]), group=group, check=False)
    mean, count = sums[:-2], (4096 * sums[-2] + sums[-1]).detach()
    mean = mean / count.clamp(min=1)
    squares = all_reduce((rows - mean).square().sum(0), group=group, check=False)
    if norm.training and norm.track_running_stats and tracks:
        _track(norm, mean.detach(), squares.detach() / (count - 1).clamp(min=1))
    scale = (squares / count.clamp(min=1) + norm.eps).rsqrt()
    out = (values - mean) * (scale if norm.weight is None else scale * norm.weight)
    return (out if norm.bias is None else out + norm.bias).movedim(-1, 1).to(x.dtype)


def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    norm.num_batches_tracked += 1
    rate = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.lerp_(value.to(running.dtype), rate)
