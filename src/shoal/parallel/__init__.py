"""Splits a model over the mesh, and runs its passes."""

from shoal.parallel.activations import recomputed
from shoal.parallel.apply import (
    Init,
    Options,
    Recompute,
    place,
    recomputed_modules,
    unsaved_outlines,
)
from shoal.parallel.batch_norm import BatchNorm
from shoal.parallel.batches import (
    call_model,
    count_targets,
    inputs_for,
    loss_sums,
    named,
    samples_in,
    to_device,
)
from shoal.parallel.clip import clip_grad_norm_
from shoal.parallel.dtensors import as_dtensor, local, local_grad, placed_like, placement_of, whole
from shoal.parallel.empty import pass_of
from shoal.parallel.passes import no_sync
from shoal.parallel.placement import Placement, mesh_of, placements
from shoal.parallel.plan import (
    Columns,
    Rows,
    Schedule,
    Split,
    SplitPlan,
    Stage,
    feature_dims,
    matches,
    resolve,
)
from shoal.parallel.precision import Precision, keep_in_fp32, round_weights
from shoal.parallel.protocols import (
    AuxiliaryLoss,
    MeshAware,
    ReadsOnHost,
    RecomputesAlone,
    RunsInHalf,
    ScoresTargets,
    aux_loss,
)
from shoal.parallel.state_dicts import full_state_dict
from shoal.parallel.step import forward_backward, forward_only
from shoal.parallel.table_protocol import Contents, Page, RowParameters, TableUser, tables
from shoal.parallel.tensor_parallel import copy_to_tp, gather_from_tp, reduce_from_tp
from shoal.parallel.wrapping import (
    HandedOver,
    counted_once,
    recomputing,
    swap_parameters,
    wrap_forward,
)

__all__: list[str] = []
