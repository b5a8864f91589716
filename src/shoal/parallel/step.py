"""The forward and backward passes of one step, weighted as one process would weigh them."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from shoal.batches import (
    Count,
    Denominators,
    LossFunction,
    call_model,
    count_for,
    count_targets,
    inputs_for,
    loss_sums,
    micro_batches,
    named,
    pass_of,
    require_proportional,
    samples_in,
    to_device,
)
from shoal.compat import scale_all
from shoal.distributed import (
    Group,
    all_reduce,
    batches_by_kind,
    gather_json,
    local,
    local_grad,
    naming_peers,
)
from shoal.errors import ShoalError, _require_at_least
from shoal.parallel.activations import replayable
from shoal.parallel.data_parallel import BatchNorm
from shoal.parallel.hooks import hooks_of, no_sync
from shoal.parallel.pipeline import StageBoundary, pipeline_of
from shoal.parallel.placement import mesh_of, placements
from shoal.parallel.protocols import aux_loss
from shoal.random import DrawScope, drawing, key_from_torch, key_of, sites_of
from shoal.row_parameters import tables

_PASSES_PER_STAGE = 2


def forward_backward(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    micro_batch: int | None = None,
    count: Count = count_targets,
    seed: int | None = None,
    step: int = 0,
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    scale_loss: Callable[[Tensor], Tensor] = lambda loss: loss,
) -> dict[str, Tensor]:
    """Add the gradient of the mean loss over all ranks' targets, plus `aux_loss`, to the model's.

    `batch` is this rank's `(inputs, targets)`, each a tensor or a tuple or dict of them; ranks may
    hold different numbers of samples. `loss_fn(model(inputs), targets)` returns the mean over
    `count(targets)` targets, or a dict of sums whose counts `count` returns under the same names.
    At most `micro_batch` samples go through the model at a time, inside `autocast()`; on a
    pipeline it defaults to a size that keeps the stages busy. Shoal's layers key their draws by
    `seed` and `step`, or else by a draw from rank 0's torch generator.
    A `seed` also reseeds that generator for each rank and pass, so other draws resume exactly.
    `scale_loss`, such as a GradScaler's `scale`, multiplies the gradients and not what is returned.

    Returns global means: each named term, their total as "loss", and "aux_loss".
    """
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ShoalError("forward_backward takes a batch of two parts; pass (inputs, targets).")
    _require_at_least(1, {"micro_batch": micro_batch})
    mesh = mesh_of(model)
    group = mesh._data if mesh else Group((0,), 0)
    device = mesh.device if mesh else next(chain(model.parameters(), model.buffers())).device

    known = count_for(loss_fn) if count is count_targets else count
    count, denominators = known or count, list[tuple[float, list[float]]]()
    key = key_from_torch() if seed is None else key_of(seed, step)
    if seed is None and mesh is not None:
        key = gather_json(key, mesh.group("pp", "tp"))[0]
    counted = {name: float(number) for name, number in named(count(batch[1])).items()}
    keys, sizes, counts = zip(*gather_json([key, samples_in(batch), counted], group), strict=True)
    totals = {name: sum(each[name] for each in counts) or 1.0 for name in counted}
    parts = micro_batches(batch, _micro_batch_count(model, max(sizes), micro_batch))
    # Counts are taken where the targets came, so that the host need not wait for them.
    moved = [(inputs_for(model, x, device), to_device(y, device)) for _, _, (x, y) in parts]
    sites = sites_of(model)
    double = any(p.dtype in (torch.float64, torch.complex128) for p in model.parameters())
    shares = torch.zeros(
        len(totals) + 1, dtype=torch.float64 if double else torch.float32, device=device
    )
    pipeline = pipeline_of(model)
    reader = group.rank + group.size * (mesh.group("cp").rank if mesh else 0)

    def scope(number: int) -> AbstractContextManager[None]:
        return drawing(DrawScope(keys[0], sum(sizes[: group.rank]) + parts[number][0], sites))

    def forward(number: int) -> Tensor:
        (start, stop, (_, given)), (inputs, targets) = parts[number], moved[number]

        @contextmanager
        def setting() -> Iterator[None]:
            with autocast(), pass_of(stop - start):
                yield

        if seed is not None:
            _reseed(device, key_of(key, reader, number))
        sums = dict.fromkeys(totals, shares.new_zeros(()))
        with replayable(setting):
            if not isinstance(output := call_model(model, inputs), StageBoundary):
                with nullcontext() if known else Denominators() as watch:
                    losses = loss_fn(output, targets)
                sums = loss_sums(losses, counted := count(given))
                if watch:
                    denominators.append((sum(map(float, named(counted).values())), watch.found))
        terms = [sums[name].to(shares.dtype) / total for name, total in totals.items()]
        auxiliary = aux_loss(pipeline.own_blocks() if pipeline else model).to(shares.dtype)
        auxiliary = shares.new_zeros(()) + auxiliary  # It is on the host if no layer has one.
        share = torch.stack([*terms, auxiliary * (stop - start) / max(1, sum(sizes))])
        shares.add_(share.detach())
        # The reduction takes the mean over ranks, and these shares are meant to add up.
        return scale_loss(share.sum() * group.size)

    _run_micro_batches(model, len(parts), forward, scope, is_seeded=seed is not None)
    if seed is not None:
        _reseed(device, key_of(key, "after"))
    loss_group = mesh._loss_group if mesh else group
    if not known:
        require_proportional(
            [each for some in gather_json(denominators, loss_group) for each in some]
        )
    *means, auxiliary = all_reduce(shares, group=loss_group, check=False)
    total = torch.stack(means).sum()
    return {**dict(zip(totals, means, strict=True)), "loss": total, "aux_loss": auxiliary}


@torch.no_grad()
def forward_only(
    model: nn.Module,
    inputs: Any,
    micro_batch: int | None,
    autocast: Callable[[], AbstractContextManager[Any]],
) -> list[Any]:
    """Return a split model's output for each micro-batch of `inputs`. Every rank calls it."""
    mesh = mesh_of(model)
    assert mesh is not None
    most, outputs = max(gather_json(samples_in(inputs), mesh._data)), []
    for start, stop, part in micro_batches(inputs, -(-most // (micro_batch or most or 1)) or 1):
        with autocast(), pass_of(stop - start):
            outputs.append(call_model(model, inputs_for(model, part, mesh.device)))
    return outputs


def _reseed(device: torch.device, key: int) -> None:
    # torch.manual_seed would format a stack trace for each kind of device not in use.
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(key)


def _micro_batch_count(model: nn.Module, most_samples: int, micro_batch: int | None) -> int:
    """Return the number of micro-batches. All ranks need the same, or one waits forever."""
    pipeline, passes = pipeline_of(model), 1
    if micro_batch:
        passes = max(1, math.ceil(most_samples / micro_batch))
    # Micro-batches would change a batch norm's statistics, so that is left to the caller.
    elif pipeline and not any(isinstance(m, BatchNorm) and m.training for m in model.modules()):
        passes = max(1, min(most_samples, _PASSES_PER_STAGE * pipeline.group.size))
    if pipeline and pipeline.count > (ranks := pipeline.group.size) and passes > ranks:
        return passes + -passes % ranks  # Interleaving goes in rounds of one for each rank.
    return passes


def _run_micro_batches(
    model: nn.Module,
    count: int,
    forward: Callable[[int], Tensor],
    scope: Callable[[int], AbstractContextManager[None]],
    is_seeded: bool,
) -> None:
    with ExitStack() as stack:
        for hooks in hooks_of(model):
            stack.enter_context(hooks.step())
            stack.callback(setattr, hooks, "shares_generators", True)
            hooks.shares_generators = not is_seeded
            if hooks.mesh.size == hooks.mesh._layout.dp:  # So the loss may use the parameters too.
                hooks.replicas.open()
                stack.callback(hooks.replicas.close)
        if pipeline := pipeline_of(model):
            # Importing torch's schedules takes a second, which only a pipeline should pay.
            from shoal.parallel.schedules import run_schedule

            run_schedule(pipeline, hooks_of(model)[0], count, forward, scope)
            return
        for number in range(count):
            with scope(number), nullcontext() if number == count - 1 else no_sync(model):
                naming_peers(forward(number).backward)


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
            scale_all(batch, factor)
        for table in rows:
            table._scale(min(1.0, max_norm / (float(norm) + 1e-6)))
    return norm
