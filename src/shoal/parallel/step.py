"""The forward and backward passes of one step, weighted as one process would weigh them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from shoal.distributed import Group, all_reduce, gather_json
from shoal.errors import ShoalError, _require_at_least
from shoal.parallel.activations import replayable
from shoal.parallel.batch_norm import BatchNorm
from shoal.parallel.batches import (
    Count,
    LossFunction,
    call_model,
    count_targets,
    inputs_for,
    loss_sums,
    micro_batches,
    named,
    samples_in,
    to_device,
)
from shoal.parallel.counts import Denominators, count_for, require_proportional
from shoal.parallel.empty import pass_of
from shoal.parallel.passes import no_sync, passes_of
from shoal.parallel.pipeline import pipeline_of
from shoal.parallel.placement import mesh_of
from shoal.parallel.protocols import aux_loss
from shoal.parallel.wrapping import HandedOver
from shoal.random import DrawScope, drawing, key_from_torch, key_of, sites_of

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
    parts = micro_batches(batch, _passes(model, max(sizes), micro_batch))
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
        with suppress(HandedOver), replayable(setting):
            output, watch = call_model(model, inputs), Denominators()
            with nullcontext() if known else watch:
                losses = loss_fn(output, targets)
            sums = loss_sums(losses, counted := count(given))
            denominators.append((sum(map(float, named(counted).values())), watch.found))
        terms = [sums[name].to(shares.dtype) / total for name, total in totals.items()]
        auxiliary = aux_loss(pipeline.own_blocks() if pipeline else model).to(shares.dtype)
        auxiliary = shares.new_zeros(()) + auxiliary  # It is on the host if no layer has one.
        share = torch.stack([*terms, auxiliary * (stop - start) / max(1, sum(sizes))])
        shares.add_(share.detach())
        # The reduction takes the mean over ranks, and these shares are meant to add up.
        return scale_loss(share.sum() * group.size)

    _run_passes(model, len(parts), forward, scope)
    if seed is not None:
        _reseed(device, key_of(key, "after"))
    contributors = mesh._contributors if mesh else group
    if not known:
        require_proportional(
            [each for some in gather_json(denominators, contributors) for each in some]
        )
    *means, auxiliary = all_reduce(shares, group=contributors, check=False)
    total = torch.stack(means).sum()
    return {**dict(zip(totals, means, strict=True)), "loss": total, "aux_loss": auxiliary}


@torch.no_grad()
def forward_only(
    model: nn.Module,
    inputs: Any,
    micro_batch: int | None,
    autocast: Callable[[], AbstractContextManager[Any]],
) -> list[Any]:
    """The outputs of a placed model for each micro-batch of `inputs`. Every rank calls it."""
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


def _passes(model: nn.Module, most_samples: int, micro_batch: int | None) -> int:
    """The same on all ranks, or one would wait forever for a peer's experts."""
    pipeline, passes = pipeline_of(model), 1
    if micro_batch:
        passes = max(1, math.ceil(most_samples / micro_batch))
    # Micro-batches would change a batch norm's statistics, so that is left to the caller.
    elif pipeline and not any(isinstance(m, BatchNorm) and m.training for m in model.modules()):
        passes = max(1, min(most_samples, _PASSES_PER_STAGE * pipeline.group.size))
    if pipeline and pipeline.count > (ranks := pipeline.group.size) and passes > ranks:
        return passes + -passes % ranks  # Interleaving goes in rounds of one for each rank.
    return passes


def _run_passes(
    model: nn.Module,
    count: int,
    forward: Callable[[int], Tensor],
    scope: Callable[[int], AbstractContextManager[None]],
) -> None:
    with ExitStack() as stack:
        for passes in passes_of(model):
            stack.enter_context(passes.collecting())
            if not any(weight.placement.is_split for weight in passes.weights):
                stack.enter_context(passes.opened())  # So the loss may use the parameters too.
        if pipeline := pipeline_of(model):
            # Importing torch's schedules takes a second, which only a pipeline should pay.
            from shoal.parallel.schedules import run_schedule

            run_schedule(pipeline, passes_of(model)[0], count, forward, scope)
            return
        for number in range(count):
            with scope(number), nullcontext() if number == count - 1 else no_sync(model):
                forward(number).backward()
