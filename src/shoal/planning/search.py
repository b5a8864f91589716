"""Finds the layouts that are worth tracing, and ranks them."""

import math
from collections.abc import Mapping
from functools import cache
from itertools import islice
from typing import Any

from shoal.distributed import AXES, DATA_AXES, Layout
from shoal.errors import ShoalError
from shoal.parallel import BatchNorm, Recompute
from shoal.planning.estimate import Choice, Estimate, Estimator
from shoal.planning.screen import Screen

SHOWN = 5
MOST_GPUS = 4096
# Counted in operators and not in seconds, so that every machine makes the same choice.
_OPERATORS = 60_000
_MOST_TRIES, _MOST_MISSES = 14, 2


def _distance(one: Layout, other: Layout) -> int:
    pairs = ((getattr(one, axis), getattr(other, axis)) for axis in AXES)
    return sum((a != b) + 2 * ((a > 1) != (b > 1)) for a, b in pairs)


class Search:
    """`fixed` has those of layout, micro_batch and recompute that the user has settled."""

    def __init__(self, estimator: Estimator, fixed: Mapping[str, Any]) -> None:
        self.estimator, self._fixed, self._screen = estimator, fixed, Screen(estimator)
        self._traced: dict[Choice, Estimate] = {}
        self._refused: set[Layout] = set()
        self._nearest = cache(self._nearest_traced)
        kinds: Any = [fixed["recompute"]] if "recompute" in fixed else [None, "experts", "blocks"]
        self._recomputes = [kind for kind in kinds if estimator.takes(Layout(), kind)]
        self._has_batch_norm = any(
            isinstance(layer, BatchNorm) and layer.training for layer in estimator.model.modules()
        )

    def _layouts(self, gpus: int) -> list[Layout]:
        if "layout" in self._fixed and self._fixed["layout"].size() == gpus:
            return [self._fixed["layout"]]
        return [
            layout
            for layout in Layout.every(gpus)
            if layout.size(*DATA_AXES) <= self.estimator.spec.config.batch
            and all(
                self._screen.takes(axis, layout.size(axis)) for axis in ("cp", "tp", "ep", "pp")
            )
        ]

    def _micro_batches(self, layout: Layout) -> list[int]:
        share = self.estimator.share(layout)
        if "micro_batch" in self._fixed:
            return [min(self._fixed["micro_batch"], share)]
        if self._has_batch_norm:  # Its statistics would change.
            return [share]
        passes = [base << n for n in range(share.bit_length() + 1) for base in (1, 3)]
        return sorted({-(-share // count) for count in passes})

    def _choices(self, gpus: int) -> list[Choice]:
        return [
            Choice(layout, micro_batch, recompute)
            for layout in self._layouts(gpus)
            for micro_batch in self._micro_batches(layout)
            for recompute in self._recomputes
        ]

    def _nearest_traced(self, layout: Layout, recompute: Recompute | None) -> Choice:
        return min(
            self._traced,
            key=lambda each: _distance(layout, each.layout) + 1.5 * (recompute != each.recompute),
        )

    def _expected(self, choice: Choice) -> tuple[float, float]:
        """Return the screen's peak and seconds, mended by its error on the most similar traced
        choice.
        """
        guess = self._screen.guess(choice)
        if not self._traced:
            return guess.state + guess.rest, guess.seconds
        near = self._nearest(choice.layout, choice.recompute)
        known, its = self._traced[near], self._screen.guess(near)
        missed = known.peak - its.state - its.rest
        if missed < 0 or near.layout != choice.layout:
            missed = max(missed, -its.rest) * min(1, guess.rest / (its.rest or 1))
        return guess.state + guess.rest + missed, guess.seconds * known.step_seconds / its.seconds

    def _try(self, choice: Choice) -> Estimate | None:
        if choice.layout in self._refused or not self.estimator.takes(choice.layout):
            self._refused.add(choice.layout)
            return None
        self._traced[choice] = self.estimator.estimate(choice)
        self._nearest.cache_clear()
        return self._traced[choice]

    def _best(self, gpus: int) -> list[Estimate]:
        """Return each layout's best choice. One that does not fit counts only if none does."""
        found = [each for each in self._traced.values() if each.choice.layout.size() == gpus]
        fitting = sorted((e for e in found if e.fits), key=lambda each: each.step_seconds)
        best: dict[Layout, Estimate] = {}
        for each in fitting or sorted(found, key=lambda each: each.peak):
            best.setdefault(each.choice.layout, each)
        return list(best.values())[:SHOWN]

    @property
    def _is_spent(self) -> bool:
        return self.estimator.operators > _OPERATORS or len(self._traced) >= _MOST_TRIES

    def _next(self, choices: list[Choice], best: list[Estimate]) -> Choice | None:
        fitting = {each.choice.layout: each.step_seconds for each in best if each.fits}
        options = [
            (*self._expected(choice), choice)
            for choice in choices
            if choice not in self._traced and choice.layout not in self._refused
        ]
        if not options or (fitting and self._is_spent):
            return None
        bar = max(fitting.values()) if len(fitting) == SHOWN else math.inf
        # Until one is known to fit, a safe choice is worth more than a fast one.
        room = self.estimator.hardware.room * (1 if fitting else 0.85 ** (1 + len(self._traced)))
        hopeful = [
            (seconds, choice)
            for peak, seconds, choice in options
            if peak <= room and seconds < 0.98 * fitting.get(choice.layout, bar)
        ]
        if hopeful:
            return min(hopeful, key=lambda pair: pair[0])[1]
        peak, _, leanest = min(options, key=lambda each: each[:2])
        may_fit = peak <= self.estimator.hardware.room and len(self._traced) < _MOST_TRIES
        return leanest if not best or (may_fit and not fitting) else None

    def ranked(self, gpus: int) -> list[Estimate]:
        """Return the best few, fastest first; or if none fits, those that came closest."""
        choices = self._choices(gpus)
        while choice := self._next(choices, self._best(gpus)):
            self._try(choice)
        return self._best(gpus)

    def quantized(self, gpus: int) -> Estimate | None:
        """Return the best choice with --quantize nf4, if the run may add that and then fits."""
        if getattr(self.estimator.spec.config, "quantize", "nf4") == "nf4":
            return None
        try:
            search = Search(self.estimator.with_options(quantize="nf4"), self._fixed)
        except ShoalError:  # Nothing is frozen, or the run's first weights may not be packed.
            return None
        return next((each for each in search.ranked(gpus) if each.fits), None)

    def _leanest(self, gpus: int) -> Choice | None:
        """Return the choice that takes the least memory, if that is expected to fit."""
        screen, room = self._screen, self.estimator.hardware.room
        if screen.guess(Choice(Layout(), 1, None)).state > gpus * room:
            return None
        choices = [
            Choice(layout, self._micro_batches(layout)[0], self._recomputes[-1])
            for layout in self._layouts(gpus)
        ]
        hopeful = (c for c in sorted(choices, key=self._expected) if self._expected(c)[0] <= room)
        for choice in islice(hopeful, _MOST_TRIES):
            is_new = choice not in self._traced and self.estimator.takes(choice.layout)
            if is_new and self._expected(choice)[0] + screen.unsharded(choice) <= room:
                return choice
        return None

    def fewest_gpus(self) -> Estimate | None:
        """Return a choice that fits on the fewest: any number within a machine, or else whole
        machines.
        """
        each = self.estimator.hardware.per_machine
        doubled = [each << n for n in range(MOST_GPUS.bit_length()) if each << n <= MOST_GPUS]
        if not any(map(self._leanest, doubled)):
            return None
        misses = 0
        for gpus in (*range(1, each), *range(each, MOST_GPUS + 1, each)):
            is_due = misses < _MOST_MISSES or gpus in doubled
            if is_due and (choice := self._leanest(gpus)) and (found := self._try(choice)):
                if found.fits:
                    return found
                misses += 1
        return None
