"""Splits a model over the mesh, and runs its passes."""

from shoal.parallel._batch_norm import BatchNorm
from shoal.parallel._batches import (
    call_model,
    count_targets,
    inputs_for,
    loss_sums,
    named,
    samples_in,
    to_device,
)
from shoal.parallel._clip import clip_grad_norm_
from shoal.parallel._distribute import (
    Init,
    Options,
    Recompute,
    place,
    recomputed_modules,
    unsaved_outlines,
)
from shoal.parallel._dtensors import as_dtensor, local, local_grad, placed_like, placement_of, whole
from shoal.parallel._empty import pass_of
from shoal.parallel._modules import (
    AuxiliaryLoss,
    MeshAware,
    ReadsOnHost,
    RecomputesAlone,
    RunsInHalf,
    ScoresTargets,
    aux_loss,
)
from shoal.parallel._passes import no_sync
from shoal.parallel._placement import Placement, mesh_of, placements
from shoal.parallel._plan import (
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
from shoal.parallel._precision import Precision, keep_in_fp32, round_weights
from shoal.parallel._recompute import recomputed
from shoal.parallel._state_dicts import full_state_dict
from shoal.parallel._step import forward_backward, forward_only
from shoal.parallel._tables import Contents, Page, RowParameters, TableUser, tables
from shoal.parallel._tensor_parallel import copy_to_tp, gather_from_tp, reduce_from_tp
from shoal.parallel._wrapping import (
    HandedOver,
    counted_once,
    recomputing,
    swap_parameters,
    wrap_forward,
)

__all__: list[str] = []
