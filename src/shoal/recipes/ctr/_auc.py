"""The area under the ROC curve."""

import numpy as np

from shoal.kernels._runtime import Array


def area_under_curve(scores: Array, labels: Array) -> float | None:
    """The chance that a click outscores a row without one, ties counting half; exact."""
    clicks, others = np.sort(scores[labels == 1]), np.sort(scores[labels == 0])
    if not len(clicks) or not len(others):
        return None
    below = sum(int(others.searchsorted(clicks, side).sum()) for side in ("left", "right"))
    return below / (2 * len(clicks) * len(others))
