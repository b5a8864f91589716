"""The ROC curve, its area, and calibration."""

import numpy as np

from shoal.ops.numba import Array


def area_under_curve(scores: Array, labels: Array) -> float | None:
    """The chance that a click outscores a row without one, ties counting half; exact."""
    clicks, others = np.sort(scores[labels == 1]), np.sort(scores[labels == 0])
    if not len(clicks) or not len(others):
        return None
    below = sum(int(others.searchsorted(clicks, side).sum()) for side in ("left", "right"))
    return below / (2 * len(clicks) * len(others))


def curves(logits: Array, labels: Array) -> dict[str, list[tuple[float, float]]]:
    """Points of the ROC curve, and the predicted and real rates in ten groups by score."""
    if not 0 < labels.sum() < len(labels):
        return {}
    order = logits.argsort()[::-1]
    logits, labels = logits[order], labels[order]
    # A threshold cannot fall between equal scores.
    ends = np.append(np.flatnonzero(np.diff(logits)), len(logits) - 1)
    ends = ends[np.linspace(0, len(ends) - 1, min(len(ends), 200)).astype(int)]
    others, clicks = ((part.cumsum() / part.sum())[ends].tolist() for part in (1 - labels, labels))
    rows = np.stack([(1 + np.tanh(logits / 2)) / 2, labels], 1)
    groups = (group.mean(0).tolist() for group in np.array_split(rows, min(10, len(rows))))
    return {
        "roc": [(0, 0), *zip(others, clicks, strict=True)],
        "calibration": [(predicted, real) for predicted, real in groups],
    }
