"""Splits a model over the mesh, and runs its training step."""

from shoal.parallel.activations import recomputed
from shoal.parallel.apply import (
    Init,
    Options,
    Recompute,
    place,
    recomputed_modules,
    unsaved_meta_buffers,
)
from shoal.parallel.checks import FIRST_STEPS
from shoal.parallel.data_parallel import BatchNorm
from shoal.parallel.hooks import no_sync
from shoal.parallel.pipeline import StageBoundary
from shoal.parallel.placement import full_state_dict, mesh_of, placements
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
    RecomputesAlone,
    RunsInHalf,
    ScoresTargets,
    aux_loss,
    counted_once,
    recomputing,
)
from shoal.parallel.step import clip_grad_norm_, forward_backward, forward_only
from shoal.parallel.tensor_parallel import copy_to_tp, gather_from_tp, reduce_from_tp

__all__: list[str] = []
