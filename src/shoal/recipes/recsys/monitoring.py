"""What the service counts, for Prometheus."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from shoal.data.tabular import Rows, Schema
from shoal.ops.numba import Array
from shoal.recipes.ctr.scoring import Unseen
from shoal.sparse import Table

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10
_REFUSALS = 400, 401, 403, 413, 500, 503
# For each share: its name, the name of its part, the name of its whole, and what they go by.
_SHARES = (
    ("mean_score", "score_sum", "scores", "label"),
    ("unseen_share", "unseen_ids", "ids", "column"),
    ("absent_share", "absent_cells", "cells", "column"),
)


class _Seen:
    """Sums over the rows that were scored under one schema."""

    def __init__(self, schema: Schema, table: Table) -> None:
        self.schema, self._unseen, self._rows = schema, Unseen(schema, table), 0
        self._scores = np.zeros(len(schema.suffixes))
        self._given, self._missing = np.zeros(len(schema.id_columns)), np.zeros(schema.numbers)

    def add(self, rows: Rows, scores: Array) -> None:
        self._unseen.add(rows.ids, rows.counts)
        self._given += (rows.counts > 0).sum(0)
        self._missing += np.isnan(rows.numbers).sum(0)
        self._scores += scores.sum(0)
        self._rows += len(scores)

    def totals(self) -> Iterator[tuple[tuple[str, str], float]]:
        """Yield each sum, by its metric and its label or column."""
        schema, rows = self.schema, self._rows
        for label, total in zip(schema.labels or [schema.label], self._scores, strict=True):
            yield from ((("score_sum", label), total), (("scores", label), rows))
        for name, unseen, ids in self._unseen.counts():
            yield from ((("unseen_ids", name), unseen), (("ids", name), ids))
        widths = np.array([column.width for column in schema.number_columns], int)
        absent = [*(rows - self._given), *self._missing[widths.cumsum() - widths]]
        for column, count in zip(schema.id_columns + schema.number_columns, absent, strict=True):
            yield from ((("absent_cells", column.name), count), (("cells", column.name), rows))


class Metrics:
    """One thread may call `scored` while another collects."""

    def __init__(self, health: Callable[[], dict[str, Any]]) -> None:
        self._health, self.registry = health, CollectorRegistry()
        self._sums: tuple[dict[tuple[str, str], float], _Seen | None] = {}, None
        """Those of earlier models, and of the present one."""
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

    def scored(self, schema: Schema, table: Table, rows: Rows, scores: Array) -> None:
        if (seen := self._sums[1]) is None or seen.schema is not schema:
            self._sums = self._totals(), (seen := _Seen(schema, table))
        seen.add(rows, scores)

    def _totals(self) -> dict[tuple[str, str], float]:
        earlier, seen = self._sums
        totals: Any = Tally(earlier)
        totals.update(dict(seen.totals() if seen else ()))
        return totals

    def collect(self) -> Iterator[Metric]:
        totals, health = self._totals(), self._health()
        for share, part, whole, key in _SHARES:
            parts, wholes = (
                CounterMetricFamily(f"shoal_{name}", f"{role} of shoal_{share}.", labels=[key])
                for name, role in ((part, "The numerator"), (whole, "The denominator"))
            )
            shares = GaugeMetricFamily(f"shoal_{share}", "Since the service began.", labels=[key])
            for name in (name for metric, name in totals if metric == whole):
                parts.add_metric([name], totals[part, name])
                wholes.add_metric([name], totals[whole, name])
                if totals[whole, name]:
                    shares.add_metric([name], totals[part, name] / totals[whole, name])
            yield from (shares, parts, wholes)
        waiting = len(health.get("waiting", ()))
        yield GaugeMetricFamily("shoal_waiting_deltas", "Deltas that cannot be applied.", waiting)
        if (age := health.get("last_delta_age_seconds")) is not None:
            yield GaugeMetricFamily("shoal_last_delta_age_seconds", "Since it was exported.", age)
