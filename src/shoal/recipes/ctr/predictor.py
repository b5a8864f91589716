"""Scores rows inside another program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.data.tabular import (
    DATES,
    Block,
    Rows,
    Schema,
    block_of,
    column_names,
    lacking,
    names_in,
    require_keys,
)
from shoal.errors import ShoalError
from shoal.ops.numba import Array
from shoal.recipes.ctr.design import ClickDesign
from shoal.recipes.ctr.lookups import SEEN
from shoal.recipes.ctr.recipe import CTRRecipe
from shoal.recipes.ctr.scoring import Unseen, score_rows
from shoal.recipes.recsys.predictor import Predictor, Tally, TooLarge, require_top


class ClickPredictor(Predictor):
    """A trained ctr model, from a run folder or an export. It is safe across threads and forks.

    Rows past `memory_mb` live on disk. By default that is the run's --table.memory-mb.
    """

    _RECIPE, _DESIGN = CTRRecipe, ClickDesign
    _ROUTE, _USAGE = "/score", '{"rows": [{"column": value, ...}, ...]}'

    @property
    def columns(self) -> list[str]:
        """The columns that the model reads, but for those that it looks up itself."""
        return list(self._version.design.inputs)

    @property
    def labels(self) -> list[str]:
        """What it predicts, in the order of the scores."""
        schema = self._version.design.schema
        return [*schema.labels] or [schema.label]

    def _details(self) -> dict[str, Any]:
        return {**super()._details(), "labels": self.labels}

    def score(self, rows: Any, shared: Mapping[str, Any] | None = None) -> NDArray[np.float64]:
        """Return each row's probability of a click; with several labels, (rows, labels).

        `rows` is a list of dicts, a dict of columns, a pandas DataFrame or an Arrow table. None
        and NaN are missing values, and a list is several ids. A row's dict may leave a column out,
        but one that the model needs must be in some row. `shared` has the columns that are the
        same in all rows, such as the user's, which are then read once.
        """
        return self._score(rows, [rows], shared)

    def _score(
        self, rows: Any, requests: Sequence[Any], shared: Any = None, tally: Tally | None = None
    ) -> Array:
        """Score the `rows` of all the `requests`, each of which must have the needed columns."""
        with self._current() as version:
            design, schema = version.design, version.design.schema
            common = _shared_block(shared, design)
            block = block_of(rows, [n for n in design.readable if n not in common.columns])
            if not block.rows:
                return np.empty((0, len(schema.labels)) if schema.labels else 0)
            _require_columns(block, requests, design, common)
            block, common = _completed(block, common, design)
            histories = {
                place: column.ids(common)[0] ^ column.key
                for place, column in enumerate(schema.id_columns)
                if column.shares and column.name in common.columns
            }
            once = {schema.id_columns[place].name for place in histories}
            plain = {name: values for name, values in common.columns.items() if name not in once}
            read = schema.raw_rows(block, shared=replace(common, columns=plain) if plain else None)
            with torch.inference_mode():
                scores = score_rows(version.model, schema, read, histories)
            if tally is not None:
                tally.add(_sums(schema, Unseen(schema, version.table), read, histories, scores))
            return scores

    def _answers(self, requests: list[dict[str, Any]], most: int) -> tuple[list[Any], Tally]:
        for request in requests:
            self._require_understood(request, most)
        tally, plain = Tally(), [each["rows"] for each in requests if not each.get("shared")]
        together = [row for rows in plain for row in rows]
        every = self._score(together, plain, None, tally) if plain else np.empty(0)
        answers = []
        for request in requests:
            rows = request["rows"]
            if shared := request.get("shared"):
                scores = self._score(rows, [rows], shared, tally)
            else:
                scores, every = every[: len(rows)], every[len(rows) :]
            if request.get("top") is None:
                answers.append({"scores": scores.tolist()})
                continue
            first = scores[:, 0] if scores.ndim > 1 else scores
            best = (-first).argsort(kind="stable")[: require_top(request["top"])]
            answers.append({"indices": best.tolist(), "scores": scores[best].tolist()})
        return answers, tally

    def _require_understood(self, request: dict[str, Any], most: int) -> None:
        if not isinstance(request.get("rows"), list):
            raise ShoalError(f"the request has no list of rows; send {self._USAGE}.")
        for key in request.keys() - {"rows", "shared", "top"}:
            raise ShoalError(
                f"the request has {key!r:.50} beside its rows, where it would not be read; put a "
                'column in each row or in "shared", and leave anything else out.'
            )
        if len(request["rows"]) > most:
            raise TooLarge(f"the request has over {most:,} rows; send fewer, or raise --max-rows.")

    def _warm_up(self) -> None:
        design = self._version.design
        schema, row = design.schema, dict[str, Any].fromkeys(design.inputs)
        row |= {c.name: "2000-01-01" if c.spelling in DATES else "1" for c in schema.id_columns}
        row |= {c.name: [0.5] * c.width for c in schema.number_columns}
        for count in (1, 300):
            self.score([row] * count)
        self.score([{}] * 300, row)


def _shared_block(shared: Any, design: ClickDesign) -> Block:
    """Return one row, with the columns of `shared` that the model reads."""
    if shared is not None and not isinstance(shared, Mapping):
        raise ShoalError("shared is not a dict; give it the names and values of some columns.")
    named = dict(zip(column_names(shared or (), "shared"), (shared or {}).values(), strict=True))
    columns = {name: [named[name]] for name in design.readable if name in named} if named else {}
    if not columns:
        return Block(1, {}, lambda _: "shared")
    try:
        return replace(block_of(columns, columns), where=lambda _: "shared")
    except ShoalError as error:
        raise ShoalError(str(error).replace("row 0", "shared", 1)) from None


def _require_columns(
    block: Block, requests: Sequence[Any], design: ClickDesign, common: Block
) -> None:
    """Refuse requests that lack a needed column, or have one both in their rows and shared."""
    for name in common.columns.keys() & names_in(requests[0]) if common.columns else ():
        raise ShoalError(f"{name} is in shared and in the rows too; keep it in one of them.")
    needed = [name for name, is_needed in design.inputs.items() if is_needed]
    needed = [name for name in needed if name not in common.columns]
    if block.sparse:
        for request in requests:
            require_keys(request, needed)
        return
    has_any = common.columns or not block.columns.keys().isdisjoint(design.inputs)
    for name in needed if has_any else design.inputs:
        if name not in block.columns:
            raise lacking(block.where(0), name, block.columns, "add it, even if empty.")


def _completed(block: Block, common: Block, design: ClickDesign) -> tuple[Block, Block]:
    """Return both with the columns that are looked up by their own."""
    lookups, schema = design.lookups, design.schema
    if lookups.clicks:
        # A history is shared only if its user is, and the rows have no times or histories.
        names = schema.history[0], schema.history[2], SEEN
        own = {n for n in names if n in block.columns and block.columns[n].null_count < block.rows}
        if SEEN in common.columns or (names[0] in common.columns and not own):
            block, lookups = replace(lookups, clicks=None).complete(block, schema), lookups
            return block, lookups.complete(common, schema)
        spread = {n: common.columns[n].take([0] * block.rows) for n in names if n in common.columns}
        block = lookups.complete(replace(block, columns=block.columns | spread), schema)
        return block, replace(lookups, clicks=None).complete(common, schema)
    return lookups.complete(block, schema), lookups.complete(common, schema)


def _sums(
    schema: Schema, unseen: Unseen, rows: Rows, histories: Mapping[int, Array], scores: Array
) -> Tally:
    """Return what the service's metrics add up of these rows."""
    unseen.add(rows.ids, rows.counts)
    absent = (rows.counts == 0).sum(0)
    for place, ids in histories.items():
        unseen.add(ids, len(ids) * (np.arange(len(absent)) == place)[None])
        absent[place] *= not len(ids)
    labels, count = schema.labels or (schema.label,), len(scores)
    of_ids, of_numbers = (
        tuple([column.name for column in columns])
        for columns in (schema.id_columns, schema.number_columns)
    )
    sums = {
        ("score_sum", labels): scores.reshape(count, -1).sum(0),
        ("scores", labels): count,
        ("unseen_ids", of_ids): unseen.new,
        ("ids", of_ids): unseen.ids,
        ("absent_cells", of_ids): absent,
        ("absent_cells", of_numbers): np.isnan(rows.numbers).sum(0)[schema.first_numbers],
        ("cells", of_ids + of_numbers): count,
    }
    return Tally(sums)
