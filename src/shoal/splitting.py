"""Puts a user's model on a mesh."""

from typing import Literal, TypeVar

import torch
from torch import nn

from shoal.distributed import Mesh
from shoal.errors import ShoalError
from shoal.nn.transformers import pool_balance_loss, share_experts
from shoal.parallel import (
    FIRST_STEPS,
    Init,
    Options,
    Precision,
    Recompute,
    Schedule,
    SplitPlan,
    place,
    unsaved_meta_buffers,
)

Model = TypeVar("Model", bound=nn.Module)


def distribute(
    model: Model,
    mesh: Mesh,
    plan: SplitPlan | None = None,
    *,
    init: Init | None = None,
    recompute: Recompute | None = None,
    sharding_stage: Literal[2, 3] = 3,
    schedule: Schedule = "1f1b",
    gather_dtype: torch.dtype | None = None,
    check: bool = True,
) -> Model:
    """Move `model` to `mesh.device`, split it over the mesh, and keep its gradients in step.

    The model is changed in place, keeps its names, and starts from rank 0's values. On more than
    one process its parameters become DTensors, so make the optimizer afterwards. The experts of a
    model from transformers are shared out over `ep`, as those of `shoal.MoE` are.

    Args:
        plan: maps patterns of module names to `Columns`, `Rows` and `Stage`, for `tp` and `pp`.
        init: for a tensor on the meta device, which is never made whole, `init(name, shape,
            index)` returns its part `[index]`, or a number to fill it with.
        recompute: whose activations to drop, and compute again in backward.
        sharding_stage: under `fsdp`, 2 keeps weights whole between forward and backward.
        schedule: under `pp`, "1f1b" or "interleaved".
        gather_dtype: under `fsdp` and autocast, the half precision in which to gather the weights
            of linear layers, convolutions and experts. Their gradients are summed in fp32.
        check: whether the first steps look for what a split would change: ranks that run
            different blocks, and weights that forward changes.
    """
    if sharding_stage not in (2, 3):
        raise ShoalError(f"sharding_stage={sharding_stage!r} is unknown; use 2 or 3.")
    if lost := unsaved_meta_buffers(model):
        raise ShoalError(
            f"{lost[0]} is on the meta device, and is a buffer that the model computes and no "
            "checkpoint holds; build its module again outside the meta device, before distribute."
        )
    if mesh._layout.ep > 1:
        share_experts(model)
    pool_balance_loss(model, mesh)
    precision = Precision(gather_dtype, gathers_half=True)
    options = Options(recompute, sharding_stage, schedule, precision, FIRST_STEPS * check)
    return place(model, mesh, plan, init, options)
