"""A generated click log. Nobody clicked: the labels are drawn from a planted model."""

import csv
from pathlib import Path

import numpy as np

from shoal.data import cached

_ROWS, _USERS, _ITEMS, _TAGS = 100_000, 3000, 800, 40
_SITES = ("news", "video", "search", "mail", "games")


def _write(folder: Path) -> None:
    draws = np.random.RandomState(0)  # Unlike a Generator's, its stream never changes.

    def popular(count: int) -> np.ndarray:
        shares = 1 / np.arange(5, count + 5)
        return draws.choice(count, _ROWS, p=shares / shares.sum())

    user, item, site = popular(_USERS), popular(_ITEMS), popular(len(_SITES))
    tastes, traits = draws.normal(0, 0.7, (_USERS, 3)), draws.normal(0, 0.7, (_ITEMS, 3))
    tags = [draws.choice(_TAGS, draws.randint(4), replace=False) for _ in range(_ITEMS)]
    price = draws.lognormal(3, 1, _ITEMS)[item] * draws.uniform(0.5, 1.5, _ROWS)
    logits = tastes[user, 0] + traits[item, 0] + (tastes[user, 1:] * traits[item, 1:]).sum(1)
    logits += 0.2 * site - 0.5 * np.log(price)
    clicked = draws.logistic(size=_ROWS) < logits
    known = draws.uniform(size=_ROWS) > 0.05
    with (folder / "clicks.csv").open("w", newline="") as file:
        out = csv.writer(file)
        out.writerow(["label", "user", "item", "site", "tags", "price"])
        for row in range(_ROWS):
            names = "|".join(f"tag{tag}" for tag in tags[item[row]])
            cost = f"{price[row]:.2f}" if known[row] else ""
            out.writerow(
                [int(clicked[row]), f"u{user[row]}", item[row], _SITES[site[row]], names, cost]
            )


def generated_clicks() -> Path:
    return cached("builtin", "clicks", _write) / "clicks.csv"
