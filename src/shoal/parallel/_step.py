"""The forward and backward passes of one step, weighted as one process would weigh them."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import ShoalError, _require_at_least
from shoal.kernels._cross_entropy import IGNORED
from shoal.parallel._agreement import gather_json
from shoal.parallel._collectives import all_reduce
from shoal.parallel._gradients import no_sync
from shoal.parallel._group import Group
from shoal.parallel._modules import aux_loss
from shoal.parallel._placement import mesh_of
from shoal.random._draws import key_of
from shoal.random._scope import DrawScope, drawing, key_from_torch

LossFunction = Callable[[Any, Any], Tensor | Mapping[str, Tensor]]
Count = Callable[[Any], float | Tensor | Mapping[str, float]]


def _map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {name: _map_tensors(item, function) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_map_tensors(item, function) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def to_device(batch: Any, device: torch.device) -> Any:
    return _map_tensors(batch, lambda tensor: tensor.to(device))


def _samples_in(batch: Any) -> int:
    lengths: set[int] = set()
    _map_tensors(batch, lambda tensor: lengths.update(tensor.shape[:1]))
    if len(lengths) != 1:
        raise ShoalError(
            f"the batch's tensors have {sorted(lengths)} samples; give all of them the same first "
            "dimension."
        )
    return lengths.pop()


def _count_targets(targets: Any) -> int:
    """Class labels that are not ignored; for any other targets, samples."""
    if isinstance(targets, Tensor) and targets.dtype == torch.int64:
        return int((targets != IGNORED).sum())
    return _samples_in(targets)


def _named(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {"loss": value}


def call_model(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def _micro_batches(batch: Any, passes: int, device: torch.device) -> list[tuple[int, int, Any]]:
    """(start, stop, samples) for `passes` even runs of the batch, some of them perhaps empty."""
    samples = _samples_in(batch)
    bounds = [-(-samples * done // passes) for done in range(passes + 1)]

    def cut(start: int, stop: int) -> Any:
        return to_device(_map_tensors(batch, lambda t: t[start:stop] if t.dim() else t), device)

    return [(start, stop, cut(start, stop)) for start, stop in pairwise(bounds)]


def forward_backward(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    *,
    micro_batch: int | None = None,
    count: Count = _count_targets,
    seed: int | None = None,
    step: int = 0,
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    scale_loss: Callable[[Tensor], Tensor] = lambda loss: loss,
) -> dict[str, Tensor]:
    """Add the gradient of the mean loss over all ranks' targets, plus `aux_loss`, to the model's.

    `batch` is this rank's `(inputs, targets)`, each a tensor or a tuple or dict of them; ranks may
    hold different numbers of samples. `loss_fn(model(inputs), targets)` returns the mean over
    `count(targets)` targets, or a dict of sums whose counts `count` returns under the same names.
    At most `micro_batch` samples go through the model at a time, inside `autocast()`. Shoal's
    layers key their draws by `seed` and `step`, or else by a draw from rank 0's torch generator.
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

    key = key_from_torch() if seed is None else key_of(seed, step)
    counted = {name: float(number) for name, number in _named(count(batch[1])).items()}
    keys, sizes, counts = zip(*gather_json([key, _samples_in(batch), counted], group), strict=True)
    totals = {name: sum(each[name] for each in counts) or 1.0 for name in counted}
    # All ranks make the same number of passes, or one would wait forever for a peer's experts.
    passes = max(1, math.ceil(max(sizes) / micro_batch)) if micro_batch else 1
    sites = {module: name for name, module in model.named_modules()}

    shares: list[Tensor] = []
    parts = _micro_batches(batch, passes, device)
    for done, (start, stop, (inputs, targets)) in enumerate(parts, 1):
        if seed is not None:
            torch.manual_seed(key_of(key, group.rank, done))
        with nullcontext() if done == passes else no_sync(model):
            with drawing(DrawScope(keys[0], sum(sizes[: group.rank]) + start, sites)), autocast():
                sums = _sums(loss_fn(call_model(model, inputs), targets), count, targets, totals)
            terms = [sums[name] / total for name, total in totals.items()]
            terms.append(aux_loss(model).to(terms[0].device) * (stop - start) / max(1, sum(sizes)))
            share = torch.stack(
                [term.to(torch.promote_types(term.dtype, torch.float32)) for term in terms]
            )
            # The reduction takes the mean over ranks, and these shares are meant to add up.
            scale_loss(share.sum() * group.size).backward()
        shares.append(share.detach())
    *means, auxiliary = all_reduce(torch.stack(shares).sum(0), group=group, check=False)
    total = torch.stack(means).sum()
    return {**dict(zip(totals, means, strict=True)), "loss": total, "aux_loss": auxiliary}


def _sums(
    losses: Any, count: Count, targets: Any, totals: Mapping[str, float]
) -> dict[str, Tensor]:
    if _named(losses).keys() != totals.keys():
        raise ShoalError(
            f"loss_fn returns {sorted(_named(losses))} and count returns {sorted(totals)}; "
            "give each named sum a count of the same name."
        )
    if isinstance(losses, Mapping):
        return dict(losses)
    number = float(_named(count(targets))["loss"])
    # The mean of nothing is NaN, but this rank must still run backward with its peers.
    return {"loss": (losses if number else losses.nan_to_num()) * number}
