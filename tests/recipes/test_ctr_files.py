"""The same three rows, as many kinds of file, must give the same ids, numbers and labels."""

import gzip
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import shoal
from shoal.data.tabular import blocks, parsing
from shoal.data.tabular.blocks import Block
from shoal.data.tabular.cells import Cells
from shoal.data.tabular.delimited import Header, Records
from shoal.data.tabular.inference import describe
from shoal.data.tabular.schema import Column, Schema
from shoal.recipes.ctr.config import CTRConfig
from shoal.recipes.ctr.recipe import CTRRecipe

BIG = 2**63 + 5
CSV = f"label,user,tags,price\n1,{BIG},a|é,1.5\n0,007,,\n1,7,b,-2\n"
COLUMNS = {
    "label": [True, False, True],
    "user": [str(BIG), "007", "7"],
    "tags": [["a", "é"], None, ["b"]],
    "price": [1.5, None, -2],
}
FILES = {
    "gzip": gzip.compress(CSV.encode()),
    "zstd": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "crlf and blank lines": CSV.replace("\n", "\r\n\r\n").encode(),
    "tsv": CSV.replace(",", "\t").encode(),
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ",").encode(),
    "title and empty rows": f"Clicks, by day\n\n{CSV},,,\n".encode(),
    "other spellings": (
        f'Price , USER,Tags,Label\n1.5,{BIG},"a|\né",yes\nNA, 007 ,,FALSE\n-2,7.0,b,1.0'
    ).encode(),
    "index column": f",label,user,tags,price\n0,1,{BIG},a|é,1.5\n1,0,007,,\n2,1,7,b,-2\n".encode(),
    "slot": (
        f"click:1 user:{BIG} tags:a tags:é price:1.5\nuser:007 click:0\n\n"
        "click:1 user:7 tags:b price:-2"
    ).encode(),
    "multislot": f"1 1 1 {BIG} 2 a é 1 1.5\n1 0 1 007 0 0\n1 1 1 7 1 b 1 -2\n".encode(),
}


def read(path, **options):
    recipe = CTRRecipe(CTRConfig(data=(str(path),), **options), None)
    return recipe.schema, recipe.samples(recipe.config.data)


def batch_of(path, **options):
    clicks = read(path, **options)[1]
    return clicks.batch(np.arange(len(clicks)))


@pytest.fixture
def clean(tmp_path):
    (path := tmp_path / "mes données.csv").write_text(CSV, encoding="utf-8")
    return path


def test_clean_file_is_read_as_written(clean):
    schema, clicks = read(clean)
    assert describe(schema) == [
        "  label: label",
        "  id: user",
        "  ids split at '|': tags",
        "  number: price",
    ]
    (ids, counts, numbers), labels = clicks.batch(np.arange(3))
    user = schema.id_columns[1].key
    assert [int(ids[0, 2]) ^ user, int(ids[2, 1]) ^ user] == [BIG - 2**64, 7]
    assert len({*ids[0].tolist(), int(ids[1, 0]), *ids[2, :2].tolist()}) == 6
    assert (counts.tolist(), labels.tolist()) == ([[2, 1], [1, 1], [1, 1]], [1, 0, 1])
    assert schema.means == pytest.approx([(math.log(2.5) - math.log(3)) / 2])
    torch.testing.assert_close(numbers, torch.tensor([[1.0, 0], [0, 1], [-1, 0]]))


@pytest.mark.parametrize("block", [7, 1 << 20], ids=["tiny blocks", "one block"])
@pytest.mark.parametrize("form", FILES)
def test_other_forms_give_the_clean_files_rows(clean, tmp_path, form, block, monkeypatch):
    monkeypatch.setattr(blocks, "batch_bytes", lambda _: block)
    (path := tmp_path / "other").write_bytes(FILES[form])
    slots = ("label", "user", "tags", "price")
    torch.testing.assert_close(batch_of(path, slots=slots), batch_of(clean), rtol=0, atol=0)


CELLS = st.sampled_from(
    ["", "0", "7", "007", "7.0", "-3", "-0", ".5", "5.", " 2", "0.1", "1e3", "NA"]
)
DECIMALS = st.decimals(-(10**9), 10**9, places=7).map("{:f}".format)


@given(
    st.lists(
        st.tuples(st.sampled_from("01"), CELLS | st.just("é"), CELLS | DECIMALS),
        min_size=1,
        max_size=3,
    )
)
def test_one_pass_reader_gives_the_general_readers_rows(rows):
    data = "".join(",".join(row) + "\n" for row in rows).encode()
    records = Records(Path(), Header(["label", "a", "x"], ",", 1), 2, data)
    schema = Schema("label", (Column("a", "id"), Column("x", "number")))
    plain = parsing._plain_part(records, schema)
    assert plain or any(
        cell in (" 2", "1e3", "NA", "-0") or len(cell) > 15 for row in rows for cell in row
    )
    if plain:
        general = parsing._part(records.block(), schema)
        for ours, theirs in zip(
            (*plain.rows, plain.labels), (*general.rows, general.labels), strict=True
        ):
            assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("spelling", ["text", "whole", "date"])
