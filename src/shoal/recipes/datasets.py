"""Gives the splits in a data set's folder to the options that take them."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from shoal.data import saved_splits, split_files
from shoal.errors import ShoalError
from shoal.training import TrainConfig

log = logging.getLogger("shoal")

Config = TypeVar("Config", bound=TrainConfig)


def with_splits(config: Config, is_mixed: bool) -> Config:
    """Replace each such folder by its files, so that the run's config says what it reads.

    If the run `is_mixed`, each path of --data has a weight, and holds out its own share.
    """

    def files(paths: tuple[str, ...], *splits: str) -> tuple[str, ...]:
        """List the files of a path. A folder gives the first of these splits that it has."""
        chosen: list[str] = []
        for path in paths:
            found = split_files(path)
            chosen += next((found[split] for split in splits if split in found), [path])
        return tuple(chosen)

    datasets = {path: found for path in config.data if (found := split_files(path))}
    for path, found in datasets.items():
        if is_mixed and len(found["train"]) > 1:
            raise ShoalError(
                f"{path} has several files to train on beside those of other splits, and "
                "--data-weights takes one path for each weight; give them a folder of their own."
            )
        counts = (f"{len(found[split]):,} for {split}" for split in sorted(found))
        log.info(f"{path} has a data set's files: {', '.join(counts)}")
        taken = {Path(file).name for files in found.values() for file in files}
        if others := [split for split in saved_splits(Path(path)) if split not in taken]:
            log.info(f"Left out its split(s) {', '.join(others)}; name a split's folder to use it")
    held = {
        split: tuple(file for found in datasets.values() for file in found.get(split, ()))
        for split in ("validation", "test")
        if not is_mixed
    }
    config = replace(
        config,
        data=files(config.data, "train"),
        val_data=files(config.val_data, "validation", "test") or held.get("validation", ()),
    )
    tests = files(config.test_data, "test", "validation") or held.get("test")
    return replace(config, test_data=tests) if tests and not config.test_share else config
