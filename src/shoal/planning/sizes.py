"""What each process holds of a model, by the placements that a layout gives its weights."""

import math
from typing import Any, NamedTuple

from torch import nn

from shoal.distributed import Layout
from shoal.optim import matrices_of
from shoal.training import Recipe, split_of


class Stage(NamedTuple):
    weights: int
    trained: int
    """How many of those bytes learn."""
    state: int
    blocks: float
    """Its share of the blocks."""

    def parts(self, offloads: bool = False) -> dict[str, float]:
        state = 0 if offloads else self.state
        return {"weights": self.weights, "gradients": self.trained, "optimizer state": state}


def stages_of(recipe: Recipe[Any], model: nn.Module, layout: Layout) -> list[Stage]:
    """Return what the fullest process holds at each place along `pp`."""
    split = split_of(recipe, model, layout)
    weights, trained, state = ([0] * layout.pp for _ in range(3))
    with_one_moment = matrices_of(model) if recipe.config.optim.name == "muon" else set()
    for parameter in model.parameters():
        shape = list(parameter.shape)
        for axis, dim in split.dims[parameter].items():
            shape[dim] = -(-shape[dim] // layout.size(axis))
        size, home = math.prod(shape) * parameter.element_size(), split.tensor_stages.get(parameter)
        for stage in range(layout.pp) if home is None else [home]:
            weights[stage] += size
            trained[stage] += size * parameter.requires_grad
            state[stage] += size * parameter.requires_grad * (2 - (parameter in with_one_moment))
    homes = [split.stages.get(block, 0) % layout.pp for block in split.blocks] or [0]
    shares = [homes.count(n) / len(homes) for n in range(layout.pp)]
    return list(map(Stage, weights, trained, state, shares))
