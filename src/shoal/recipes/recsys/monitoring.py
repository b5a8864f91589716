"""What the service counts, for Prometheus."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from shoal.recipes.recsys.predictor import Tally

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10
_REFUSALS = 400, 401, 403, 413, 500, 503
# For each share: its name, the name of its part, the name of its whole, and what they go by.
_SHARES = (
    ("mean_score", "score_sum", "scores", "label"),
    ("unseen_share", "unseen_ids", "ids", "column"),
    ("absent_share", "absent_cells", "cells", "column"),
)


class Metrics:
    """One thread may add to the `totals` while another collects."""

    def __init__(self, health: Callable[[], dict[str, Any]]) -> None:
        self._health, self.registry = health, CollectorRegistry()
        self.totals = Tally()
        self.seconds = Histogram(
            "shoal_request_seconds", "The latency of requests that were scored.",
            buckets=_SECONDS, registry=self.registry,
        )  # fmt: skip
        self.errors = Counter(
            "shoal_errors", "Requests that were not answered.", ["status"], registry=self.registry
        )
        for status in _REFUSALS:
            self.errors.labels(status)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        totals, health = defaultdict[tuple[str, str], float](float), self._health()
        for (metric, names), sums in dict(self.totals).items():
            for name, value in zip(names, np.broadcast_to(sums, len(names)).tolist(), strict=True):
                totals[metric, name] += value
        for share, part, whole, key in _SHARES:
            parts, wholes = (
                CounterMetricFamily(f"shoal_{name}", f"{role} of shoal_{share}.", labels=[key])
                for name, role in ((part, "The numerator"), (whole, "The denominator"))
            )
            shares = GaugeMetricFamily(f"shoal_{share}", "Since the service began.", labels=[key])
            for name in [name for metric, name in totals if metric == whole]:
                parts.add_metric([name], totals[part, name])
                wholes.add_metric([name], totals[whole, name])
                if totals[whole, name]:
                    shares.add_metric([name], totals[part, name] / totals[whole, name])
            yield from (shares, parts, wholes)
        waiting = len(health.get("waiting", ()))
        yield GaugeMetricFamily("shoal_waiting_deltas", "Deltas that cannot be applied.", waiting)
        if (age := health.get("last_delta_age_seconds")) is not None:
            yield GaugeMetricFamily("shoal_last_delta_age_seconds", "Since it was exported.", age)
