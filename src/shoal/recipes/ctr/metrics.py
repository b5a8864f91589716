"""How well scores rank and how well they are calibrated, for rows with weights. All are exact."""

import numpy as np

from shoal.ops.numba import Array


def _areas(scores: Array, labels: Array, weights: Array, groups: Array) -> tuple[Array, Array]:
    """Return the AUC and the weight of each group that has both classes. Ties count half."""
    order = np.lexsort((scores, groups))
    scores, labels, weights, groups = (x[order] for x in (scores, labels, weights, groups))
    opens_group = np.append(True, groups[1:] != groups[:-1])
    ties = np.flatnonzero(opens_group | np.append(True, scores[1:] != scores[:-1]))
    clicks, others = (np.add.reduceat(weights * part, ties) for part in (labels, 1 - labels))
    starts, before = np.flatnonzero(opens_group[ties]), others.cumsum() - others
    below = before - before[starts].repeat(np.diff(starts, append=len(ties))) + others / 2
    wins, clicks, others = (np.add.reduceat(x, starts) for x in (clicks * below, clicks, others))
    mixed = (clicks > 0) & (others > 0)
    return wins[mixed] / (clicks * others)[mixed], (clicks + others)[mixed]


def area_under_curve(scores: Array, labels: Array, weights: Array, groups: Array) -> float | None:
    """Return the chance that a click outscores another row of its group, by groups' weight."""
    if not len(scores):
        return None
    areas, sizes = _areas(scores, labels, weights, groups)
    return float(np.average(areas, weights=sizes)) if len(areas) else None


def _probabilities(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))


def measures(logits: Array, labels: Array, weights: Array) -> dict[str, float | None]:
    """Return the AUC, predicted over real clicks, and the log loss over that of the mean rate."""
    found = {"auc": area_under_curve(logits, labels, weights, np.zeros(len(logits)))}
    found |= {"calibration": None, "ne": None}
    if clicks := weights @ labels:
        found["calibration"] = float(weights @ _probabilities(logits) / clicks)
    if clicks and (others := weights @ (1 - labels)):
        entropy = clicks * np.log1p(others / clicks) + others * np.log1p(clicks / others)
        found["ne"] = float(weights @ np.logaddexp(0, logits * (1 - 2 * labels)) / entropy)
    return found


def curves(logits: Array, labels: Array, weights: Array) -> dict[str, list[tuple[float, float]]]:
    """Return points of the ROC curve, and the predicted and real rates in ten groups by score."""
    if not 0 < labels.sum() < len(labels):
        return {}
    order = logits.argsort()[::-1]
    logits, labels, weights = logits[order], labels[order], weights[order]
    # A threshold cannot fall between equal scores.
    ends = np.append(np.flatnonzero(np.diff(logits)), len(logits) - 1)
    ends = ends[np.linspace(0, len(ends) - 1, min(len(ends), 200)).astype(int)]
    parts = weights * (1 - labels), weights * labels
    others, clicks = ((part.cumsum() / part.sum())[ends].tolist() for part in parts)
    rows = np.stack([_probabilities(logits), labels, weights], 1)
    groups = np.array_split(rows, min(10, len(rows)))
    rates = (np.average(group[:, :2], 0, group[:, 2]).tolist() for group in groups)
    return {
        "roc": [(0, 0), *zip(others, clicks, strict=True)],
        "calibration": [(predicted, real) for predicted, real in rates],
    }
