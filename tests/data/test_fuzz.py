"""Whatever our own parsers are given, they answer with a sound result or a ShoalError."""

import json
import os
import struct
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import shoal
from shoal.data import json_digest
from shoal.data.tabular.formats import open_tabular
from shoal.data.text.megatron import StoreWriter, read_store
from shoal.distributed.layout import Layout
from shoal.sparse.storage.initializers import parse_initializer

many = settings(max_examples=int(os.environ.get("SHOAL_FUZZ", 200)))
NUMBERS = [
    "0",
    "1",
    "2",
    "-1",
    "007",
    "1e-320",
    "1e29",
    "1e400",
    "nan",
    "inf",
    "-inf",
    "9" * 5000,
    "²",
    "٣",
]


def joined(*words):
    return st.lists(st.sampled_from([*words, *NUMBERS]), max_size=14).map("".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@many
@given(joined("dp=", "ep=", "TP=", "pp", "=", ",", " ", "\n") | st.text())
def test_layout(text):
    with suppress(shoal.ShoalError):
        layout = Layout.parse(text)
        assert Layout.parse(str(layout)) == layout and layout.size() >= 1


CALLS = st.builds(
    lambda name, numbers: (
        f"{name}({','.join(numbers)})" if name[-1] != "&" else name + "&".join(numbers)
    ),
    st.sampled_from(["normal", "truncated_normal", "uniform", "constant", "gaussian_random&"]),
    st.lists(st.sampled_from(NUMBERS), max_size=4),
)


@many
@given(CALLS | joined("normal", "(", ")", ",", "&", "uniform_random"))
def test_initializer(text):
    with suppress(shoal.ShoalError):
        initializer = parse_initializer(text)
        rows = initializer.rows(np.arange(50), 0, 4, np.dtype("float64"))
        assert np.isfinite(rows).all()
        assert initializer.low <= rows.min() <= rows.max() <= initializer.high


@many
@given(
    text=joined("click:", "a:", ":", " ", " ", "\n", "\t", "\r", "\x1f", "\xa0", "é", '"', ","),
    format=st.sampled_from(["auto", "slot", "id-slot", "multislot", "csv", "criteo"]),
)
def test_slot_lines(folder, text, format):
    (path := folder / "lines").write_text(text, encoding="utf-8")
    with suppress(shoal.ShoalError):
        for block in open_tabular(path, format, ["1"]).blocks():
            assert {len(column) for column in block.columns.values()} == {block.rows}
            assert block.where(block.rows - 1).startswith(f"{path}, line ")


@many
@given(
    edits=st.lists(st.tuples(st.integers(0, 101), st.sampled_from([0, 1, 2, 4, 8, 127, 128, 255]))),
    length=st.integers(0, 400),
)
def test_token_index(folder, edits, length):
    with StoreWriter(folder / "store", 300) as store:
        for size in (3, 1, 4):
            store.add([7] * size)
            store.end_document()
    index = bytearray((folder / "store.idx").read_bytes())
    for place, value in edits:
        index[place] = value
    (folder / "store.idx").write_bytes(index[:length])
    with suppress(shoal.ShoalError):
        assert read_store(folder / "store").tobytes() == struct.pack("<8H", *[7] * 8)


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def model_and_optimizer():
    table = shoal.sparse.Table(2)
    model = nn.Sequential(shoal.sparse.Embedding(table), nn.Linear(2, 3))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


@pytest.fixture(scope="module")
def manifest(folder):
    parts = model_and_optimizer()
    parts["model"](torch.arange(3)).sum().backward()
    parts["optimizer"].step()
    shoal.save(folder / "saved", **parts)
    return (folder / "saved" / "manifest.json").read_text()


@many
@example(place=97, value=...)  # The optimizer's kind.
@example(place=98, value=None)  # Its groups.
@example(place=104, value=None)  # Its betas.
@example(place=320, value=...)  # A parameter's step.
@given(
    place=st.integers(0, 999),
    value=st.sampled_from(
        [..., None, -1, 0, 2**70, 1.5, "", "../x", "int8", [], [9], [[]], {}, {"a": 1}]
    ),
)
def test_manifest_that_is_wrong_under_a_right_checksum(folder, manifest, place, value):
    body = json.loads(manifest)
    header = {name: body.pop(name) for name in ("format", "version", "sha256")}
    holder, key = (every := list(places(body)))[place % len(every)]
    holder[key] = value
    if value is ...:
        del holder[key]
    text = json.dumps({**header, **body, "sha256": json_digest(body)})
    (folder / "saved" / "manifest.json").write_text(text)
    with suppress(shoal.ShoalError):
        shoal.load(folder / "saved", **(parts := model_and_optimizer()))
        assert all(parameter.abs().max() < 1 for parameter in parts["model"].parameters())
