"""Recommends items inside another program."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.data.tabular import Block, as_text
from shoal.errors import ShoalError
from shoal.recipes.rec.data import Histories
from shoal.recipes.rec.design import RecDesign
from shoal.recipes.rec.ranking import best_items
from shoal.recipes.rec.recipe import RecRecipe
from shoal.recipes.recsys.export import Trained
from shoal.recipes.recsys.predictor import Predictor, Tally, TooLarge, require_top
from shoal.sparse import Table

_USUAL_TOP = 10
_LISTED_AT_ONCE = 1 << 18


def _where(_: int) -> str:
    return "the request"


class Recommender(Predictor):
    """A trained rec model, from a run folder or an export. It is safe across threads and forks.

    Rows past `memory_mb` live on disk. By default that is the run's --table.memory-mb.
    """

    _RECIPE, _DESIGN = RecRecipe, RecDesign
    _ROUTE, _USAGE = "/recommend", '{"seen": [item, ...], "top": 10}'

    def _ready(self, trained: Trained, table: Table) -> Any:
        model: Any = trained.model(table)
        if self._memory_mb is None:
            model.keep_vectors()
        return model

    def recommend(self, seen: Any, top: int = _USUAL_TOP) -> dict[str, Any]:
        """Return the best "items" and their "scores", for a user who has `seen` these, in order.

        If the model knows none of them, the items are the most popular, and "personal" is False.
        """
        return self._recommend([seen], [require_top(top)])[0][0]

    def _recommend(self, seen: Sequence[Any], tops: list[int]) -> tuple[list[Any], Tally]:
        for each in seen:
            if isinstance(each, str | bytes | dict | set) or not hasattr(each, "__len__"):
                raise ShoalError(f"seen is {each!r:.50}; give a list of items, from the oldest.")
        with self._current() as version:
            design, lists = version.design, as_text(map(list, seen), "seen", _where)
            block = Block(len(seen), {design.item.name: lists}, _where)
            ids, counts = design.item.ids(block)
            past = Histories(design.catalogue.places(ids), counts.astype(np.int64))
            best = best_items(version.model, past, max(tops))
        answers = []
        for items, scores, is_personal, top in zip(*best, tops, strict=True):
            kept = np.flatnonzero(scores[:top] > -np.inf)
            names = design.catalogue.own_ids.take(items[kept]).to_pylist()
            answer = {"items": names, "scores": scores[kept].tolist()}
            answers.append(answer | {"personal": bool(is_personal)})
        sums = {
            "ids": len(ids), "unseen_ids": int((past.items < 0).sum()),
            "cells": len(seen), "absent_cells": int((~best.is_personal).sum()),
        }  # fmt: skip
        return answers, Tally({(name, ("seen",)): value for name, value in sums.items()})

    def _answers(self, requests: list[dict[str, Any]], most: int) -> tuple[list[Any], Tally]:
        for request in requests:
            for key in request.keys() - {"seen", "top"}:
                raise ShoalError(
                    f"the request has {key!r:.50}, which would not be read, as the service knows "
                    f"a user only by their items; send {self._USAGE}."
                )
            if not isinstance(request.get("seen"), list):
                raise ShoalError(f"the request has no list of seen items; send {self._USAGE}.")
            if len(request["seen"]) > most:
                raise TooLarge(f"seen has over {most:,} items; send fewer, or raise --max-rows.")
        tops = [require_top(request.get("top", _USUAL_TOP), most) for request in requests]
        answers, tally, at_once = [], Tally(), 1 + _LISTED_AT_ONCE // max(tops)
        for start in range(0, len(requests), at_once):
            seen = [request["seen"] for request in requests[start : start + at_once]]
            some, sums = self._recommend(seen, tops[start : start + at_once])
            answers += some
            tally.add(sums)
        return answers, tally

    def _warm_up(self) -> None:
        catalogue = self._version.design.catalogue
        popular = catalogue.names.take(catalogue.by_popularity[:50]).to_pylist()
        for count in (1, 40):
            self._recommend([[], popular[:1], *[popular] * count], [_USUAL_TOP] * (count + 2))
        self.recommend(popular[:1])
