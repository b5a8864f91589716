"""Decides whether two runs agree, and says where and how they first do not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

_TOLERANCES = {"fp64": 1e-8, "fp32": 1e-3, "fp16": 5e-2, "bf16": 1e-1}
# Some gradients are zero but for rounding, so each tensor is allowed a trace of the whole's norm.
_TRACE = 1e-4
_QUANTITIES = ("initial value", "gradient", "update", "buffer")
_ROWS_SHOWN = 40


class Measure(NamedTuple):
    """Sums over one rank's part of a tensor."""

    part: str
    actual: float
    expected: float
    difference: float
    product: float

    @classmethod
    def of(cls, actual: Tensor, expected: Tensor, index: object) -> "Measure":
        terms = actual**2, expected**2, (actual - expected) ** 2, actual * expected
        return cls(str(index), *(float(each.sum()) for each in terms))


def _whole(parts: Sequence[Measure]) -> Measure:
    """Return the sums over the tensor, with each part taken from its worst copy."""
    ranked = sorted(parts, key=lambda part: (math.isnan(part.difference), part.difference))
    worst = {part.part: part for part in ranked}.values()
    return Measure("", *(sum(part[place] for part in worst) for place in range(1, 5)))  # type: ignore[misc]


def _diagnosis(quantity: str, parts: Sequence[Measure], tolerance: float) -> str:
    whole, firsts = _whole(parts), {part.part: part for part in parts}
    if not math.isfinite(whole.difference):
        return "is not finite"
    if not whole.actual or not whole.expected:
        return f"is {'zero' if whole.expected else 'not zero'}, unlike one process's"
    ratio = math.sqrt(whole.actual / whole.expected)
    size = f"{ratio:.2f}× too large" if ratio > 1 else f"{1 / ratio:.2f}× too small"
    pairs = ((a, b) for part in parts for a, b in zip(part[1:], firsts[part.part][1:], strict=True))
    if any(abs(a - b) > tolerance * (whole.actual + whole.expected) for a, b in pairs):
        cause = "never reduced" if quantity == "gradient" else "set or changed per rank"
        return f"differs between ranks that should hold the same values: it is {cause} ({size})"
    if whole.product > 0.9999 * ratio * whole.expected and abs(ratio - 1) >= 0.005:
        return f"is {size}"
    cause = ", so it depends on the rank" if quantity == "initial value" else ""
    off = math.sqrt(whole.difference / whole.expected)
    return f"is off by {off:.2g} of its norm, at {ratio:.2f}× the size{cause}"


@dataclass
class Report:
    layout: str
    precision: str
    notes: list[str]
    first_difference: str | None = None
    _steps: list[tuple[str, ...]] = field(default_factory=list)
    _errors: dict[str, dict[str, float]] = field(default_factory=dict)
    _wrong: set[str] = field(default_factory=set)
    _noise: set[str] = field(default_factory=set)

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.precision]

    def add_tensors(self, step: int, quantity: str, parts: Mapping[str, Sequence[Measure]]) -> None:
        wholes = {name: _whole(some) for name, some in parts.items()}
        trace = _TRACE * math.sqrt(sum(whole.expected for whole in wholes.values()))
        # The fault that is nearest to the loss spoils all the gradients before it.
        for name in reversed(wholes) if quantity == "gradient" else wholes:
            norm, difference = math.sqrt(wholes[name].expected), math.sqrt(wholes[name].difference)
            if quantity == "gradient" and 0 < norm <= self.tolerance * trace:
                self._noise.add(name)
            if quantity == "update" and name in self._noise:
                continue  # Adam blows a gradient that is only rounding up to a full step.
            error = difference and difference / (norm + trace or 1e-300)
            errors = self._errors.setdefault(name, {})
            errors[quantity] = max(error, errors.get(quantity, 0.0))
            if not error <= self.tolerance:
                self._wrong.add(name)
                verdict = _diagnosis(quantity, parts[name], self.tolerance)
                when = f" at step {step}" if step else ""
                self._differs(f"the {quantity} of {name}{when} {verdict}")

    def _differs(self, finding: str) -> None:
        self.first_difference = self.first_difference or finding

    def add_step(self, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
        for key in ("loss", "grad_norm"):
            ours, theirs = actual[key] or 0.0, expected[key] or 0.0
            error = abs(ours - theirs) / (abs(theirs) or 1)
            self._steps.append(
                (str(actual["step"]), key, f"{theirs:.12g}", f"{ours:.12g}", f"{error:.1e}")
            )
            if not error <= self.tolerance:
                self._differs(f"{key} at step {actual['step']} is {ours:.9g}, not {theirs:.9g}")

    def table(self) -> str:
        quantities = [q for q in _QUANTITIES if any(q in each for each in self._errors.values())]
        worst = sorted(
            self._errors, key=lambda n: (n not in self._wrong, -max(self._errors[n].values()))
        )
        rows = [
            (
                name,
                *(f"{errors[q]:.1e}" if q in errors else "" for q in quantities),
                "DIFFERS" * (name in self._wrong),
            )
            for name, errors in self._errors.items()
            if name in worst[:_ROWS_SHOWN]
        ]
        rest = [f"... and {len(worst) - _ROWS_SHOWN} that differ less"] * (len(worst) > _ROWS_SHOWN)
        return "\n".join(
            [
                *_aligned([("step", "", "one process", self.layout, "difference"), *self._steps]),
                "",
                *_aligned([("largest relative difference", *quantities, ""), *rows]),
                *rest,
                *(f"\n{note}" for note in self.notes),
            ]
        )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
