"""The best items for some histories, and the metrics of held-out items' ranks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal.ops.numba import Array
from shoal.recipes.rec.data import Histories
from shoal.recipes.rec.model import RecModel


class Best(NamedTuple):
    """Each user's list, from its best item. It is shorter than asked if no more can be offered."""

    items: Array  # (users, top) places in the catalogue
    scores: Array  # (users, top), -inf past a list's end
    is_personal: Array  # (users,) whether it is from the model, and not by popularity


@torch.no_grad()
def user_vectors(model: RecModel, past: Histories) -> Tensor:
    """Return (users, D), with zeros for a user who has no known item."""
    return model(torch.from_numpy(past.items)[None], torch.from_numpy(past.lengths)[None])


@torch.no_grad()
def best_items(model: RecModel, past: Histories, top: int) -> Best:
    """Rank the whole catalogue, a chunk at a time."""
    users = user_vectors(model, past)
    best, places = users[:, :0], users[:, :0].long()
    for start, scores in model.scores(users, past):
        own, columns = scores.topk(min(top, scores.shape[1]))
        best, kept = torch.cat([best, own], 1).topk(min(top, best.shape[1] + own.shape[1]))
        places = torch.cat([places, columns + start], 1).gather(1, kept)
    found = Best(places.cpu().numpy(), best.cpu().double().numpy(), users.any(1).cpu().numpy())
    catalogue, ends = model.catalogue, past.lengths.cumsum()
    for user in np.flatnonzero(~found.is_personal):
        seen = past.items[ends[user] - past.lengths[user] * (not model.repeats) : ends[user]]
        popular = catalogue.by_popularity[: top + len(seen)]
        popular = popular[~np.isin(popular, seen)][:top]
        found.items[user, : len(popular)], found.scores[user] = popular, -np.inf
        found.scores[user, : len(popular)] = np.log(catalogue.popularity[popular])
    return found


def hit_rate_and_ndcg(ranks: Array, top: int) -> tuple[float, float]:
    """Return HR@top and NDCG@top, for one relevant item a user at these ranks from 0."""
    is_hit = ranks < top
    return float(is_hit.mean()), float((is_hit / np.log2(ranks + 2)).mean())
