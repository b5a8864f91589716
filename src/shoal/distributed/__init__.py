"""The mesh, collectives, tensors on a mesh, and the watchdog."""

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
from shoal.distributed.device_meshes import device_mesh
from shoal.distributed.dtensors import reshard, shard
from shoal.distributed.exchange import Exchange
from shoal.distributed.group import Group, everyone
from shoal.distributed.layout import AXES, DATA_AXES, DENSE_AXES, EXPERT_AXES, TOKEN_AXES, Layout
from shoal.distributed.mesh import Mesh, init, subgroup
from shoal.distributed.nested import map_tensors, tensors_in
from shoal.distributed.parameters import (
    SAVING_CURE,
    ModelTensor,
    as_dtensor,
    grid_of,
    local,
    local_grad,
    on_grid,
    own_part,
    placed_like,
    placement_of,
    whole,
)
from shoal.distributed.placement import Placement
from shoal.distributed.regions import Region, Sharded, chunk, joined, with_item
from shoal.distributed.rendezvous import Place
from shoal.distributed.statistics import batch_norm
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
