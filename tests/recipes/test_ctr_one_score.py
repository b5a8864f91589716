"""One row has one score, whichever file, type or library it came by."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import shoal
from shoal.data.tabular import Column, Schema, block_of
from tests.clicks import SMALL
from tests.runs import command

START = datetime.datetime(2024, 1, 13)
VALUES = {
    "user": ["ann", "Bo", "é", "007", "a b", "NA"],
    "item": [0, 7, -3, 1234567],
    "rating": [0.1, 2.5, 3.0, 1e-7, -123456.7],
    "flag": [True, False],
    "day": [(START + datetime.timedelta(days=n)).date() for n in range(3)],
    "moment": [START + datetime.timedelta(hours=25 * n, seconds=n) for n in range(24)],
    "tags": [["x"], ["x", "y z"], ["y z", "w", "x"]],
    "seen": [[7], [0, 7], [7, 0], [-3, 1234567, 7]],
    "price": [0.0, 0.25, -1.5, 300.0],
}
TYPES = {
    "user": [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())],
    "item": [pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.decimal128(22, 2), pa.string()],
    "rating": [pa.float32(), pa.float64(), pa.decimal128(15, 8), pa.string()],
    "flag": [pa.bool_(), pa.uint8(), pa.float64(), pa.string()],
    "day": [pa.date32(), pa.date64(), pa.timestamp("ms"), pa.timestamp("ns"), pa.string()],
    "moment": [*map(pa.timestamp, ("s", "ms", "us", "ns")), pa.timestamp("us", "UTC"), pa.string()],
    "tags": [pa.list_(pa.string()), pa.large_list(pa.large_string())],
    "seen": [pa.list_(pa.int32()), pa.list_(pa.float64()), pa.large_list(pa.string())],
    "price": [pa.float16(), pa.float32(), pa.float64(), pa.decimal128(8, 2), pa.string()],
}
AS_TEXT = [json.dumps, str, lambda ids: str(np.array(ids)), lambda ids: "|".join(map(str, ids))]
FULL = {name: values[1] for name, values in VALUES.items()}

some_rows = st.lists(
    st.fixed_dictionaries({name: st.sampled_from([*v, None]) for name, v in VALUES.items()}),
    max_size=5,
).map(lambda rows: [FULL, *rows])
some_types = st.fixed_dictionaries({name: st.sampled_from(each) for name, each in TYPES.items()})


def typed(rows, types):
    table = pa.Table.from_pylist(rows)
    return pa.table({name: table[name].cast(kind, safe=False) for name, kind in types.items()})


def with_lists_as_text(rows, spell):
    return [
        row | {name: row[name] and spell(row[name]) for name in ("tags", "seen")} for row in rows
    ]


@pytest.fixture(scope="module", params=["parquet", "csv"])
def run(request, tmp_path_factory):
    folder, draws = tmp_path_factory.mktemp("typed"), np.random.default_rng(0)
    rows = [
        {"label": n % 2} | {name: v[draws.integers(len(v))] for name, v in VALUES.items()}
        for n in range(300)
    ]
    getattr(pandas.DataFrame(rows), f"to_{request.param}")(
        data := folder / f"log.{request.param}", index=False
    )
    kinds = "--columns seen=history:item rating=id day=id --table.init normal(0,0.5)"
    kinds += " --val-split random"
    command("train ctr", SMALL, kinds, "--precision fp64 --data", data, "--out", folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def predictor(run):
    return shoal.ClickPredictor(run)


def test_each_value_has_its_own_score(predictor):
    """Or else the tests below would pass with columns that are not read at all."""
    for name, values in VALUES.items():
        scores = predictor.score([FULL | {name: value} for value in (*values, None)])
        assert len(set(scores)) == len(values) + 1, name


@given(some_rows, some_types, st.sampled_from(AS_TEXT))
def test_objects_of_any_type_score_alike(predictor, rows, types, spell):
    table, frame = typed(rows, types), pandas.DataFrame(rows)
    forms = {
        "arrow": table,
        "typed dicts": table.to_pylist(),
        "typed pandas": table.to_pandas(),
        "pandas on arrow": table.to_pandas(types_mapper=pandas.ArrowDtype),
        "pandas": frame,
        "pandas' records": frame.to_dict("records"),
        "numpy": {name: np.asarray(table[name].chunk(0)) for name in types},
        "numpy's records": frame.to_records(index=False),
        "json": json.loads(json.dumps(rows, default=str)),
        "pandas' json": json.loads(frame.to_json(orient="records", date_format="iso")),
        "lists as text": with_lists_as_text(rows, spell),
    }
    alone = [predictor.score([row])[0] for row in rows]
    for name, form in forms.items():
        assert predictor.score(form) == pytest.approx(alone, rel=1e-12), name


@given(st.lists(st.tuples(some_rows, some_types, st.sampled_from(AS_TEXT)), min_size=1, max_size=2))
def test_files_of_any_type_score_alike(run, predictor, tmp_path_factory, parts):
    folder, every = tmp_path_factory.mktemp("forms"), []
    for number, (rows, types, spell) in enumerate(parts):
        parquet.write_table(typed(rows, types), folder / f"{number}a.parquet")
        frame = pandas.DataFrame(with_lists_as_text(rows, spell))
        frame.to_csv(folder / f"{number}b.csv", index=False)
        lines = (json.dumps(row, default=str) + "\n" for row in rows)
        (folder / f"{number}c.jsonl").write_text("".join(lines))
        every += rows * 3
    files = sorted(folder.iterdir())
    command("predict", run, "--data", *files, "--out", out := folder / "scores.parquet")
    scores = parquet.read_table(out)["score"].to_numpy()
    assert scores == pytest.approx(predictor.score(every), rel=1e-12)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("price", "cheap"),
        ("price", [1.0, 2.0]),
        ("price", Decimal("Infinity")),
        ("moment", "01/02/2024"),
        ("tags", [["x"], ["y"]]),
        ("tags", {"x": 1}),
        ("seen", str(np.arange(2000))),
        ("item", "1.23457E+12"),
        ("user", b"\xff"),
    ],
)
def test_what_cannot_be_read_is_named(predictor, name, value):
    with pytest.raises(shoal.ShoalError, match=f"row 1: {name} "):
        predictor.score([FULL, FULL | {name: value}])


def test_stacked_columns_are_read_as_each_would_be():
    kinds = {"a": "whole", "b": "whole", "c": "text", "d": "text", "e": "text", "f": "text"}
    columns = [Column(name, "id", spelling=kind, uniform=True) for name, kind in kinds.items()]
    columns += [Column(n, "number", width=1 + (n > "h"), uniform=True) for n in "ghij"]
    schema, names = Schema("label", tuple(columns)), [column.name for column in columns]
    rows = [
        {"a": 7, "b": "NA", "c": "x|y", "d": "é", "g": 1.5, "h": "n/a", "i": "1|2", "j": "3|4"},
        {"a": "8.0", "b": None, "c": "NA", "d": 1.50, "g": True, "h": 2, "i": None, "j": "5|6"},
    ]
    shared = block_of({"e": ["p|q"], "f": ["r"]}, "ef")
    few = schema.raw_rows(block_of(rows, names), shared=shared)
    many = schema.raw_rows(block_of([row | {"e": "p|q", "f": "r"} for row in rows] * 300, names))
    assert few.counts.tolist() == [[1, 0, 2, 1, 2, 1], [1, 0, 1, 1, 2, 1]]
    assert few.ids.tolist() == many.ids[: many.bounds[2]].tolist()
    np.testing.assert_equal(few.numbers, [[1.5, np.nan, 1, 2, 3, 4], [1, 2, np.nan, np.nan, 5, 6]])
    with pytest.raises(shoal.ShoalError, match="row 1: h is 'cheap'"):
        schema.raw_rows(block_of([rows[0], rows[1] | {"h": "cheap"}], names))
