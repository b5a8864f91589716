"""The mesh, collectives, single tensors on a mesh, and the watchdog."""

from shoal.distributed.agreement import (
    describe,
    failing_together,
    gather_integers,
    gather_json,
    keeping_in_touch,
    require_agreement,
    results_of,
    taking_time,
)
from shoal.distributed.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    batches_by_kind,
    broadcast,
    broadcast_coalesced,
    linked,
    named_tensors,
    reduce_scatter,
)
from shoal.distributed.device_meshes import axes_of, device_mesh, fsdp_mesh, origin_of
from shoal.distributed.dtensors import reshard, shard
from shoal.distributed.exchange import Exchange
from shoal.distributed.group import Group, everyone
from shoal.distributed.layout import AXES, DATA_AXES, TOKEN_AXES, Layout
from shoal.distributed.mesh import Mesh, init, subgroup
from shoal.distributed.nested import map_tensors, tensors_in
from shoal.distributed.regions import Region, Sharded, chunk, joined, with_item
from shoal.distributed.rendezvous import Place
from shoal.distributed.transforms import Transform, transformed
from shoal.distributed.watchdog import (
    count_waiting,
    mark_waiting,
    naming_peers,
    seconds_waited,
    waited,
    working,
)

__all__: list[str] = []
