"""Event logs for the tests of rec."""

import numpy as np
import pandas

TINY = (
    "--batch 8 --table.dim 8 --model.layers 1 --model.history-length 6 --negatives 16 "
    "--device cpu --optim.warmup 2"
)


def events_of(users=80, items=60, seed=0, first_day=0):
    """Each user walks up the items in short hops, for 3 to 14 events, one a day. Ids are text."""
    draws, rows = np.random.default_rng(seed), []
    for user in range(users):
        length = draws.integers(3, 15)
        walk = draws.zipf(1.2) % items + draws.integers(1, 4, length).cumsum()
        days = first_day + np.sort(draws.choice(20, length, replace=False))
        rows += [(f"u{user}", f"i{i % items}", day) for i, day in zip(walk, days, strict=True)]
    log = pandas.DataFrame(rows, columns=["user", "item", "time"])
    return log.assign(time=1_700_000_000 + 86_400 * log.time)


def from_end(log):
    """Each event's place from its user's last, which is 0."""
    return log.groupby("user").time.rank(ascending=False).astype(int) - 1
