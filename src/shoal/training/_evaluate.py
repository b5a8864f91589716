"""The mean loss over a whole data set, the same on any layout."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import nn

from shoal.data._order import Indices
from shoal.data._samples import Samples
from shoal.devices._device import device_of
from shoal.parallel._agreement import gather_json
from shoal.parallel._mesh import Mesh
from shoal.parallel._step import call_model, to_device
from shoal.training._recipe import Recipe


def own_share(indices: Indices, mesh: Mesh) -> Indices:
    """This rank's run of a global batch."""
    return np.array_split(indices, mesh.data_size)[mesh.data_rank]


@torch.no_grad()
def evaluate(
    recipe: Recipe[Any], model: nn.Module, samples: Samples, mesh: Mesh
) -> dict[str, float]:
    """`val_loss`, and each of its named terms. Every rank calls it."""
    config, was_training = recipe.config, model.training
    at_once = min(config.batch, (config.micro_batch or config.batch) * mesh.data_size)
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    model.eval()
    for start in range(0, len(samples), at_once):
        batch = samples.batch(own_share(np.arange(start, min(start + at_once, len(samples))), mesh))
        inputs, targets = to_device(batch, mesh.device)
        with device_of(mesh.device).autocast(config.precision):
            losses = recipe.loss(call_model(model, inputs), targets)
        sums.update({name: float(value) for name, value in losses.items()})
        counts.update(recipe.counts(batch[1]))
    model.train(was_training)
    reports = gather_json([sums, counts], mesh._data)
    means = {
        f"val_{name}": sum(s[name] for s, _ in reports) / max(1, sum(c[name] for _, c in reports))
        for name in sums
    }
    return {**means, "val_loss": sum(means.values())}
