"""A recipe's samples, as those to train on, to validate on, and to test on at the end."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shoal.data import (
    Mixture,
    Pairs,
    Samples,
    evenly,
    from_each_stride,
    hold_out,
    only,
    shares_of,
    without,
)
from shoal.errors import ShoalError
from shoal.training.config import TrainConfig
from shoal.training.model import weight_dtype
from shoal.training.recipe import Recipe


class Splits(NamedTuple):
    training: Samples
    validation: Samples
    test: Samples | None


def samples_of(recipe: Recipe[Any], paths: Sequence[str]) -> Samples:
    samples = recipe.samples(paths)
    if hasattr(samples, "fingerprint"):
        return samples
    return Pairs(samples, weight_dtype(recipe.config))


def split_samples(recipe: Recipe[Any]) -> Splits:
    if (own := recipe.own_splits()) is not None:
        return Splits(*own)
    config, weights = recipe.config, recipe.mixture_weights()
    if weights and len(weights) != len(config.data):
        raise ShoalError(
            f"--data-weights has {len(weights)} number(s) and --data {len(config.data)} path(s); "
            "give one weight for each path, and put a corpus's files in one folder."
        )
    shares = shares_of(weights or [1])
    corpora = [(path,) for path in config.data] if weights else [config.data]
    parts = [samples_of(recipe, paths) for paths in corpora]

    way, test_share = config.val_split, config.test_share
    pick = evenly if way == "even" else from_each_stride
    val_share = 0 if config.val_data or way == "before" else config.val_share

    def count_of(share: float, samples: Samples, weight: float = 1) -> int:
        return max(1, int(min(share * len(samples), config.val_limit * weight))) if share else 0

    def held_out(paths: Sequence[str], share: float) -> Samples | None:
        if paths or not share:
            return samples_of(recipe, paths) if paths else None
        held = []
        for place, weight in enumerate(shares):
            if len(parts[place]) < 2:
                raise ShoalError(
                    f"--data {' '.join(corpora[place])} has only one sample, so none can be held "
                    "out; give more data, shorter samples, or --val-data."
                )
            parts[place], some = hold_out(parts[place], count_of(share, parts[place], weight), pick)
            held.append(some)
        return Mixture(held, shares) if len(held) > 1 else held[0]

    whole, validation, test = parts[0], None, None
    for_val, for_test = count_of(val_share, whole), count_of(test_share, whole)
    is_timed = way in ("auto", "before") and 0 < for_val + for_test < len(whole)
    if is_timed and (latest := recipe.latest_samples(whole, for_val + for_test)) is not None:
        parts[0] = without(whole, latest)
        validation, test = (only(whole, x) if len(x) else None for x in np.split(latest, [for_val]))
    validation = validation or held_out(config.val_data, val_share)
    test = test or held_out(config.test_data, test_share)
    training = Mixture(parts, shares) if weights else parts[0]
    if validation is None:
        size = len(training)
        validation = only(training, pick(size, min(size, config.val_limit)))
    return Splits(training, validation, test)


def corpora_in(samples: Samples, config: TrainConfig) -> dict[str, Samples]:
    """Return a mixture's parts, by their files' names without endings, numbered if two
    are alike.
    """
    if not isinstance(samples, Mixture):
        return {}
    names = [Path(path).name.lstrip(".").split(".")[0] for path in config.data]
    if len(set(names)) < len(names):
        names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
    return dict(zip(names, samples.parts, strict=True))
