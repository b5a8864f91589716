"""The mesh, collectives, single tensors on a mesh, and the watchdog."""

from shoal.distributed._agreement import (
    describe,
    failing_together,
    gather_integers,
    gather_json,
    keeping_in_touch,
    require_agreement,
    results_of,
    taking_time,
)
from shoal.distributed._collectives import (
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
from shoal.distributed._device_meshes import device_mesh, joined_mesh, origin_of
from shoal.distributed._dtensor_rules import install_rules, settled
from shoal.distributed._dtensors import reshard, shard
from shoal.distributed._exchange import Exchange
from shoal.distributed._group import Group, everyone
from shoal.distributed._layout import AXES, DATA_AXES, TOKEN_AXES, Layout
from shoal.distributed._mesh import Mesh, init, subgroup
from shoal.distributed._nested import map_tensors, tensors_in
from shoal.distributed._regions import Region, Sharded, chunk, joined, with_item
from shoal.distributed._rendezvous import Place
from shoal.distributed._transforms import Transform, transformed
from shoal.distributed._watchdog import count_waiting, seconds_waited, waited, working

__all__: list[str] = []
