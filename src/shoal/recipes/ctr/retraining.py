"""Carries a model over to other columns. A new column starts out with no effect on the MLP."""

from dataclasses import replace

import torch
from torch import Tensor

from shoal.data.tabular import Schema
from shoal.recipes.ctr.config import CTRConfig
from shoal.recipes.ctr.model import feature_axes, row_width


def with_earlier_scales(schema: Schema, earlier: Schema) -> Schema:
    def scales(of: Schema) -> dict[tuple[str, int], tuple[float, float]]:
        places = [(column.name, n) for column in of.number_columns for n in range(column.width)]
        return dict(zip(places, zip(of.means, of.deviations, strict=True), strict=True))

    old = scales(earlier)
    pairs = [old.get(place, new) for place, new in scales(schema).items()]
    return replace(schema, means=tuple(m for m, _ in pairs), deviations=tuple(d for _, d in pairs))


def carried_over(
    name: str, weight: Tensor, config: CTRConfig, earlier: Schema, schema: Schema
) -> Tensor:
    width = row_width(config.model, config.table.dim)
    old, new = (feature_axes(config.model, each, width, name) for each in (earlier, schema))
    for dim, features in new.items():
        places = {feature: place for place, feature in enumerate(old[dim])}
        weight = torch.cat([weight, torch.zeros_like(weight.narrow(dim, 0, 1))], dim)
        weight = weight.index_select(
            dim, torch.tensor([places.get(f, len(places)) for f in features])
        )
    return weight
