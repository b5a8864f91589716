"""Clipping by the norm of the whole model's gradient, wherever its parts live."""

import sys

import torch
from torch import Tensor, nn

from shoal.distributed import all_reduce, batches_by_kind
from shoal.errors import ShoalError
from shoal.parallel.dtensors import local, local_grad
from shoal.parallel.placement import mesh_of, placements
from shoal.parallel.table_protocol import tables


def _squared_norm(grads: list[Tensor], zero: Tensor) -> Tensor:
    if zero.is_cpu:
        # On the CPU a dot product is both faster and more accurate than torch's norm.
        flat = (grad.to(torch.promote_types(grad.dtype, zero.dtype)).flatten() for grad in grads)
        return sum((torch.vdot(values, values).real for values in flat), zero)
    return zero + nn.utils.get_total_norm(grads).to(zero).square()


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients to a global norm of at most `max_norm`; return the norm before that.

    Every rank calls it, and gets the value that one process would. Table rows count too.
    """
    if not isinstance(model, nn.Module):
        raise ShoalError("clip_grad_norm_ takes the model itself; leave out .parameters().")
    where, parameters = placements(model), list(model.parameters())
    single = all(p.dtype not in (torch.float64, torch.complex128) for p in parameters)
    like = local(parameters[0]) if parameters else torch.zeros(())
    zero = like.new_zeros((), dtype=torch.float32 if parameters and single else torch.float64)
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_conj():
            parameter.grad = parameter.grad.resolve_conj()
    grads = {p: grad for p in parameters if (grad := local_grad(p)) is not None}
    mesh = mesh_of(model)
    if mesh is not None and any(where[p].is_split for p in parameters):
        own = [grad for p, grad in grads.items() if where[p].is_first_replica()]
        dense = all_reduce(_squared_norm(own, zero).clone(), group=mesh.group(), check=False)
    else:
        dense = _squared_norm(list(grads.values()), zero)
    rows = tables(model).values()
    norm = (dense + sum(table._squared_norm() for table in rows)).sqrt()
    # Reading the norm is free on the CPU and saves a pass; elsewhere it would stall the device.
    if not (norm.is_cpu and norm + 1e-6 <= max_norm):
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for batch in batches_by_kind(grads.values(), sys.maxsize):
            torch._foreach_mul_(batch, factor)
        for table in rows:
            table._scale(min(1.0, max_norm / (float(norm) + 1e-6)))
    return norm
