"""A recipe's samples, as those to train on, to validate on, and to test on at the end."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal.data import Mixture, Pairs, Samples, hold_out, shares_of
from shoal.errors import ShoalError
from shoal.training._config import TrainConfig
from shoal.training._model import weight_dtype
from shoal.training._recipe import Recipe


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
    config, weights = recipe.config, recipe._data_weights()
    if weights and len(weights) != len(config.data):
        raise ShoalError(
            f"--data-weights has {len(weights)} number(s) and --data {len(config.data)} path(s); "
            "give one weight for each path, and put a corpus's files in one folder."
        )
    shares = shares_of(weights or [1])
    corpora = [(path,) for path in config.data] if weights else [config.data]
    parts = [samples_of(recipe, paths) for paths in corpora]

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
            count = min(share * len(parts[place]), config.val_limit * weight)
            parts[place], some = hold_out(parts[place], max(1, int(count)))
            held.append(some)
        return Mixture(held, shares) if len(held) > 1 else held[0]

    validation = held_out(config.val_data, config.val_share)
    test = held_out(config._added.test_data, config._added.test_share)
    assert validation is not None
    return Splits(Mixture(parts, shares) if weights else parts[0], validation, test)


def corpora_in(samples: Samples, config: TrainConfig) -> dict[str, Samples]:
    """A mixture's parts, by their files' names without endings, numbered if two are alike."""
    if not isinstance(samples, Mixture):
        return {}
    names = [Path(path).name.lstrip(".").split(".")[0] for path in config.data]
    if len(set(names)) < len(names):
        names = [f"{name}_{number}" for number, name in enumerate(names, 1)]
    return dict(zip(names, samples.parts, strict=True))