def test_one_pass_reader_leaves_other_spellings_to_the_general_one(spelling):
    schema = Schema("label", (Column("a", "id", spelling=spelling, uniform=True),))
    cells = ["7", "7.0", "2.5", "2.50", "1e-07", "NA", "0.10000000149011612", "-123456.703125"]
    cells += ["[7]", "2024-01-31", "2024-01-31T09:30:00", "2024-01-31 09:30:00", "09:30:00.50"]
    taken = 0
    for cell in cells:
        records = Records(Path(), Header(["label", "a"], ",", 1), 2, f"1,{cell}\n".encode())
        if plain := parsing._plain_part(records, schema):
            general, taken = parsing._part(records.block(), schema), taken + 1
            assert plain.rows.ids.tolist() == general.rows.ids.tolist(), cell
    assert taken >= 2


def test_what_is_passed_over_is_counted(tmp_path):
    (path := tmp_path / "a.csv").write_text('Clicks\n\nlabel,a\n1,"x\n\ny"\n\n0,z\n,\n')
    report = read(path)[1].report()
    assert all(part in report for part in ("2 rows", "1 with every cell empty", "3 line(s)"))


def test_folder_of_parquet_parts_gives_the_clean_files_rows(clean, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    (folder / "_SUCCESS").touch()
    for part, rows in enumerate((slice(0, 1), slice(1, 3))):
        parquet.write_table(pa.table(COLUMNS)[rows], folder / f"{part}.parquet")
    torch.testing.assert_close(batch_of(folder), batch_of(clean), rtol=0, atol=0)


def test_criteo_raw_has_13_numbers_and_26_ids(tmp_path):
    rows = [
        "\t".join([str(n % 2), "", *[str(n - 1)] * 12, *["68fd1e64"] * 25, ""]) for n in range(4)
    ]
    (path := tmp_path / "day_0").write_text("\n".join(rows))
    schema, clicks = read(path, columns=("i1=number", "c26=id"))
    assert (schema.numbers, len(schema.id_columns), len(clicks)) == (13, 26, 4)


def ids_of(values, kind=None):
    column = pa.array(values, kind)
    return Cells(Block(len(column), {"c": column}, str), "c").ids(None)[0].tolist()


@given(st.lists(st.integers(-(2**63), 2**64 - 1), min_size=1))
def test_integer_as_text_is_its_own_bits(numbers):
    expected = [(number + 2**63) % 2**64 - 2**63 for number in numbers]
    assert ids_of([str(n) for n in numbers]) == ids_of([f"{n}.00" for n in numbers]) == expected


def test_id_is_the_same_in_every_type_of_column():
    assert (
        ids_of([3, None, 1]) == ids_of([3.0, math.nan, 1.0]) == ids_of(["3", "", "True"]) == [3, 1]
    )
    assert ids_of([2.5]) == ids_of(["2.5"]) == ids_of([b"2.5"])


def test_different_texts_are_different_ids():
    texts = [f"{n:08x}_" for n in range(100_000)] + [
        "0",
        "00",
        "-",
        "1.",
        "1",
        str(2**64),
        "a",
        "aa",
    ]
    assert len(set(ids_of(texts))) == len(texts)


@pytest.mark.parametrize(
    ("text", "options", "phrase"),
    [
        ("", {}, "is empty"),
        ("label,a\n", {}, "has no rows"),
        ("clicked,a\n1,2\n", {}, r"line 1 has no column label \(it has clicked, a\).*--label"),
        ("label,a,A\n1,2,3\n", {}, "two columns called a"),
        ('label,a\n1,"x\ny"\n\n4,z\n', {}, "line 5: label is '4', not a label"),
        ("label,a\n1,x\n,y\n", {}, "line 3 has no label"),
        ("label,a\n1,x\n0,y,z\n", {}, "line 3 has 3 cell"),
        ('label,a\n1,x\n0,"y\n1,z\n', {}, "line 3 opens a quote"),
        ("label,a\n1,2\n0,two\n", {"columns": ("a=number",)}, "line 3: a is 'two', not a plain"),
        ('label,a\n1,2.5\n0,"1,200.5"\n', {}, "line 3: a is '1,200.5', not a plain"),
        ("label,a\n1,2\n", {"columns": ("aa=id",)}, "did you mean a"),
        ("label,a\n1,2\n", {"columns": ("a=text",)}, "is not understood"),
        ("click:1 a:2\nclick:0 a\n", {}, "line 2 has the word 'a'"),
        ("click:1 a:0.5 a:1\nclick:0 a:1 a:2 a:3\n", {}, "line 2: a has 3 number"),
        ("1 1 2 5 6\n1 0 3 5 6\n", {}, "line 2 ends within the slot 1"),
    ],
)
def test_bad_file_is_named_with_its_line(tmp_path, text, options, phrase):
    (path := tmp_path / "bad.csv").write_text(text)
    with pytest.raises(shoal.ShoalError, match=phrase):
        read(path, **options)


def test_paddlerec_samples(shared_data):
    schema, clicks = read(shared_data / "paddlerec_criteo_slot.txt")
    assert (len(clicks), clicks.summary["clicks"]) == (80, 23)
    assert (schema.numbers, len(schema.id_columns)) == (13, 26)
    schema, clicks = read(shared_data / "paddlerec_slot_dnn_demo.txt")
    assert (len(clicks), clicks.summary["clicks"], len(schema.id_columns)) == (10, 4, 270)
    keys = np.tile([column.key for column in schema.id_columns], 10)
    assert ((clicks.rows.ids ^ keys.repeat(clicks.rows.counts.ravel())) < 0).sum() == 2275
