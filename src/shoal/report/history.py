"""A run's metrics in bounded memory: means over spans of steps, which widen as the run goes on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shoal.errors import ShoalError

Points = list[tuple[float, float]]

_MOST_SPANS = 500
_Sums = dict[str, tuple[Any, int]]


def scalars(line: Mapping[str, Any]) -> dict[str, float]:
    """Return those of a line's metrics that are one number, and fit in 32 bits."""
    return {
        name: float(value)
        for name, value in line.items()
        if name != "step" and isinstance(value, int | float) and abs(value) < 3e38
    }


def _add(sums: _Sums, name: str, total: Any, count: int) -> None:
    before, seen = sums.get(name, (0, 0))
    sums[name] = before + total, seen + count


class History:
    def __init__(self) -> None:
        self.width, self.step = 1, 0
        self.evaluations: list[Mapping[str, Any]] = []
        self._spans: dict[int, _Sums] = {}

    @classmethod
    def read(cls, path: Path) -> "History":
        """Return all but a last line that is still being written."""
        history = cls()
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.endswith(b"\n"):
                        history.add(json.loads(line))
                except (ValueError, KeyError, TypeError):
                    raise ShoalError(f"{path}, line {number} is damaged; delete it.") from None
        return history

    def add(self, line: Mapping[str, Any]) -> None:
        if "step_seconds" not in line:
            # The best model's test metrics follow the last evaluation, on a line of their own.
            if self.evaluations and self.evaluations[-1]["step"] == line["step"]:
                line = {**self.evaluations.pop(), **line}
            self.evaluations.append(line)
            return
        self.step = line["step"]
        sums = self._spans.setdefault((self.step - 1) // self.width, {})
        for name, value in line.items():
            if isinstance(value, int | float | list):
                _add(sums, name, np.array(value, float) if isinstance(value, list) else value, 1)
        if len(self._spans) > _MOST_SPANS:
            narrow, self._spans, self.width = self._spans, {}, 2 * self.width
            for place, sums in narrow.items():
                for name, (total, count) in sums.items():
                    _add(self._spans.setdefault(place // 2, {}), name, total, count)

    def means(self, name: str) -> list[tuple[float, Any]]:
        """Return each span's middle step and mean; or for a `val_` name, each
        evaluation's value.
        """
        if name.startswith("val_"):
            found = [(e["step"], e[name]) for e in self.evaluations if e.get(name) is not None]
            return found[::-1][:: 1 + len(found) // _MOST_SPANS][::-1]
        spans = (sums for sums in self._spans.values() if name in sums)
        return [(s["step"][0] / s["step"][1], s[name][0] / s[name][1]) for s in spans]

    def total(self, name: str) -> float:
        return sum(sums[name][0] for sums in self._spans.values() if name in sums)

    def seconds_until(self, steps: list[float]) -> list[float]:
        """Return what the steps up to each of these have taken."""
        ends = [min((place + 1) * self.width, self.step) for place in self._spans]
        taken = np.cumsum([0, *(sums["step_seconds"][0] for sums in self._spans.values())])
        return list(np.interp(steps, [0, *ends], taken))
