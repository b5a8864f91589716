"""The mean loss over a whole data set, the same on any layout."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shoal.batches import call_model, inputs_for, loss_sums, named, pass_of, to_device
from shoal.data import Indices, Samples
from shoal.devices import device_of
from shoal.distributed import Group, Mesh, all_to_all, gather_json
from shoal.parallel import round_weights
from shoal.training.recipe import Recipe


def own_share(indices: Indices, mesh: Mesh) -> Indices:
    """Return this rank's consecutive part of a global batch."""
    return np.array_split(indices, mesh.data_size)[mesh.data_rank]


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards give each layer its own mode again."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():  # Parents come first, and set their children's too.
            if module.training != mode:
                module.train(mode)


def evaluate(
    recipe: Recipe[Any], model: nn.Module, samples: Samples, mesh: Mesh
) -> tuple[dict[str, Any], Tensor | None]:
    """Return `val_loss`, its named terms and the recipe's scores; and what all ranks observed."""
    if not recipe.has_loss_on(samples):
        return {}, None
    with torch.no_grad(), in_eval_mode(model):
        return _evaluate(recipe, model, samples, mesh)


def _evaluate(
    recipe: Recipe[Any], model: nn.Module, samples: Samples, mesh: Mesh
) -> tuple[dict[str, Any], Tensor | None]:
    config = recipe.config
    at_once = min(config.batch, (config.micro_batch or config.batch) * mesh.data_size)
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    observations = []
    round_weights(model)
    for start in range(0, len(samples), at_once):
        indices = own_share(np.arange(start, min(start + at_once, len(samples))), mesh)
        batch = recipe.complete_batch(model, samples.batch(indices))
        inputs, targets = inputs_for(model, batch[0], mesh.device), to_device(batch[1], mesh.device)
        with config.autocast(device_of(mesh.device)), pass_of(len(indices)):
            output = call_model(model, inputs)
            losses, observed = recipe.loss(output, targets), recipe.observe(output, targets)
        if observed is not None:
            observations.append(observed.cpu().double())
        counted = named(recipe.counts(batch[1]))
        sums.update({name: float(value) for name, value in loss_sums(losses, counted).items()})
        counts.update({name: float(count) for name, count in counted.items()})
    reports = gather_json([sums, counts], mesh._data)
    means = {
        f"val_{name}": sum(s[name] for s, _ in reports) / (sum(c[name] for _, c in reports) or 1)
        for name in sums
    }
    rows = _from_all(torch.cat(observations), mesh._data) if observations else None
    scores = {} if rows is None else {f"val_{k}": v for k, v in recipe.scores(rows).items()}
    return {**means, "val_loss": sum(means.values()), **scores}, rows


def _from_all(rows: Tensor, group: Group) -> Tensor:
    everyones = rows.to(group._device).repeat(group.size, 1)
    return all_to_all(everyones, [len(rows)] * group.size, group=group, check=False).cpu()
