"""Click logs for the tests of ctr."""

import numpy as np
import pandas

SMALL = "--batch 64 --model.hidden 16 --table.dim 4 --device cpu"


def log_of(rows, seed=0):
    """Users like an item more if they have just seen it, and buy only some of what they click."""
    draws, truth = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(2, 200))
    user, item = draws.integers(200, size=rows), draws.zipf(1.3, rows) % 60
    seen = [(draws.zipf(1.3, draws.integers(6)) % 60).tolist() for _ in range(rows)]
    again = np.array([each in past for each, past in zip(item, seen, strict=True)])
    click = draws.logistic(size=rows) < truth[0, user] + truth[1, item] + 2 * again - 1
    buy = np.where(click, draws.logistic(size=rows) < 2 * truth[1, item], np.nan)
    return pandas.DataFrame(
        {
            "click": click.astype(int),
            "buy": buy,
            "user": [f"u{each}" for each in user],
            "item": item,
            "seen": seen,
            "price": draws.lognormal(size=rows).round(2),
            "weight": draws.uniform(0, 3, rows).round(1),
        }
    )


def plain_log(rows, seed=0):
    return log_of(rows, seed)[["click", "user", "item", "price"]].rename(columns={"click": "label"})


def rare_clicks(rows, seed=0):
    """About 3% of them, by the same 2,000 users on the same 500 items for every seed."""
    draws, truth = np.random.default_rng(seed), np.random.default_rng(99).normal(0, 0.6, 2500)
    user, item = draws.integers(2000, size=rows), draws.integers(500, size=rows)
    chance = 1 / (1 + np.exp(3.8 - truth[user] - truth[2000 + item]))
    label = (draws.random(rows) < chance).astype(int)
    return pandas.DataFrame({"label": label, "user": user, "item": item}), chance


def saved(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True, date_format="iso")
    else:
        (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
    return path


def next_items(events):
    """Training and test rows: each review after a user's first, and an item that they never had.

    A user's last review is for the test.
    """
    draws, parts, every = np.random.default_rng(0), ([], []), events.item.to_numpy()
    for user, items in events.sort_values("time").groupby("user").item.agg(list).items():
        for place in range(1, len(items)):
            while (other := every[draws.integers(len(every))]) in items:
                pass
            rows = (1, items[place]), (0, other)
            parts[place == len(items) - 1].extend((*row, user, items[:place]) for row in rows)
    return [pandas.DataFrame(part, columns=["label", "item", "user", "seen"]) for part in parts]
