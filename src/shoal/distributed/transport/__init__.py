"""Moves tensors between ranks, through shared memory or else torch's backends."""

from shoal.distributed.transport.collectives import (
    ForFSDP,
    all_gather,
    all_reduce,
    all_to_all,
    as_bytes,
    broadcast,
    dense,
    reduce_scatter,
    shared_channel,
    start_all_to_all,
    sum_activations,
)
from shoal.distributed.transport.functional import wait
from shoal.distributed.transport.process_groups import OPERATIONS

__all__: list[str] = []
