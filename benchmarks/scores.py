"""How well `shoal train ctr` scores with its defaults, against logistic regression and LightGBM.

Each data set is taken as it is, and with its positives thinned. The test rows are never thinned:
their weights give them the same rate, which keeps the figures' noise low. The peers choose their
penalty or their number of trees on a tenth of the training rows, and then train on all of them.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder

import shoal
from shoal.cli.entry import run

Frame = pandas.DataFrame
Scorer = Callable[[Frame], Any]

NUMBERS = [
    "age",
    "wage_per_hour",
    "capital_gains",
    "capital_losses",
    "stock_dividends",
    "weeks_worked",
]
USERS_AND_ITEMS = ("student", "lecturer")


class Task(NamedTuple):
    name: str
    training: Frame
    test: Frame
    options: str = ""


def thinned(rows: Frame, rate: float, seed: int = 0) -> Frame:
    others = (rows.label == 0).sum()
    kept = rows[rows.label == 1].sample(round(others * rate / (1 - rate)), random_state=seed)
    return rows[(rows.label == 0) | rows.index.isin(kept.index)]


def tasks(folder: Path) -> Iterator[Task]:
    parts = "train", "test"
    training, test = (pandas.read_csv(folder / f"insteval-{part}.csv.gz") for part in parts)
    warm = training[(training[list(USERS_AND_ITEMS)] % 10 != 3).all(axis=1)]
    yield Task("InstEval", training, test)
    yield Task("InstEval, 5%", thinned(training, 0.05), test)
    yield Task("InstEval, 3%", thinned(training, 0.03), test)
    yield Task("InstEval, new ids", warm, test)
    yield Task("InstEval, 3%, new ids", thinned(warm, 0.03), test)
    training, test = (
        pandas.read_csv(folder / f"census-{part}.csv.gz", keep_default_na=False)
        .drop(columns=["never_married", "instance_weight"])
        .rename(columns={"high_income": "label"})
        for part in parts
    )
    yield Task("Census", training, test)
    yield Task("Census, numbers", training, test, f"--columns {'=number '.join(NUMBERS)}=number")
    yield Task("Census, 3%", thinned(training, 0.03), test)


def by_shoal(rows: Frame, options: str) -> Scorer:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        rows.to_parquet(data := f"{folder}/rows.parquet", index=False)
        run(["train", "ctr", "--data", data, "--out", f"{folder}/run", *options.split()])
        return shoal.ClickPredictor(f"{folder}/run").score


def by_regression(rows: Frame) -> Scorer:
    """On one-hot ids, and on 32 buckets of each number's logarithm."""
    numbers = [name for name in NUMBERS if name in rows]
    buckets = KBinsDiscretizer(32, encode="ordinal", strategy="kmeans", random_state=0)
    buckets.fit(np.log1p(rows[numbers])) if numbers else None

    def cells(rows: Frame) -> Frame:
        rows = rows.drop(columns="label")
        if numbers:
            rows[numbers] = buckets.transform(np.log1p(rows[numbers]))
        return rows

    coder = OneHotEncoder(handle_unknown="ignore")
    x, y, is_held = coder.fit_transform(cells(rows)), rows.label, np.arange(len(rows)) % 10 == 0

    def held_out_loss(model: LogisticRegression) -> float:
        return log_loss(y[is_held], model.fit(x[~is_held], y[~is_held]).predict_proba(x[is_held]))

    models = (LogisticRegression(C=c, max_iter=500) for c in (0.1, 0.2, 0.4, 1, 3))
    best = min(models, key=held_out_loss).fit(x, y)
    return lambda rows: best.predict_proba(coder.transform(cells(rows)))[:, 1]


def by_lightgbm(rows: Frame) -> Scorer:
    import lightgbm

    ids = [name for name in rows if name not in (*NUMBERS, "label")]
    kinds = {name: pandas.CategoricalDtype(rows[name].unique()) for name in ids}

    def cells(rows: Frame) -> Frame:
        known = {name: rows[name].where(rows[name].isin(kinds[name].categories)) for name in ids}
        return rows.drop(columns="label").assign(**known).astype(kinds)

    settings = {"objective": "binary", "learning_rate": 0.05, "verbose": -1}
    is_held, stop = np.arange(len(rows)) % 10 == 0, lightgbm.early_stopping(30, verbose=False)
    rest, held, whole = (
        lightgbm.Dataset(cells(some), some.label) for some in (rows[~is_held], rows[is_held], rows)
    )
    trees = lightgbm.train(settings, rest, 2000, [held], callbacks=[stop]).best_iteration
    model = lightgbm.train(settings, whole, trees)
    return lambda rows: model.predict(cells(rows))


def figures(task: Task, score: Scorer) -> tuple[str, float]:
    """Return the AUC with the log loss, and predicted over real positives."""
    labels, scores = task.test.label, score(task.test)
    odds = [rate / (1 - rate) for rate in (task.training.label.mean(), labels.mean())]
    weights = np.where(labels == 1, odds[0] / odds[1] if "%" in task.name else 1, 1)
    loss = log_loss(labels, scores, sample_weight=weights)
    return f"{roc_auc_score(labels, scores):.4f}, {loss:.4f}", weights @ scores / (weights @ labels)


def new_ids(task: Task, score: Scorer) -> str:
    """Return the mean score with a new item, and with a new user too, over that of known ones."""
    if USERS_AND_ITEMS[0] not in task.test:
        return ""
    rows = task.test
    means = [score(rows.assign(**dict.fromkeys(USERS_AND_ITEMS[n:], -1))).mean() for n in (2, 1, 0)]
    return f"{means[1] / means[0]:.2f}×, {means[2] / means[0]:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=Path, required=True, help="the data sets' folder")
    parser.add_argument("--only", default="", help="a part of the rows' names")
    parser.add_argument("--alone", metavar="OPTIONS", help="run only Shoal, with these options")
    given = parser.parse_args()
    print("| Data | Shoal | Logistic regression | LightGBM | Calibration | New ids |")
    print("|---" * 6 + "|")
    for task in (task for task in tasks(given.tables) if given.only in task.name):
        score = by_shoal(task.training, f"{task.options} {given.alone or ''}")
        ours, calibration = figures(task, score)
        peers = (by_regression, by_lightgbm) if given.alone is None else ()
        theirs = " | ".join(figures(task, peer(task.training))[0] for peer in peers) or "|"
        row = task.name, ours, theirs, f"{calibration:.2f}", new_ids(task, score)
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
